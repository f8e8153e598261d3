"""Headless Chromium."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def context(browser):
    """Fails the test on a script error, a Content Security Policy violation or a request to another host."""
    problems = []
    with browser.new_context(viewport={"width": 1200, "height": 720}) as context:
        context.on("weberror", lambda failure: problems.append(failure.error))
        context.on("dialog", problems.append)
        context.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        context.on(
            "request",
            lambda request: urlsplit(request.url).hostname not in ("127.0.0.1", None) and problems.append(request),
        )
        yield context
    assert not problems


@pytest.fixture
def page(context):
    return context.new_page()
