"""What the tests of every view of the dashboard share."""

import os
from itertools import product
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe

MARKUP = "<img src=x onerror=alert(1)>"

_SIZES = {"narrow": {"width": 390, "height": 780}, "wide": {"width": 1200, "height": 720}}
_FITS = "[...document.querySelectorAll('html, main, .view, .page, dialog')].every(e => e.scrollWidth <= e.clientWidth)"
# Preloading would add a style, which the page's policy forbids.
_VIOLATIONS = "async () => (await axe.run({ resultTypes: ['violations'], preload: false })).violations"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def double_click(target, wait):
    """Calls `wait` between the clicks, so that the second one meets whatever the first has put in that place."""
    target.click()
    wait()
    target.page.mouse.down(click_count=2)
    target.page.mouse.up(click_count=2)


def hold_enter(target, wait):
    """Holds Enter down on a button until `wait` returns and the key has repeated."""
    target.focus()
    target.page.keyboard.down("Enter")
    wait()
    target.page.keyboard.down("Enter")
    target.page.keyboard.up("Enter")


def open_view(page, title):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=title).click()


def wait_for_redraw(page, path="/dashboard/state"):
    """Wait until the page has polled `path` and drawn the answer, which it does before it asks again."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: path in request.url)


def check_view(page, name):
    """On a phone and a desktop, nothing overflows sideways. In both themes, axe finds no serious fault.

    If SHOAL_SCREENSHOTS names a folder, pictures of the view are saved there.
    """
    if folder := os.environ.get("SHOAL_SCREENSHOTS"):
        _save_screenshots(page, Path(folder), name)
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    for size, scheme in (("narrow", "dark"), ("wide", "light")):
        page.set_viewport_size(_SIZES[size])
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(_FITS)
        faults = [each for each in page.evaluate(_VIOLATIONS) if each["impact"] in ("serious", "critical")]
        assert not [(each["id"], at["html"], at["failureSummary"]) for each in faults for at in each["nodes"]]


def _save_screenshots(page, folder, name):
    for size, scheme in product(_SIZES, ("dark", "light")):
        page.set_viewport_size(_SIZES[size])
        page.emulate_media(color_scheme=scheme)
        if page.locator(".plot").count():
            wait_for_redraw(page)  # plots take the theme's colours at their next draw
        page.screenshot(path=folder / f"{name}-{size}-{scheme}.png", caret="initial")
