"""Headless Chromium."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

_FLAGS = [
    "--disable-quic",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--renderer-process-limit=1",  # with the next flag, every tab shares one renderer
    "--disable-site-isolation-trials",
]
# These start processes that no test uses, for every window: the address bar's two pop-ups, and a spare renderer.
_UNUSED_FEATURES = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess"

# The page polls every 100 ms instead of every second, so tests wait less and meet more redraws. Its longer timers take
# away what a test looks for, such as "Copied" or a toast, so they get a minute more.
_TIMERS = """{
  const original = setTimeout;
  setTimeout = (run, ms, ...values) => original(run, ms === 1000 ? 100 : ms > 1000 ? ms + 60_000 : ms, ...values);
}"""


@pytest.fixture(scope="package")
def browser():
    """Not for the whole session: Playwright keeps an event loop running on this thread, which breaks `asyncio.run`."""
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # Chromium reads only the last --disable-features, so ours has to repeat Playwright's.
        with playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as first:
            command = first.new_browser_cdp_session().send("SystemInfo.getInfo")["commandLine"]
        disabled = re.findall(r"--disable-features=\S+", command)[-1]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*_FLAGS, f"{disabled},{_UNUSED_FEATURES}"])


@pytest.fixture(scope="package")
def _shared_context(browser):
    """Its first tab stays open, which keeps the renderer and its compiled code from one test to the next."""
    with browser.new_context(viewport={"width": 1200, "height": 720}) as context:
        context.add_init_script(_TIMERS)
        context.new_page()
        yield context


@pytest.fixture
def context(_shared_context):
    """A browser profile with nothing stored. A test's tabs, storage and permissions are gone after it.

    Fails the test on a script error, a Content Security Policy violation or a request to another host.
    """
    context, problems, hosts = _shared_context, [], set()
    listeners = {
        "weberror": lambda failure: problems.append(failure.error),
        "dialog": problems.append,
        "console": lambda message: "Content Security" in message.text and problems.append(message.text),
        "request": lambda request: hosts.add(urlsplit(request.url).netloc),
    }
    for event, listener in listeners.items():
        context.on(event, listener)
    yield context
    first_tab, *tabs = context.pages
    for tab in tabs:
        tab.close()
    for event, listener in listeners.items():
        context.remove_listener(event, listener)
    context.clear_permissions()
    devtools = context.new_cdp_session(first_tab)
    for host in filter(None, hosts):
        devtools.send("Storage.clearDataForOrigin", {"origin": f"http://{host}", "storageTypes": "all"})
    devtools.detach()
    assert not problems
    assert {host.partition(":")[0] for host in hosts} <= {"127.0.0.1", ""}


@pytest.fixture
def page(context):
    return context.new_page()


@pytest.fixture
def bodies(page):
    """The bodies of the page's requests for answers."""
    seen = []
    page.on("request", lambda request: request.url.endswith("/completions") and seen.append(request.post_data_json))
    return seen
