"""The chats that the browser keeps."""

import base64
import json

from playwright.sync_api import expect

from tests.support.browser import MARKUP, button, check_view, double_click
from tests.support.chat_view import ask, exported, send, store_chats, texts, wait_for_reply
from tests.support.pictures import draw, encoded


def titles(page):
    return page.locator("#chats .title > span")


def test_two_tabs_that_write_in_one_chat_at_once_lose_nothing(page, context, tiny_server, script, steps):
    script("ok")
    page.goto(tiny_server.url)
    ask(page, "Start")
    other = context.new_page()
    # It hears nothing of the first tab, as when both write at the same moment.
    other.add_init_script("Object.defineProperty(BroadcastChannel.prototype, 'onmessage', { set() {} })")
    other.goto(tiny_server.url)
    expect(texts(other)).to_have_count(2)
    steps.hold()
    for tab, question in ((page, "Left"), (other, "Right")):
        with tab.expect_request("**/completions"):  # by then the question is stored, so Left is the first version
            send(tab, question)
    steps.resume()
    for tab, question in ((page, "Left"), (other, "Right")):
        wait_for_reply(tab)
        expect(texts(tab)).to_have_text(["Start", "ok", question, "ok"])
    page.bring_to_front()  # a tab behind another draws about once a second, and each click waits for two frames
    button(page, "Next version").click()
    expect(texts(page)).to_have_text(["Start", "ok", "Right", "ok"])
    ask(other, "Again")
    expect(texts(page)).to_have_text(["Start", "ok", "Right", "ok", "Again", "ok"])
    page.reload()
    button(page, "Previous version").click()
    expect(texts(page)).to_have_text(["Start", "ok", "Left", "ok"])


def test_a_turn_outlives_a_reload_and_a_click_on_any_chat(page, tiny_server, script, steps):
    script("abcdef")
    steps.hold()
    page.goto(tiny_server.url)
    with page.expect_request("**/completions"):
        send(page, "Question")
    page.reload()
    expect(texts(page)).to_have_text(["Question"])
    steps.resume()
    button(page, "Try again").click()
    expect(texts(page)).to_have_text(["Question", "abcdef"])
    wait_for_reply(page)

    script("uvwxyz")
    steps.hold()
    send(page, "Next")
    steps.permits.release(3)
    expect(texts(page).nth(3)).to_contain_text("uv")
    button(page, "Question").click()
    expect(button(page, "Stop")).to_be_visible()
    button(page, "New chat").click()
    expect(texts(page)).to_have_count(0)
    steps.resume()
    button(page, "Question").click()
    expect(texts(page)).to_have_text(["Question", "abcdef", "Next", "uvwxyz"])


def test_chats_are_renamed_searched_deleted_and_brought_back(page, tiny_server, script):
    page.goto(tiny_server.url)
    for question, answer in (("Fish", "a (herring)"), ("Bird", "a tern")):
        script(answer)
        button(page, "New chat").click()
        ask(page, question)
    button(page, "Rename Bird").click()
    page.keyboard.type(f"{MARKUP}\n")
    expect(titles(page)).to_have_text([MARKUP, "Fish"])
    expect(button(page, MARKUP)).to_be_focused()
    page.get_by_label("Search chats").fill("(HERR")
    expect(titles(page)).to_have_text(["Fish"])
    page.get_by_label("Search chats").clear()
    button(page, f"Delete {MARKUP}").click()
    expect(titles(page)).to_have_text(["Fish"])
    button(page, "Undo").click()
    expect(texts(page)).to_have_text(["Bird", "a tern"])
    button(page, "Delete Fish").press("Enter")
    expect(page.locator(".toast")).to_contain_text("Fish")
    page.reload()
    expect(titles(page)).to_have_text([MARKUP])
    page.set_viewport_size({"width": 390, "height": 780})
    button(page, "Chats").click()
    check_view(page, "chat-list")


def test_a_double_click_on_a_bin_deletes_one_chat(page, tiny_server):
    page.goto(tiny_server.url)
    store_chats(page, [[name, "ok"] for name in "ABC"])
    double_click(button(page, "Delete A"), lambda: expect(titles(page)).to_have_text(["B", "C"]))
    wait_for_reply(page)
    page.reload()
    expect(titles(page)).to_have_text(["B", "C"])


def test_the_focus_starts_in_the_message_box_and_the_list_of_40_chats_is_few_tab_stops(page, tiny_server):
    page.goto(tiny_server.url)
    store_chats(page, [[f"Chat {number}", "ok"] for number in range(40)])
    box = page.get_by_label("Message", exact=True)
    expect(box).to_be_focused()
    page.get_by_label("Search chats").focus()
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    expect(button(page, "Chat 1")).to_be_focused()
    for _ in range(3):  # past its Rename and its Delete
        page.keyboard.press("Tab")
    expect(page.locator("#chat").get_by_label("Model", exact=True)).to_be_focused()
    button(page, "Chat 1").press("Enter")
    expect(texts(page)).to_have_text(["Chat 1", "ok"])
    expect(box).to_be_focused()


def test_a_search_takes_words_in_any_order_and_opens_at_the_match(page, tiny_server):
    filler = "Nothing here.\n\n" * 60
    page.goto(tiny_server.url)
    store_chats(
        page,
        [
            ["Only one", "A herring."],
            ["Apart", "A herring.", "Is it red?", "No."],
            ["Fish", f"{filler}The red and salty herring.\n\n{filler}", "More?", filler],
        ],
    )
    page.get_by_label("Search chats").fill(" HERRING  red")
    expect(titles(page)).to_have_text(["Apart", "Fish"])
    for _ in range(2):
        titles(page).last.click()
        expect(page.locator("#messages").get_by_text("salty")).to_be_in_viewport()
        assert page.evaluate("[...CSS.highlights.get('match')].map(String)") == ["red", "herring"]
        button(page, "Go to the end").click()
        expect(page.locator(".note").last).to_be_in_viewport()
    page.set_viewport_size({"width": 390, "height": 780})
    button(page, "Chats").click()
    titles(page).last.click()
    expect(page.locator("#messages").get_by_text("salty")).to_be_in_viewport()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    check_view(page, "chat-search")


def test_what_release_44874a4_stored_opens_whole_and_goes_on(page, tiny_server, script):
    picture = "data:image/png;base64," + base64.b64encode(encoded(draw("page"))).decode()
    note = "first token 0.05 s · 80 tokens/s · 2 tokens · stopped"
    answer = {"role": "assistant", "text": "**Old** answer", "reasoning": "Old thought", "note": note}
    chats = [
        {"id": "1-a", "changed": 1, "messages": [{"role": "user", "text": "", "pictures": [picture]}, answer]},
        {"id": "2-b", "changed": 2, "messages": [{"role": "user", "text": "Old question", "pictures": []}, answer]},
    ]
    settings = {"system": "Be brief.", "temperature": "0", "top_p": "0.9", "max_tokens": "30", "seed": ""}
    entries = {f"shoal.chat.1.{chat['id']}": json.dumps(chat) for chat in chats}
    entries |= {"shoal.settings.1": json.dumps(settings), "shoal.chat.1.damaged": "{"}
    page.goto(f"{tiny_server.url}/web/icon.svg")
    page.evaluate("entries => Object.assign(localStorage, entries)", entries)
    page.goto(tiny_server.url)
    expect(titles(page)).to_have_text(["Old question", "Picture"])
    script("New answer")
    with page.expect_request("**/completions") as request:
        ask(page, "New question")
    body = request.value.post_data_json
    assert [each["content"] for each in body["messages"]] == [
        "Be brief.",
        "Old question",
        answer["text"],
        "New question",
    ]
    assert (body["temperature"], body["top_p"], body["max_tokens"], body.get("seed")) == (0, 0.9, 30, None)
    page.reload()
    expect(texts(page)).to_have_text(["Old question", "Old answer", "New question", "New answer"])
    expect(page.locator(".note").first).to_have_text(note)
    expect(page.locator(".reasoning")).to_contain_text("Old thought")
    button(page, "Picture").click()
    expect(page.locator(".message img")).to_have_attribute("src", picture)


def test_full_storage_is_named_and_what_waits_is_stored_once_there_is_room(page, context, tiny_server, script):
    script("ok")
    devtools = context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": tiny_server.url, "quotaSize": 1})
    page.goto(tiny_server.url)
    ask(page, "Kept")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    expect(page.locator("#chats li")).to_contain_text("not saved")
    expect(texts(page)).to_have_text(["Kept", "ok"])
    assert exported(page, "Markdown")[1].endswith("\n\nok\n")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": tiny_server.url})
    button(page, "Save again").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(texts(page)).to_have_text(["Kept", "ok"])
