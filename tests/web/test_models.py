"""The models view."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from shoal.catalog.suggestions import SUGGESTIONS
from shoal.checkpoints.locate import download
from shoal.checkpoints.remote import hub as cache
from tests.support.browser import MARKUP, button, check_view, double_click, open_view, wait_for_redraw
from tests.support.models import write_folder, write_gguf
from tests.support.serving import serving, wait_until


def look_up(page, text):
    page.get_by_label("Hugging Face repository").fill(text)
    page.keyboard.press("Enter")


def test_a_suggested_model_is_downloaded_used_and_deleted(page, hub, tiny, monkeypatch):
    name = SUGGESTIONS[0].name
    hub.add_folder(name, tiny)
    monkeypatch.setattr("shoal._host.free_memory", lambda: 5 * 10**9)
    with serving(allow_downloads=True) as served:
        page.goto(served.url)
        cards = page.locator("#suggestions > li")
        expect(cards.locator(".badge")).to_have_text(["Should fit"] * 5 + ["Too large"] * 3)
        expect(cards.first).to_contain_text("269 MB")
        assert not hub.sent
        check_view(page, "models-empty")
        button(page, f"Download {name}").press("Enter")
        expect(cards.first).to_contain_text("Downloaded")
        page.locator("#stored").get_by_role("link", name=f"Chat with {name}").click()
        expect(page.locator("#chat-view").get_by_label("Model", exact=True)).to_have_value(name)
        expect(page.locator("#status")).to_have_text("1 model loaded")
        open_view(page, "Models")
        button(page, f"Delete {name}").click()
        expect(button(page, "Keep it")).to_be_focused()
        page.keyboard.press("Enter")
        expect(button(page, f"Delete {name}")).to_be_focused()
        assert cache.find_cached(name)
        button(page, f"Delete {name}").click()
        button(page, "Delete").click()
        expect(page.locator(".toast")).to_have_text(f"Deleted {name}.")  # a poll can drop its row before the files go
        expect(page.locator("#stored")).to_have_count(0)
        assert not list(hub.cache.glob("models--*")) and not served.registry.runners()


def test_each_file_shows_its_size_and_fit_and_a_wrong_name_clears_when_mended(page, hub, tiny, tmp_path, monkeypatch):
    files = {f"m-{kind}.gguf": write_gguf(tmp_path / f"{kind}.gguf", tiny, kind) for kind in ("F32", "Q8_0")}
    files["m-Q4_0.gguf"] = write_gguf(tmp_path / "odd.gguf", tiny, architecture=MARKUP)
    hub.repositories["team/m"] = {name: path.read_bytes() for name, path in files.items()}
    with serving(allow_downloads=True) as served:
        page.goto(served.url)
        look_up(page, "team/n")
        expect(page.get_by_role("alert")).to_contain_text("check the name")
        page.get_by_label("Hugging Face repository").press("Backspace")
        expect(page.get_by_role("alert")).to_have_count(0)
        look_up(page, " https://huggingface.co/team/m/tree/main ")
        rows = page.locator("#repository li")
        expect(rows.locator("strong")).to_have_text(["Q8_0", "F32", "Q4_0"])
        expect(rows.locator(".badge")).to_have_text(["Fits", "Fits", "Can't run"])
        expect(rows.last).to_contain_text(f"team/m/m-Q4_0.gguf has the architecture '{MARKUP}'")
        shown = 1000 * int(rows.nth(1).locator("p").inner_text().partition(" kB")[0])
        assert shown == pytest.approx(files["m-F32.gguf"].stat().st_size, rel=0.05)
        assert not hub.sent
        button(page, "Download team/m:Q8_0").click()
        expect(rows.first.get_by_role("link", name="Chat")).to_be_visible()
        assert hub.sent == [("m-Q8_0.gguf", 0)]
        check_view(page, "models-files")
        monkeypatch.setattr("shoal._host.free_memory", lambda: 10**8)
        look_up(page, "hf.co/team/m/blob/main/m-F32.gguf?download=true")
        expect(rows.locator(".badge")).to_have_text(["Too large"])


def test_a_download_is_cancelled_and_a_failure_stays_until_it_is_mended(page, hub, tiny):
    hub.add_folder("team/m", tiny)
    gate = threading.Event()
    hub.on_send = lambda: hub.sent[-1][0] == "model.safetensors" and gate.wait(60)
    with serving(allow_downloads=True) as served:
        page.goto(served.url)
        look_up(page, "team/m")
        button(page, "Download team/m").click()
        wait_until(lambda: "model.safetensors" in dict(hub.sent))
        expect(page.get_by_role("progressbar")).to_be_visible()
        button(page, "Cancel: team/m").click()
        expect(page.locator("#downloads .badge")).to_have_text("Cancelled")
        gate.set()
        wait_until(lambda: all(thread.name != "shoal-pull" for thread in threading.enumerate()))
        assert not cache.find_cached("team/m")
        expect(page.locator("#stored .badge")).to_have_text("Unfinished")  # its row moves what is below it
        button(page, "Close team/m").click()
        button(page, "Look up team/m").click()
        button(page, "Delete the unfinished team/m").click()
        button(page, "Delete").click()
        expect(page.locator("#downloads, #stored")).to_have_count(0)

        hub.damage = lambda data: data[::-1]
        button(page, "Download team/m").click()
        expect(page.get_by_role("alert")).to_contain_text("damaged")
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("damaged")
        expect(page.locator("#suggestions")).to_be_visible()
        check_view(page, "models-failed")
        hub.damage = lambda data: data
        button(page, "Try again: team/m").click()
        expect(page.locator("#stored h3")).to_have_text("team/m")
        expect(page.locator("#downloads")).to_have_count(0)

        served.post("/dashboard/models/download", name="team/none")
        button(page, "Dismiss team/none").click()
        expect(page.locator("#downloads")).to_have_count(0)


def test_a_busy_model_says_why_it_waits_and_the_guard_names_its_flag(page, hub, tmp_path, steps):
    name = MARKUP
    with serving(write_folder(tmp_path / name)) as served, ThreadPoolExecutor(2) as pool:
        page.goto(f"{served.url}/#models")
        expect(page.locator("#get-models .notice")).to_contain_text("--allow-downloads")
        expect(page.locator("#models-view").get_by_role("button")).to_have_text(["Unload"])
        steps.hold()
        try:
            answers = [pool.submit(served.post, "/completion", prompt="a", n_predict=2) for _ in range(2)]
            wait_until(lambda: served.stats.submitted == 2)
            button(page, f"Unload {name}").click()
            expect(page.locator("#stored .notice")).to_contain_text("waiting for 2 requests")
            check_view(page, "models-busy")
            button(page, f"Keep loaded {name}").click()
            expect(page.locator("#stored .badge")).to_have_text("Loaded")
            button(page, f"Unload {name}").click()
            expect(page.locator("#stored .badge")).to_have_text("Unloading")
        finally:
            steps.resume()
        assert [answer.result().status_code for answer in answers] == [200, 200]
        expect(page.locator("#status")).to_have_text("0 models loaded")
        expect(page.locator("#stored :is(.badge, .notice)")).to_have_count(0)
    assert not hub.sent and not hub.ranges


def test_a_double_click_on_unload_unloads(page, tiny):
    with serving(tiny) as served:
        commands = []
        page.on("request", lambda request: request.method == "POST" and commands.append(request.url.rpartition("/")[2]))
        page.goto(f"{served.url}/#models")
        is_idle = expect(button(page, "Load tiny"))
        double_click(button(page, "Unload tiny"), lambda: is_idle.to_have_attribute("aria-disabled", "false"))
        wait_for_redraw(page)
        assert (commands, served.registry.runners()) == (["unload"], [])


def test_a_model_that_is_kept_after_a_refused_deletion_stays_loaded(page, hub, tiny, steps):
    hub.add_folder("team/m", tiny)
    download("team/m")
    with serving(allow_downloads=True) as served, ThreadPoolExecutor(1) as pool:
        steps.hold()
        try:
            answer = pool.submit(served.post, "/completion", model="team/m", prompt="a", n_predict=2)
            page.goto(f"{served.url}/#models")
            expect(page.locator("#stored .badge")).to_have_text("Loaded")
            wait_until(lambda: steps.seen)
            button(page, "Delete team/m").click()
            button(page, "Delete").click()
            expect(page.get_by_role("dialog")).to_contain_text("still answering")
            button(page, "Keep it").click()
        finally:
            steps.resume()
        answer.result().raise_for_status()
        wait_for_redraw(page)
        expect(page.locator("#stored .badge")).to_have_text("Loaded")
        assert not served.registry.unloading()


def test_a_damaged_model_is_fetched_again_or_deleted(page, hub, tiny):
    for name in ("team/a", "team/b"):
        hub.add_folder(name, tiny)
        (download(name) / "model.safetensors").write_bytes(b"cut")
    with serving(allow_downloads=True) as served:
        page.goto(f"{served.url}/#models")
        expect(page.locator("#stored .badge")).to_have_text(["Damaged"] * 2)
        check_view(page, "models-damaged")
        button(page, "Download team/a again").click()
        button(page, "Load team/a").click()
        expect(page.locator("#stored .badge")).to_have_text(["Loaded", "Damaged"])
        button(page, "Delete team/b").click()
        button(page, "Delete").click()
        expect(page.locator("#stored h3")).to_have_text(["team/a"])
        wait_until(lambda: [folder.name for folder in hub.cache.glob("models--*")] == ["models--team--a"])


def test_one_file_is_one_row_under_any_name(page, hub, tiny, tmp_path):
    hub.repositories["team/m"] = {"m-Q8_0.gguf": write_gguf(tmp_path / "m.gguf", tiny, "Q8_0").read_bytes()}
    with serving(allow_downloads=True) as served:
        page.goto(served.url)
        look_up(page, "TEAM/M")
        button(page, "Download TEAM/M:Q8_0").click()
        expect(page.locator("#repository .badge")).to_have_text("Downloaded")
        for name in ("team/m", "team/m:q8_0"):
            served.post("/api/generate", model=name).raise_for_status()
        expect(page.locator("#stored .badge")).to_have_text(["Loaded"])
        expect(page.locator("#stored h3")).to_have_text(["team/m"])
        expect(page.locator("#status")).to_have_text("1 model loaded")
        look_up(page, "team/m")
        expect(page.locator("#repository .badge")).to_have_text("Downloaded")
        assert hub.sent == [("m-Q8_0.gguf", 0)]


def test_the_error_of_a_load_clears_when_the_model_loads(page, hub, tiny, monkeypatch):
    hub.add_folder("team/m", tiny)
    download("team/m")
    with serving() as served:
        page.goto(f"{served.url}/#models")
        with monkeypatch.context() as patch:
            patch.setattr("shoal._host.free_memory", lambda: 10**8)
            button(page, "Load team/m").click()
            expect(page.get_by_role("alert")).to_contain_text("100 MB is free")
        served.post("/api/generate", model="team/m").raise_for_status()
        expect(page.locator("#stored .badge")).to_have_text("Loaded")
        expect(page.get_by_role("alert")).to_have_count(0)
