"""What each tab keeps for itself: its branch, its edits, and its drafts."""

from playwright.sync_api import expect

from tests.support.browser import button, open_view
from tests.support.chat_view import ask, attach, send, store_chats, texts, wait_for_reply
from tests.support.pictures import draw, encoded
from tests.support.serving import wait_until

SAVE = "async () => (await import('/web/chat/tab.js')).saveTab()"
STORED_ATTACHMENTS = """async () => {
  await (await import("/web/chat/tab.js")).saveTab();
  return (await import("/web/chat/database.js")).transactAttachments("readonly", (records) => records.count());
}"""


def message_box(page):
    return page.get_by_label("Message", exact=True)


def second_tab(context, url):
    tab = context.new_page()
    tab.goto(url)
    return tab


def test_a_tab_keeps_its_branch_and_its_edit_when_another_regenerates(page, context, tiny_server, script):
    script("new")
    page.goto(tiny_server.url)
    store_chats(page, [["First", "one", "Second", "two"]])
    button(page, "Edit").last.click()
    page.keyboard.type("Half")
    typed = page.get_by_label("Edited question").input_value()
    other = second_tab(context, tiny_server.url)
    button(other, "Regenerate").first.click()
    expect(texts(other)).to_have_text(["First", "new"])
    wait_for_reply(other)
    page.bring_to_front()
    for _ in range(2):
        expect(page.locator(".versions")).to_have_text("1/2")
        expect(texts(page)).to_have_text(["First", "one", "two"])
        expect(page.get_by_label("Edited question")).to_have_value(typed)
        page.reload()
    button(page, "Next version").click()
    expect(texts(page)).to_have_text(["First", "new"])
    button(page, "Previous version").click()
    page.get_by_label("Edited question").press("Enter")
    expect(texts(page)).to_have_text(["First", "one", typed, "new"])
    assert "Half" in typed


def test_drafts_and_their_attachments_outlive_a_reload_and_a_look_at_another_chat(page, context, tiny_server, script):
    script("ok")
    page.goto(tiny_server.url)
    store_chats(page, [["Old", "ok"]])
    message_box(page).fill("For the old chat")
    button(page, "New chat").click()
    message_box(page).fill("For a new chat")
    large = [(f"{name}.txt", "text/plain", b"word " * 700_000) for name in "ab"]  # more than sessionStorage holds
    attach(page, *large, ("a.png", "image/png", encoded(draw("page"))))
    expect(page.locator("#composer li")).to_have_count(3)
    picture = page.locator("#composer img").get_attribute("src")
    button(page, "Old").click()
    page.evaluate(SAVE)
    page.reload()
    expect(message_box(page)).to_have_value("For the old chat")
    open_view(page, "Models")
    open_view(page, "Chat")
    button(page, "New chat").click()
    expect(message_box(page)).to_have_value("For a new chat")
    expect(page.locator("#composer .file")).to_have_text(["a.txt4 MB", "b.txt4 MB"])
    expect(page.locator("#composer img")).to_have_attribute("src", picture)
    for name in ("picture 1", "a.txt"):
        button(page, f"Remove {name}").click()
    assert page.evaluate(STORED_ATTACHMENTS) == 1
    ask(page, "Sent")
    assert page.evaluate(STORED_ATTACHMENTS) == 0
    page.reload()
    expect(message_box(page)).to_have_value("")
    other = second_tab(context, tiny_server.url)
    button(other, "Old").click()
    expect(texts(other)).to_have_text(["Old", "ok"])
    expect(message_box(other)).to_have_value("")


def test_a_draft_that_cannot_be_saved_says_so(page, tiny_server):
    page.goto(tiny_server.url)
    expect(message_box(page)).to_be_visible()
    page.evaluate("""() => {
      for (let size = 1 << 22; size; size >>= 1) try { sessionStorage[size] = "x".repeat(size) } catch {}
    }""")
    message_box(page).fill("A draft " * 10)
    expect(page.get_by_role("alert")).to_contain_text("your draft lasts only until")
    page.evaluate("sessionStorage.clear()")
    button(page, "Save again").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(message_box(page)).to_have_value("A draft " * 10)


def test_a_chat_that_another_tab_deletes_during_an_answer_is_empty_and_stays_deleted(
    page, context, tiny_server, script, steps
):
    script("abcdef" * 20)
    page.goto(tiny_server.url)
    steps.hold()
    send(page, "Go")
    steps.permits.release(3)
    expect(texts(page).last).to_contain_text("ab")
    message_box(page).fill("Draft")
    button(page, "Edit").click()
    page.get_by_label("Edited question").fill("Edit")
    other = second_tab(context, tiny_server.url)
    button(other, "Delete Go").click()
    page.bring_to_front()
    expect(page.locator("#messages .empty")).to_be_visible()
    expect(page.locator("#conversation")).to_have_count(1)
    expect(message_box(page)).to_have_value("Draft\n\nEdit")
    expect(message_box(page)).to_be_focused()
    wait_for_reply(page)
    wait_until(lambda: steps.permits.release() or not tiny_server.stats.running, pause=0.1)
    assert tiny_server.stats.recent[-1].outcome == "cancelled"
    page.reload()
    expect(page.locator("#chats")).to_have_text("Your chats will be listed here.")


def test_an_answer_does_not_bring_back_a_chat_whose_deletion_the_tab_has_not_heard_of(
    page, context, tiny_server, script, steps
):
    script("ok")
    page.add_init_script("Object.defineProperty(BroadcastChannel.prototype, 'onmessage', { set() {} })")
    page.goto(tiny_server.url)
    steps.hold()
    with page.expect_request("**/completions"):
        send(page, "Go")
    other = second_tab(context, tiny_server.url)
    button(other, "Delete Go").click()
    expect(other.locator(".toast")).to_be_visible()
    steps.resume()
    page.bring_to_front()
    expect(page.locator("#messages .empty")).to_be_visible()
    wait_for_reply(page)
    page.reload()
    expect(page.locator("#chats")).to_have_text("Your chats will be listed here.")
