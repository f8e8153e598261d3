"""Labelling a sheet in the jobs view."""

import codecs
import csv
import datetime
import io
import json
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, button, check_view, open_view, wait_for_redraw
from tests.support.serving import serving, wait_until
from tests.support.sheets import ROUTE, ended, start, survey_in_process, upload, workbook

DROP = """([name, text]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], name));
  const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
  document.querySelector("#drop-zone").dispatchEvent(event);
}"""


@pytest.fixture
def served(tiny, prompt_cache, monkeypatch):
    survey_in_process(monkeypatch)
    with serving(tiny, parallel=2) as served:
        yield served


def choose(chooser, name, content):
    chooser.set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def test_a_sheet_is_tried_run_paused_mended_and_downloaded(page, served, steps):
    def sheet(fourth):
        return f"n,{MARKUP}\n" + "".join(f"{n},{fourth if n == 4 else f'={n} {MARKUP}'}\n" for n in range(1, 26))

    page.goto(f"{served.url}/#jobs")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    page.evaluate(DROP, [f"{MARKUP}.csv", sheet("")])
    expect(page.get_by_role("group", name="First rows")).to_contain_text(f"=1 {MARKUP}")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{MARKUP}.csv")
    prompt, results = page.get_by_role("textbox", name="Prompt"), page.locator("#results")
    prompt.fill("Rate {other}")
    page.get_by_role("textbox", name="Labels").fill(f"{MARKUP}\n=no")
    button(page, "Try 10 rows").click()
    expect(page.get_by_role("alert")).to_contain_text("the prompt has {other}")
    prompt.fill("Rate ")
    expect(page.get_by_role("alert")).to_have_count(0)
    button(page, MARKUP).click()
    page.keyboard.type("?")
    page.reload()
    expect(prompt).to_have_value(f"Rate {{{MARKUP}}}?")

    button(page, "Try 10 rows").press("Enter")
    expect(results.locator("tbody tr")).to_have_count(10)
    expect(results).to_contain_text("The rest would take about")
    expect(button(page, "Try 10 more")).to_be_focused()
    steps.hold()
    button(page, "Run the other 15 rows").click()
    pause = button(page, "Pause")
    pause.hover()
    page.mouse.down()
    wait_for_redraw(page, ROUTE)  # in the middle of the click
    page.mouse.up()
    expect(results.get_by_role("status").first).to_have_text("Paused")
    expect(results.locator("tbody tr")).to_have_count(10)
    steps.resume()
    button(page, "Resume").click()
    expect(results.get_by_role("status").first).to_have_text("Finished with failures")
    expect(results.locator(".counts")).to_have_text("24 of 25 rows answered, 1 failed")
    button(page, "Next rows").click()
    expect(results.locator("tbody tr")).to_have_count(5)
    page.get_by_text("Your sheet").click()
    check_view(page, "sheet")

    button(page, "Failed (1)").click()
    expect(results.locator("tbody tr")).to_have_text([f"5it has nothing in {MARKUP}"])
    choose(results.locator("[type=file]"), "mended.csv", sheet("here").encode())
    expect(results.get_by_role("status").first).to_have_text("Finished")
    with page.expect_download() as saved:
        button(page, "Download CSV").click()
    assert saved.value.suggested_filename == "mended-labelled.csv"
    rows = list(csv.DictReader(io.StringIO(saved.value.path().read_text("utf-8-sig"))))
    assert [row[MARKUP] for row in rows[2:4]] == [f"'=3 {MARKUP}", "here"]
    assert {row["output"] for row in rows} <= {MARKUP, "'=no"}
    button(page, "Least confident").click()
    by_doubt = [str(int(row["n"]) + 1) for row in sorted(rows, key=lambda row: float(row["confidence"]))]
    expect(results.locator("tbody td:first-child")).to_have_text(by_doubt[:20])

    prompt.fill("{n}")
    button(page, "Try 10 rows").click()
    button(page, "Replace the answers").click()
    expect(results.locator(".counts")).to_have_text("10 of 25 rows answered")


def test_a_workbooks_sheet_gets_free_answers_and_every_row_failing_is_said(page, served, script):
    script(MARKUP)
    page.goto(f"{served.url}/#jobs")
    zone, results = page.locator("#drop-zone input"), page.locator("#results")
    choose(zone, "photo.png", b"")
    expect(page.get_by_role("alert")).to_contain_text("photo.png is not a CSV")
    choose(zone, "in.xlsx", workbook(First=[["a"], ["b"]], Second=[["text", "blank"], ["one"], ["two"]]))
    button(page, "Second").click()
    expect(page.get_by_role("group", name="First rows")).to_contain_text("two")
    page.get_by_label("Free text").check()
    page.get_by_label("Max tokens").fill("4")
    button(page, "blank").click()
    button(page, "Run all 2 rows").click()
    expect(results.get_by_role("status").first).to_have_text("Every row failed")
    page.get_by_role("textbox", name="Prompt").fill("{text}")
    button(page, "Run all 2 rows").click()
    expect(button(page, "Cut off (2)")).to_be_visible()
    page.get_by_label("Max tokens").fill("50")
    button(page, "Continue with the higher limit").click()
    expect(results.locator("tbody td:last-child")).to_have_text([MARKUP] * 2)
    open_view(page, "Jobs")
    expect(page.locator(".sheet-card")).to_contain_text("2 of 2 rows answered")
    expect(page.get_by_role("alert")).to_have_count(0)


def open_sheet(page, served, name, content):
    page.goto(f"{served.url}/#jobs")
    choose(page.locator("#drop-zone input"), name, content if isinstance(content, bytes) else content.encode())
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    return page.locator("#results")


def label_all(page, prompt, rows):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.get_by_role("textbox", name="Labels").fill("good\nbad")
    expect(button(page, f"Run all {rows} rows")).to_be_enabled()
    button(page, f"Run all {rows} rows").click()


def downloaded(page):
    with page.expect_download() as saved:
        button(page, "Download CSV").click()
    content = saved.value.path().read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    return saved.value.suggested_filename, list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def test_the_header_is_found_under_titles_and_the_job_reads_what_the_preview_showed(page, served):
    rows = [["ID", "Customer", "Comment"], [1, "Ann", "Good kettle"], [2, "Bob", "Broke in a day"]]
    for name, lines, columns in [
        ("date", [["Report", None, datetime.date(2026, 2, 1)], *rows], rows[0]),
        ("one", [["Customer feedback"], *(row[2:] for row in rows)], ["Comment"]),
        ("unnamed", [rows[0], *([*row, "seen"] for row in rows[1:])], [*rows[0], "(no name)"]),
        ("groups", [["Who", None, "What"], *rows], rows[0]),
        ("filter", [["Customer", "All"], *rows], rows[0]),
    ]:
        results = open_sheet(page, served, f"{name}.xlsx", workbook(Data=lines))
        expect(page.locator("#first-rows th")).to_have_text(columns)
    expect(page.locator("#lines")).to_have_text("4 lines: 2 rows, 1 of header, 1 above the header.")
    label_all(page, "{Customer}", 2)
    expect(results.locator("tbody td:nth-child(2)")).to_have_text(["Ann", "Bob"])
    expect(results).not_to_contain_text("your changes")


def test_the_header_line_separator_and_encoding_are_shown_and_can_be_corrected(page, served):
    results = open_sheet(page, served, "in.csv", "Отчёт\nid;text\n1;Хороший чайник\n2;Сломался\n".encode("cp1251"))
    header, separator, encoding = (page.get_by_label(name) for name in ("Header line", "Separator", "Encoding"))
    for field, value in (header, "2"), (separator, ";"), (encoding, "cp1251"):
        expect(field).to_have_value(value)
    expect(page.locator("#reading")).to_contain_text("As in: Отчёт")
    check_view(page, "reading")
    encoding.select_option("utf-8")
    expect(page.locator("#first-rows")).to_contain_text("2 rows can't be read. The first is on line 3")
    encoding.select_option("cp1251")
    header.fill("9")
    expect(page.get_by_role("alert")).to_contain_text("that line is empty")
    expect(button(page, "Run all 2 rows")).to_be_disabled()
    header.fill("1")
    separator.select_option("none")
    page.reload()
    expect(page.locator("#first-rows th")).to_have_text(["Отчёт"])
    label_all(page, "{Отчёт}", 3)
    expect(results.locator("tbody td:nth-child(2)")).to_have_text(["id;text", "1;Хороший чайник", "2;Сломался"])
    expect(page.locator("#task-used")).to_contain_text("header on line 1 · None: one column · Cyrillic")


def test_after_a_change_the_page_asks_and_the_results_show_the_task_that_made_them(page, served):
    results = open_sheet(page, served, "in.csv", "n\n" + "".join(f"{n}\n" for n in range(12)))
    prompt, labels = (page.get_by_role("textbox", name=name) for name in ("Prompt", "Labels"))
    used, dialog = page.locator("#task-used"), page.get_by_role("dialog")
    prompt.fill("Old {n}")
    labels.fill("good, bad")
    button(page, "Try 10 rows").click()
    expect(results.get_by_role("status").first).to_have_text("Tried")
    expect(results).to_contain_text("This job is partial: 2 rows of 12 not answered yet")
    name, rows = downloaded(page)
    assert name == "in-labelled-10-of-12-rows.csv" and rows[-1]["error"] == "line 13: it has not been answered yet"

    prompt.fill("New {n}")
    labels.fill("hot\ncold")
    expect(results).to_contain_text("These results don't use your changes to the prompt and the labels.")
    expect(used.locator("dd")).to_contain_text(["Old {n}", "good · bad"])
    open_view(page, "Jobs")
    button(page, "Run the other 2 rows").click()
    button(dialog, "Review my changes").click()
    button(results, "Run the other 2 rows").click()
    expect(dialog).to_contain_text("replaces the 10 answers so far")
    check_view(page, "which-task")
    button(dialog, "Start again with my changes").click()
    expect(results.locator(".counts")).to_have_text("12 of 12 rows answered")
    expect(used.locator("dd")).to_contain_text(["New {n}", "hot · cold"])
    assert {row["output"] for row in downloaded(page)[1]} <= {"hot", "cold"}

    prompt.fill("Third {n}")
    button(page, "Try 10 rows").click()
    button(page, "Replace the answers").click()
    expect(used).to_contain_text("Third {n}")
    prompt.fill("Unused {n}")
    button(results, "Run the other 2 rows").click()
    button(dialog, "Continue without them").click()
    expect(results.locator(".counts")).to_have_text("12 of 12 rows answered")
    expect(used).to_contain_text("Third {n}")
    expect(prompt).to_have_value("Unused {n}")


def test_a_corrected_file_that_is_refused_changes_nothing(page, served):
    results = open_sheet(page, served, "in.csv", "n,text\n1,first\n2,\n")
    label_all(page, "{text}", 2)
    button(page, "Failed (1)").click()
    before = downloaded(page)
    choose(results.locator("[type=file]"), "wrong.csv", b"n,text\n1,other\n2,second\n")
    expect(results.get_by_role("alert")).to_contain_text("line 2 of the input has changed")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("in.csv")
    expect(page.locator("#first-rows")).to_contain_text("first")
    expect(results.get_by_role("status").first).to_have_text("Finished with failures")
    assert downloaded(page) == before


def test_cut_off_answers_are_marked_and_each_stays_until_it_is_finished(page, served, script, steps):
    script("a long answer")
    results = open_sheet(page, served, "in.csv", "n\n" + "".join(f"{n}\n" for n in range(12)))
    status, answers = results.get_by_role("status").first, results.locator("tbody td:last-child")
    page.get_by_role("textbox", name="Prompt").fill("{n}")
    page.get_by_label("Free text").check()
    page.get_by_label("Max tokens").fill("2")
    button(page, "Try 10 rows").click()
    expect(answers).to_have_count(10)
    page.get_by_label("Max tokens").fill("4")
    button(page, "Run the other 2 rows").click()
    expect(page.get_by_role("dialog")).to_contain_text("You have changed the length limit")
    button(page, "Continue with my changes").click()
    expect(status).to_have_text("Finished with cut-off answers")
    name, rows = downloaded(page)
    assert name == "in-answered-12-cut-off.csv" and {(row["output"], row["cut_off"]) for row in rows} == {
        ("a lo", "true")
    }

    seen = len(steps.seen)
    steps.hold()
    page.get_by_label("Max tokens").fill("50")
    button(page, "Continue with the higher limit").click()
    expect(status).to_have_text("Running")
    wait_until(lambda: len(steps.seen) > seen)
    button(page, "Pause").click()
    expect(status).to_have_text("Paused")
    expect(results.locator(".counts")).to_have_text("12 of 12 rows answered, 12 cut off (12 still to finish)")
    expect(answers).to_have_text(["a lo cut off"] * 12)
    steps.resume()
    button(page, "Resume").click()
    expect(status).to_have_text("Finished")
    expect(answers).to_have_text(["a long answer"] * 12)
    assert downloaded(page)[0] == "in-answered.csv"


def test_on_a_phone_a_rows_label_and_confidence_stay_in_view(page, served):
    results = open_sheet(page, served, "in.csv", "a,b,c,d\n" + "some words,and more,and more,and more words\n" * 2)
    page.set_viewport_size({"width": 360, "height": 780})
    label_all(page, "{a} {b} {c} {d}", 2)
    table = results.get_by_role("group", name="Answers")
    table.scroll_into_view_if_needed()
    assert table.evaluate("each => each.scrollWidth > each.clientWidth")
    label, confidence = (table.locator("tbody tr").first.locator("td").nth(index) for index in (-2, -1))
    for cell in label, confidence:
        expect(cell).to_be_in_viewport(ratio=0.98)
    assert label.bounding_box()["x"] + label.bounding_box()["width"] <= confidence.bounding_box()["x"] + 1
    check_view(page, "labels")


def test_jobs_of_both_kinds_are_paged_and_deleted_and_one_that_waits_says_why(page, served, tiny, tmp_path):
    ids = [upload(served, "a\nb\nc\n", f"{n}.csv").json()["id"] for n in range(10)]
    task = {"model": "gone", "template": "{a}", "max_tokens": 1}
    with serving(shutil.copytree(tiny, tmp_path / "gone")) as other:  # it shares its jobs with `served`
        start(other, ids[9], task, limit=1).raise_for_status()
        ended(other, ids[9])
    start(served, ids[9], task).raise_for_status()
    page.goto(f"{served.url}/#jobs")
    cards = page.locator("#job-list > *")
    expect(cards.first).to_contain_text("This job is waiting: it needs gone")
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}
    page.evaluate(DROP, ["requests.jsonl", json.dumps(line)])
    expect(cards.locator("h2")).to_have_text(["requests.jsonl", *(f"{n}.csv" for n in range(9, 0, -1))])
    expect(cards.first.locator(".badge")).to_have_text("Finished with cut-off answers")
    check_view(page, "jobs")
    place = button(page, "Pause").bounding_box()
    button(page, "Pause").click()
    expect(cards.nth(1)).not_to_contain_text("waiting")
    assert button(page, "Resume").bounding_box()["y"] == place["y"]
    button(page, "Older").click()
    expect(cards.locator("h2")).to_have_text(["0.csv"])
    for name in ("0.csv", "9.csv"):
        button(page, f"Delete {name}").click()
        page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(cards.locator("h2")).to_have_text(["requests.jsonl", *(f"{n}.csv" for n in range(8, 0, -1))])
    assert [job["id"] for job in served.http.get(ROUTE).json()["data"]] == ids[8:0:-1]
    wait_until(lambda: sorted(path.name for path in tmp_path.rglob("sheet_*") if path.is_dir()) == sorted(ids[1:9]))
