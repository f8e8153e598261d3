"""Talking to a model in the dashboard."""

import json
import re
import threading

from playwright.sync_api import expect

from shoal.checkpoints.locate import download
from tests.support.browser import MARKUP, button, check_view, double_click, hold_enter, open_view
from tests.support.chat_view import ask, attach, exported, send, store_chats, texts, wait_for_reply
from tests.support.documents import pdf
from tests.support.pictures import draw, encoded
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.families import write_llava

# Copies each answer's stream, as the page receives it, into `received`.
RECORD_STREAM = """{
  const original = fetch;
  window.received = "";
  fetch = async (path, options) => {
    const response = await original(path, options);
    if (!path.endsWith("/completions")) return response;
    const copy = new WritableStream({ write: (text) => void (received += text) });
    response.clone().body.pipeThrough(new TextDecoderStream()).pipeTo(copy).catch(() => {}); // Stop aborts it
    return response;
  };
}"""


def test_a_real_model_answers_with_its_speed_and_cached_tokens(page, smol_server):
    page.goto(smol_server.url)
    button(page, "Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("12")
    check_view(page, "chat-settings")
    button(page, "Save").click()
    ask(page, "What is the capital of France?")
    expect(texts(page).last).to_contain_text("Paris")
    before = smol_server.stats.cached_tokens
    ask(page, "And of Italy?")
    cached, prompt = smol_server.stats.cached_tokens - before, smol_server.stats.recent[-1].prompt_tokens
    assert cached > 0
    page.reload()
    expect(page.locator(".note").last).to_contain_text(
        re.compile(rf"\d tokens/s .* {cached} of {prompt} prompt tokens cached")
    )


def test_markdown_is_drawn_and_all_else_that_a_model_writes_stays_text(page, context, tiny_server, script):
    code = f"print('{MARKUP}')"
    script(
        f"# Title\n\n**bold** `a<b` {MARKUP} [bad](javascript:alert(1)) ![far](http://example.invalid/a.png)\n\n"
        f"<script>alert(1)</script>\n\n- one\n- two\n\n|a|b|\n|-|-|\n|1|2|\n\n```python\n{code}\n```\n\n"
        r"From $5 to $10, $x^2$ and \(\mathscr{L}\), not $\nosuch$."
        "\n\n$$\n\\frac{a}{b}\n$$"
    )
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(tiny_server.url)
    expect(page.locator("#messages .empty")).to_be_visible()
    fetched = page.evaluate("performance.getEntriesByType('resource').map(each => each.name).join()")
    assert "marked" in fetched and "temml" not in fetched and "highlight" not in fetched
    ask(page, MARKUP)
    expect(page.locator("#chats li")).to_have_text(MARKUP)
    answer = texts(page).last
    expect(answer.locator("h3, strong, li, td, a, code")).to_have_text(
        ["Title", "bold", "a<b", "far", "one", "two", "1", "2", code]
    )
    expect(answer.locator(".hljs-string")).to_have_text(f"'{MARKUP}'")
    expect(answer.locator("math")).to_have_count(3)
    expect(answer.locator("msup, mfrac")).to_have_text(["x2", "ab"])
    # The font's stylesheet may arrive after the script that drew the maths.
    wait_until(lambda: page.evaluate("async () => (await document.fonts.load('1em Temml')).length") == 1)
    for kept in (MARKUP, "<script>alert(1)</script>", "[bad](javascript:alert(1))", "From $5 to $10", r"$\nosuch$"):
        expect(answer).to_contain_text(kept)
    expect(page.locator("#chat :is(img, script)")).to_have_count(0)
    button(page, "Copy code").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code
    check_view(page, "chat-markdown")


def test_reasoning_is_folded_and_is_not_sent_back(page, tiny_server):
    deltas = [({"reasoning_content": "Let me see."}, None), ({"content": "Four."}, "stop")]
    events = [json.dumps({"choices": [{"delta": delta, "finish_reason": reason}]}) for delta, reason in deltas]
    page.route(
        "**/completions", lambda route: route.fulfill(body="".join(f"data: {e}\n\n" for e in [*events, "[DONE]"]))
    )
    page.goto(tiny_server.url)
    ask(page, "2+2?")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.locator(".reasoning summary").press("Enter")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    with page.expect_request("**/completions") as request:
        ask(page, "Sure?")
    assert request.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Four."}


def test_editing_and_regenerating_keep_every_version(page, tiny_server, script, bodies):
    page.goto(tiny_server.url)
    script("one")
    ask(page, "First")
    script("two")
    button(page, "Regenerate").click()
    expect(texts(page)).to_have_text(["First", "two"])
    wait_for_reply(page)
    script("three")
    button(page, "Edit").click()
    page.get_by_label("Edited question").fill("Second")
    page.keyboard.press("Enter")
    expect(texts(page)).to_have_text(["Second", "three"])
    wait_for_reply(page)
    assert [body["messages"] for body in bodies] == [
        [{"role": "user", "content": text}] for text in ("First", "First", "Second")
    ]
    page.reload()
    button(page, "Previous version").click()
    expect(texts(page)).to_have_text(["First", "two"])
    button(page, "Previous version").last.click()
    expect(texts(page)).to_have_text(["First", "one"])
    assert exported(page, "Markdown") == ("First.md", f"# First\n\n## You\n\nFirst\n\n## {tiny_server.name}\n\none\n")
    whole = json.loads(exported(page, "JSON")[1])
    assert whole["version"] == 2
    assert [message["text"] for message in whole["messages"]] == ["First", "one", "two", "Second", "three"]


def test_stop_cancels_a_reply_and_keeps_what_came_between_keep_alives(page, tiny_server, steps, script, monkeypatch):
    monkeypatch.setattr("shoal.api.responses.INTERVAL_SECONDS", 0.005)
    script("abcdefgh" + "z" * 900)
    steps.hold()
    page.add_init_script(RECORD_STREAM)
    page.goto(tiny_server.url)
    send(page, "Go")
    steps.permits.release(3)
    expect(texts(page).last).to_contain_text("ab")
    page.wait_for_function(r'() => /"content":"a.*\n\n:/s.test(received)')  # a keep-alive after the first token
    steps.permits.release(3)
    expect(texts(page).last).to_contain_text("abcde")
    button(page, "Stop").click()
    expect(page.locator(".note")).to_contain_text("stopped")
    expect(texts(page).last).to_contain_text("abcde")
    wait_until(lambda: steps.permits.release() or not tiny_server.stats.running, pause=0.1)
    assert tiny_server.stats.recent[-1].outcome == "cancelled"


def test_scroll_and_focus_stay_where_they_are_put_during_a_reply(page, tiny_server, steps, script):
    script("a\n\n" * 40 + "b\n\n" * 30 + "end")
    go_on = threading.Event()
    steps.check = lambda spans: spans[0].start < 160 or go_on.wait(60)
    page.goto(tiny_server.url)
    send(page, "Go")
    expect(texts(page).last).to_contain_text("b")
    expect(page.locator(".note")).to_be_in_viewport()
    page.locator("#messages").hover()
    page.mouse.wheel(0, -10_000)
    page.wait_for_function("() => document.querySelector('#messages').scrollTop === 0")
    page.get_by_label("Search chats").fill("G")
    expect(button(page, "Stop")).to_be_visible()
    go_on.set()
    wait_for_reply(page)
    expect(texts(page).last).to_contain_text("end")
    expect(page.get_by_label("Search chats")).to_be_focused()
    assert page.locator("#messages").evaluate("box => box.scrollTop") == 0
    button(page, "Go to the end").click()
    expect(page.locator(".note")).to_be_in_viewport()


def test_a_refused_question_stays_and_its_error_clears(page, tiny_server, script):
    script("ok")
    page.goto(tiny_server.url)
    ask(page, "long " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    button(page, "Edit").click()
    page.get_by_label("Edited question").fill("short")
    page.keyboard.press("Enter")
    expect(texts(page)).to_have_text(["short", "ok"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_refused_question_is_left_out_of_later_ones_and_a_stopped_one_is_not(
    page, tiny_server, script, steps, bodies
):
    script("ok")
    page.goto(tiny_server.url)
    attach(page, ("long.txt", "text/plain", b"long " * 2000))
    ask(page, "Sum it up")
    expect(page.get_by_role("alert")).to_contain_text("Later questions are sent without this one")
    steps.hold()
    with page.expect_request("**/completions"):
        send(page, "Hello")
    button(page, "Stop").click()
    steps.resume()
    ask(page, "Again")
    expect(texts(page).last).to_have_text("ok")
    assert bodies[-1]["messages"] == [{"role": "user", "content": "Hello\n\nAgain"}]
    check_view(page, "chat-refused")


def test_an_error_stays_with_its_version_also_after_a_reload(page, tiny_server, script):
    script("ok")
    page.goto(tiny_server.url)
    ask(page, "long " * 2000)
    button(page, "Edit").click()
    page.get_by_label("Edited question").fill("short")
    page.keyboard.press("Enter")
    expect(texts(page)).to_have_text(["short", "ok"])
    wait_for_reply(page)
    page.route("**/completions", lambda route: route.abort())
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("The server didn't answer")
    wait_for_reply(page)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("The server didn't answer")
    button(page, "Previous version").last.click()
    expect(texts(page)).to_have_text(["short", "ok"])
    expect(page.get_by_role("alert")).to_have_count(0)
    button(page, "Previous version").first.click()
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")


def test_a_double_click_or_a_held_key_on_send_sends_once_and_stops_nothing(page, tiny_server, script, steps, bodies):
    script("ok")
    page.goto(tiny_server.url)
    for question, twice in (("Click", double_click), ("Hold", hold_enter)):
        steps.hold()
        page.get_by_label("Message", exact=True).fill(question)
        twice(button(page, "Send"), lambda: expect(button(page, "Stop")).to_be_visible())
        steps.resume()
        expect(page.locator(".message").last).to_contain_text("ok")
        wait_for_reply(page)
    assert len(bodies) == 2 and "stopped" not in page.locator("#messages").inner_text()


def test_escape_stops_a_regenerated_answer_wherever_the_focus_is(page, tiny_server, script, steps):
    script("ok")
    page.goto(tiny_server.url)
    ask(page, "Go")
    steps.hold()
    button(page, "Regenerate").press("Enter")
    expect(button(page, "Stop")).to_be_visible()
    expect(button(page, "Regenerate")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_contain_text("stopped")
    page.keyboard.press("Enter")
    expect(button(page, "Stop")).to_be_visible()
    page.get_by_role("button", name="Theme").focus()
    page.keyboard.press("Escape")
    expect(button(page, "Send")).to_be_visible()


def test_ranges_and_sums_are_shown_as_written(page, tiny_server, script):
    plain = ["5~10 and 20~30", "about ~5 or ~10~", "5~~10 and 20~~30", "2*3 and 4*5", "a*b*c", "2**10 and (1+2)**4"]
    script("\n\n".join([*plain, "~~gone~~ *it* **1**st 是**粗**的"]))
    page.goto(tiny_server.url)
    ask(page, "Go")
    expect(texts(page).last.locator("p")).to_have_text([*plain, "gone it 1st 是粗的"])
    expect(texts(page).last.locator("del, em, strong")).to_have_text(["gone", "it", "1", "粗"])


def test_an_export_closes_open_blocks_marks_cuts_and_keeps_html_as_text(page, tiny_server):
    page.goto(tiny_server.url)
    cut = {"text": "Use `<b>`:\n\n````html\n<b>\n```", "ending": "length"}
    failed = {"text": "", "ending": "failed", "error": {"message": "too long"}}
    store_chats(page, [["Code?", cut, f"<!-- {MARKUP}\n~~~\nopen", failed, "Last", "Whole"]])
    assert exported(page, "Markdown")[1].split("\n\n## ")[2:] == [
        "Assistant\n\nUse `<b>`:\n\n````html\n<b>\n```\n````\n\n*[Answer cut off at the limit]*",
        f"You\n\n\\<!-- \\{MARKUP}\n~~~\nopen\n~~~",
        "Assistant\n\n*[Answer failed: too long]*",
        "You\n\nLast",
        "Assistant\n\nWhole\n",
    ]


def test_a_deleted_model_is_downloaded_only_when_the_user_agrees(page, hub, tiny, script):
    script("ok")
    hub.add_folder("team/m", tiny)
    download("team/m")
    with serving(allow_downloads=True) as served:
        page.goto(served.url)
        ask(page, "First")
        served.post("/dashboard/models/unload", name="team/m").raise_for_status()
        expect(page.locator("#status")).to_have_text("0 models loaded")
        served.post("/dashboard/models/delete", name="team/m").raise_for_status()  # which the page doesn't notice
        hub.sent.clear()
        ask(page, "Second")
        expect(page.get_by_role("alert")).to_contain_text("team/m is not on this server")
        button(page, "Try again").click()
        wait_for_reply(page)
        expect(button(page, "Download it and ask again")).to_be_visible()
        check_view(page, "chat-model-deleted")
        assert not hub.sent
        button(page, "Download it and ask again").click()
        expect(texts(page)).to_have_text(["First", "ok", "Second", "ok"])


def test_a_pdf_is_attached_as_its_text(page, tiny_server, bodies, script):
    script("ok")
    page.goto(tiny_server.url)
    attach(page, ("a.pdf", "application/pdf", pdf("One", "Two")))
    expect(page.locator("#composer .file")).to_contain_text("a.pdf")
    ask(page, "Read")
    assert bodies[0]["messages"][0]["content"] == "File: a.pdf\n```\n[Page 1]\nOne\n\n[Page 2]\nTwo\n```\n\nRead"


def test_each_chat_has_its_own_model_settings_and_attachments(page, tiny, tmp_path, bodies):
    picture = ("a.png", "image/png", encoded(draw("page")))
    with serving(tiny, write_llava(tmp_path / "llava")) as served:
        page.goto(f"{served.url}/#chat/tiny")
        button(page, "Settings").click()
        page.get_by_label("System message").fill("Be brief.")
        page.get_by_label("Max tokens").fill("2")
        button(page, "Save").click()
        notes = (f"{MARKUP}.md", "text/markdown", "café\r\n```".encode("utf-16"))
        attach(page, notes, ("a.pdf", "application/pdf", b"%PDF-1.7"), picture)
        expect(page.get_by_role("alert")).to_contain_text(["a.pdf is a damaged PDF", "tiny can't read pictures"])
        button(page, "Remove picture 1").click()
        ask(page, "Read")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator(".message .file")).to_contain_text(notes[0])
        assert (bodies[0]["model"], bodies[0]["max_tokens"]) == ("tiny", 2)
        assert [message["content"] for message in bodies[0]["messages"]] == [
            "Be brief.",
            f"File: {notes[0]}\n````\ncafé\n```\n````\n\nRead",
        ]

        open_view(page, "Engine")
        page.goto(f"{served.url}/#chat/llava")
        expect(page.locator("#chat").get_by_label("Model", exact=True)).to_have_value("llava")
        button(page, "Settings").click()
        expect(page.get_by_label("System message")).to_have_value("")
        page.get_by_label("Max tokens").fill("3")
        button(page, "Save").click()
        attach(page, picture)
        expect(page.locator("#composer img")).to_have_count(1)
        ask(page, "Look")
        assert next(each for each in served.registry.runners() if each.name == "llava").stats.prompt_tokens > 50

        page.reload()
        button(page, "Read").click()
        ask(page, "More")
        assert [(body["model"], body["max_tokens"]) for body in bodies[1:]] == [("llava", 3), ("tiny", 2)]


def test_a_server_with_no_model_points_to_the_models_view(page, hub):
    with serving() as served:
        page.goto(f"{served.url}/#chat")
        page.get_by_role("link", name="Choose a model").click()
        expect(page).to_have_title("Models · Shoal")
