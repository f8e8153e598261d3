"""What a user does in the dashboard's chat."""

from playwright.sync_api import expect

from tests.support.browser import button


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


def texts(page):
    """The texts of the questions and the answers."""
    return page.locator(".message > .text")


def exported(page, kind):
    button(page, "Export").click()
    with page.expect_download() as download:
        button(page, kind).click()
    return download.value.suggested_filename, download.value.path().read_text()
