"""What a user does in the dashboard's chat."""

from playwright.sync_api import expect

from tests.support.browser import button

_STORE = """async (records) => {
  const { update } = await import("/web/chat/database.js");
  await Promise.all(records.map((record) => update(record.id, () => record)));
  sessionStorage.clear();
}"""


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".message.user").last).to_contain_text(text)


def wait_for_reply(page):
    """Wait until the reply has ended and is stored."""
    expect(button(page, "Send")).to_be_visible()
    page.evaluate("async () => (await import('/web/chat/history.js')).savePending()")


def ask(page, text):
    send(page, text)
    wait_for_reply(page)


def attach(page, *files):
    """Each file is its name, its type and its bytes."""
    page.locator("#composer [type=file]").set_input_files(
        [{"name": name, "mimeType": kind, "buffer": content} for name, kind, content in files]
    )
    expect(page.locator("#composer .attachments")).to_be_visible()


def store_chats(page, chats):
    """Store chats as version 2 does, newest first, and open the page afresh.

    Each is a list of questions and answers in turn, and each of those is a text or a message's fields.
    """
    records = [
        {
            "id": f"chat-{number}",
            "changed": 10**12 - number,
            "settings": {},
            "messages": [
                {"id": f"{at}", "parent": f"{at - 1}" if at else None, "role": "assistant" if at % 2 else "user"}
                | (message if isinstance(message, dict) else {"text": message})
                for at, message in enumerate(chat)
            ],
        }
        for number, chat in enumerate(chats)
    ]
    expect(page.locator("#composer")).to_be_visible()
    page.evaluate(_STORE, records)
    page.reload()


def texts(page):
    """The texts of the questions and the answers."""
    return page.locator(".message > .text")


def exported(page, kind):
    button(page, "Export").click()
    with page.expect_download() as download:
        button(page, kind).click()
    return download.value.suggested_filename, download.value.path().read_text()
