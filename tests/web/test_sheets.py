"""Labelling a sheet in the jobs view."""

import csv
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
    expect(results.get_by_role("status")).to_have_text("Paused")
    expect(results.locator("tbody tr")).to_have_count(10)
    steps.resume()
    button(page, "Resume").click()
    expect(results.get_by_role("status")).to_have_text("Finished with failures")
    expect(results.locator(".counts")).to_have_text("24 of 25 rows answered, 1 failed")
    button(page, "Next rows").click()
    expect(results.locator("tbody tr")).to_have_count(5)
    page.get_by_text("Your sheet").click()
    check_view(page, "sheet")

    button(page, "Failed (1)").click()
    expect(results.locator("tbody tr")).to_have_text([f"5it has nothing in {MARKUP}"])
    choose(results.locator("[type=file]"), "mended.csv", sheet("here").encode())
    expect(results.get_by_role("status")).to_have_text("Finished")
    with page.expect_download() as saved:
        button(page, "Download CSV").click()
    assert saved.value.suggested_filename == "mended-labelled.csv"
    rows = list(csv.DictReader(io.StringIO(saved.value.path().read_text())))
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
    expect(results.get_by_role("status")).to_have_text("Every row failed")
    page.get_by_role("textbox", name="Prompt").fill("{text}")
    button(page, "Run all 2 rows").click()
    expect(button(page, "Cut off (2)")).to_be_visible()
    page.get_by_label("Max tokens").fill("50")
    button(page, "Continue with the higher limit").click()
    expect(results.locator("tbody td:last-child")).to_have_text([MARKUP] * 2)
    open_view(page, "Jobs")
    expect(page.locator(".sheet-card")).to_contain_text("2 of 2 rows answered")
    expect(page.get_by_role("alert")).to_have_count(0)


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
    expect(cards.first.locator(".badge")).to_have_text("Finished")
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
