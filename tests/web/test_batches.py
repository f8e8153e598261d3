"""OpenAI-style batches in the Jobs view."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.batches import held_loads, request_line
from tests.support.browser import MARKUP, check_view
from tests.support.serving import serving, wait_until


@pytest.fixture
def served(page, tiny, prompt_cache):
    """With no batch yet, and the Jobs view open."""
    with serving(tiny, parallel=2, drafts=False) as served:
        page.goto(f"{served.url}/#jobs")
        yield served


def upload(page, name, lines):
    file = {"name": name, "mimeType": "text/plain", "buffer": "\n".join(lines).encode()}
    page.locator("#drop-zone input").set_input_files(file)
    return page.get_by_role("article", name=name)


def unload(served):
    served.post("/api/generate", model="tiny", keep_alive=0).raise_for_status()
    wait_until(lambda: not served.registry.runners())


def downloaded(card, kind):
    with card.page.expect_download() as download:
        card.get_by_role("button", name=f"Download {kind}").click()
    return [json.loads(line)["custom_id"] for line in download.value.path().read_text().splitlines()]


def test_a_batch_with_cut_off_answers_says_so_and_so_does_its_download(page, served, script):
    script("a long answer")
    card = upload(page, "short.jsonl", [request_line("a", max_tokens=2), request_line("b", max_tokens=50)])
    expect(card.locator(".badge")).to_have_text("Finished with cut-off answers")
    expect(card.locator(".counts")).to_have_text("2 of 2 rows answered, 1 cut off")
    with page.expect_download() as download:
        card.get_by_role("button", name="Download results").click()
    assert download.value.suggested_filename == "short-results-1-cut-off.jsonl"


def test_failed_rows_are_explained_and_the_good_ones_are_read_downloaded_and_deleted(page, served, script):
    script(MARKUP)
    hopeless = upload(page, "hopeless.jsonl", ["{", "{", request_line(None)])
    expect(hopeless.locator(".badge")).to_have_text("Every row failed")
    expect(hopeless).to_contain_text("0 of 3 rows answered, 3 failed")
    expect(hopeless.get_by_role("status").locator("p")).to_contain_text(
        ["Line 1 and 1 more: it is not JSON", "Line 3: it needs a custom_id"]
    )
    expect(hopeless.get_by_role("button", name="Download")).to_have_text(["Download errors"])

    lines = [request_line("bad", model=MARKUP), request_line(MARKUP), request_line("b")]
    card = upload(page, f"{MARKUP}.jsonl", lines)
    expect(card.locator(".badge")).to_have_text("Finished with failures")
    expect(card).to_contain_text("2 of 3 rows answered, 1 failed")
    expect(card).to_contain_text(f"Line 1: model '{MARKUP}' is not on this server")
    assert (downloaded(card, "results"), downloaded(card, "errors")) == ([MARKUP, "b"], ["bad"])
    check_view(page, "batches")
    card.get_by_role("button", name="View").click()
    expect(page.get_by_role("group", name="Results").locator("td")).to_have_text([MARKUP, MARKUP, "b", MARKUP])
    expect(page.get_by_role("group", name="Errors")).to_contain_text("line 1: model")
    check_view(page, "batch-rows")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)

    for each in (card, hopeless):
        each.get_by_role("button", name="Delete").press("Enter")
        page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
        expect(each).to_have_count(0)
    assert served.openai.files.list().data == served.openai.batches.list().data == []


def test_a_batch_says_what_it_waits_for_and_a_press_on_cancel_outlasts_redraws(page, served, steps):
    unload(served)
    with held_loads():
        card = upload(page, "slow.jsonl", [request_line(f"r{n}", max_tokens=1) for n in range(500)])
        expect(card.locator(".badge")).to_have_text("Waiting")
        expect(card).to_contain_text("This batch is waiting: tiny is loading.")
        card.get_by_role("button", name="Cancel").hover()
        page.mouse.down()
        steps.hold()
    expect(card.locator(".badge")).to_have_text("Running")
    expect(card).not_to_contain_text("waiting")
    steps.permits.release(10)
    expect(card.get_by_role("progressbar")).not_to_have_attribute("value", "0")
    page.mouse.up()
    expect(card.locator(".badge")).to_have_text("Cancelled")
    steps.resume()
    assert 0 < len(downloaded(card, "results")) < 500


def test_a_button_stays_under_the_pointer_while_the_card_above_it_shrinks_and_grows(page, served, steps):
    delete = upload(page, "below.jsonl", ["{"]).get_by_role("button", name="Delete")
    expect(delete).to_be_visible()
    unload(served)
    with held_loads():
        above = upload(page, "above.jsonl", [request_line("a", max_tokens=1)])
        expect(above.locator(".badge")).to_have_text("Waiting")
        delete.hover()
        place, heights = delete.bounding_box(), [above.bounding_box()["height"]]
        steps.hold()
    for status in ("Running", "Finished with cut-off answers"):
        expect(above.locator(".badge")).to_have_text(status)
        heights.append(above.bounding_box()["height"])
        assert delete.bounding_box() == pytest.approx(place, abs=0.1)
        steps.resume()
    assert heights[0] > heights[1] < heights[2]
