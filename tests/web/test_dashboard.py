"""The dashboard in headless Chromium. With SHOAL_SCREENSHOTS naming a folder, each view is saved there."""

import json
import os
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from shoal.api.access import Access
from tests.support import network
from tests.support.models import write_folder
from tests.support.network import Lab, wait_for_stages
from tests.support.pictures import draw, encoded
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.families import write_llava

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a Content Security Policy violation or a request to another host."""
    problems = []
    with browser.new_context(viewport={"width": 1200, "height": 720}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on(
            "request",
            lambda request: urlsplit(request.url).hostname not in ("127.0.0.1", None) and problems.append(request),
        )
        yield page
    assert not problems


def check_layout(page, name):
    """Nothing may overflow horizontally, at a phone's width or a desktop's."""
    for width, height, scheme in ((390, 780, "dark"), (1200, 720, "light")):
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= e.clientWidth)")
        if folder := os.environ.get("SHOAL_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"))


def ask(page, text):
    expect(page.get_by_label("Model", exact=True)).not_to_have_value("")
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_chat_streams_from_a_real_model_and_is_there_after_a_reload(page, smol_server):
    page.goto(smol_server.url)
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("30")
    ask(page, "What is the capital of France?")
    expect(page.locator("#chats li")).to_have_count(1)
    page.reload()
    expect(page.locator(".assistant .text")).to_contain_text("Paris")
    expect(page.locator(".note")).to_contain_text("tokens/s")
    expect(page.get_by_label("Max tokens")).to_have_value("30")
    page.get_by_role("link", name="Engine").press("Enter")
    expect(page.locator(".plot")).to_have_count(4)
    expect(page.locator(".timeline").nth(1).locator("i")).to_have_count(3)
    check_layout(page, "engine")


def test_a_chat_reads_through_keep_alives(page, tiny_server, script, steps, monkeypatch):
    monkeypatch.setattr("shoal.api.keep_alive.INTERVAL_SECONDS", 0.005)
    script("ok")
    steps.check = lambda spans: time.sleep(0.05)
    page.goto(tiny_server.url)
    ask(page, "a")
    expect(page.locator(".assistant .text")).to_have_text("ok")


def test_markdown_is_drawn_and_all_else_that_a_model_writes_stays_text(page, tiny_server, script):
    script(
        f"# Title\n\n**bold** `a<b` {MARKUP} [bad](javascript:alert(1)) ![far](http://example.invalid/a.png)\n\n"
        f"<script>alert(1)</script>\n\n- one\n- two\n\n|a|b|\n|-|-|\n|1|2|\n\n```python\nprint('{MARKUP}')\n```"
    )
    assert "default-src 'none'" in page.goto(tiny_server.url).headers["content-security-policy"]
    ask(page, MARKUP)
    expect(page.locator("#chats li")).to_contain_text(MARKUP)
    expect(page.locator(".text :is(h3, strong, li, td, a, code)")).to_have_text(
        ["Title", "bold", "a<b", "far", "one", "two", "1", "2", f"print('{MARKUP}')"]
    )
    expect(page.locator(".text")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator("main :is(img, script)")).to_have_count(0)
    check_layout(page, "chat")


def test_stop_cancels_a_reply_and_keeps_what_came(page, tiny_server, steps, script):
    script("a" * 900)
    steps.hold()
    page.goto(tiny_server.url)
    ask(page, "Go")
    steps.permits.release(3)
    expect(page.locator(".text")).to_contain_text("aa")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_contain_text("stopped")
    wait_until(lambda: steps.permits.release() or not tiny_server.stats.running, pause=0.1)
    assert tiny_server.stats.recent[-1].outcome == "cancelled"


def test_a_model_that_cannot_run_is_refused_before_it_is_downloaded(page, hub, tmp_path):
    hub.add_folder("team/model", write_folder(tmp_path / "model", model_type="rwkv7"))
    with serving(allow_downloads=True) as served:
        page.goto(served.url)
        page.get_by_role("link", name="Models").click()
        page.get_by_label("Hugging Face id").fill("team/model")
        page.get_by_role("button", name="Download and load").click()
        expect(page.get_by_role("alert")).to_contain_text("rwkv7")
    assert "model.safetensors" not in dict(hub.sent)


def test_it_asks_for_the_key_sends_pictures_and_unloads_a_model(page, tmp_path):
    with serving(write_llava(tmp_path / "llava"), access=Access("sécret")) as served:
        page.goto(served.url)
        for key, reason in (("wrong", "needs its API key"), ("sécret", "is wrong")):
            expect(page.get_by_role("dialog")).to_contain_text(reason)
            page.keyboard.type(key + "\n")
        page.locator("#pictures").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": encoded(draw("page"))}
        )
        expect(page.locator("#attached img")).to_have_count(1)
        ask(page, "Well?")
        expect(page.locator("#chats li")).to_have_count(1)
        assert served.stats.recent[0].prompt_tokens > 50
        page.get_by_role("link", name="Models").click()
        for verb, badge in (("Unload", "on disk"), ("Load", "loaded")):
            page.get_by_role("button", name=f"{verb} llava", exact=True).click()
            expect(page.locator("#model-list .badge")).to_have_text(badge)
        check_layout(page, "models")


def test_a_batch_job_runs_from_upload_to_results_and_another_is_cancelled(
    page, tiny, tmp_path, monkeypatch, steps, script
):
    def upload(name, count):
        body = {"messages": [{"role": "user", "content": "a"}]}
        rows = [json.dumps({"custom_id": f"r{n}", "url": "/v1/chat/completions", "body": body}) for n in range(count)]
        page.get_by_label("Batch file").set_input_files(
            {"name": name, "mimeType": "text/plain", "buffer": "\n".join([*rows, "{"]).encode()}
        )
        page.get_by_role("button", name="Upload and run").click()

    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    script(MARKUP)
    with serving(tiny) as served:
        page.goto(f"{served.url}/#jobs")
        upload(f"{MARKUP}.jsonl", 3)
        expect(page.locator(".job")).to_contain_text("3 of 4 rows done, 1 failed")
        expect(page.locator(".job h3")).to_have_text(f"{MARKUP}.jsonl")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download results").click()
        assert [json.loads(line)["custom_id"] for line in download.value.path().read_text().splitlines()] == [
            "r0",
            "r1",
            "r2",
        ]
        page.get_by_role("button", name="View").click()
        expect(page.locator("dd")).to_contain_text(["line 4", MARKUP, MARKUP, MARKUP])
        page.keyboard.press("Escape")
        steps.hold()
        upload("slow.jsonl", 100)
        expect(page.locator(".job .badge").first).to_have_text("in progress")
        check_layout(page, "jobs")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator(".job .badge").first).to_have_text("cancelled")
        steps.resume()


@pytest.mark.skipif(not network.is_available(), reason="needs iproute2 and network namespaces")
def test_the_cluster_view_shows_a_node_leave(page, tmp_path):
    with Lab(2) as lab:
        head, worker = lab.hosts
        head.serve(
            write_folder(tmp_path / "six", num_hidden_layers=6), "--min-nodes", 2, "--split", "pipeline", "--threads", 1
        )
        worker.shoal("join", head.address, "--threads", 1)
        wait_for_stages(client := head.client(), 2)

        def proxy_to_head(route):
            answer = client.get(urlsplit(route.request.url).path)
            route.fulfill(status=answer.status_code, headers=dict(answer.headers), body=answer.content)

        page.route("**/*", proxy_to_head)
        page.goto("http://127.0.0.1/#cluster")
        expect(page.locator(".node")).to_contain_text(["Layers 0", worker.address])
        check_layout(page, "cluster")
        worker.crash()
        expect(page.locator("#node-count")).to_have_text("1 node")
        expect(page.locator(".node")).to_contain_text(["Layers 0\N{EN DASH}5 of 6", f"{worker.address}gone"])
        check_layout(page, "cluster-left")
        page.close()
