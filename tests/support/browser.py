"""What every view of the dashboard must pass. With SHOAL_SCREENSHOTS naming a folder, each is saved there."""

import os
from itertools import product
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe

MARKUP = "<img src=x onerror=alert(1)>"

_SIZES = {"narrow": {"width": 390, "height": 780}, "wide": {"width": 1200, "height": 720}}
_AXE = {"resultTypes": ["violations"], "preload": False}  # preloading adds a style, which the page's policy forbids
_FITS = "[...document.querySelectorAll('html, main, .view, .page, dialog')].every(e => e.scrollWidth <= e.clientWidth)"


def check_view(page, name):
    """On a phone and a desktop, nothing overflows sideways. In both themes, axe finds no serious fault."""
    for size, scheme in product(_SIZES, ("dark", "light")):
        page.set_viewport_size(_SIZES[size])
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("SHOAL_SCREENSHOTS"):
            page.wait_for_timeout(1100)  # plots take the theme's colours at their next draw
            page.screenshot(path=Path(folder, f"{name}-{size}-{scheme}.png"), caret="initial")
        if (size, scheme) in (("narrow", "dark"), ("wide", "light")):
            assert page.evaluate(_FITS)
            found = Axe().run(page, options=_AXE).response["violations"]
            faults = [each for each in found if each["impact"] in ("serious", "critical")]
            assert not [(each["id"], at["html"], at["failureSummary"]) for each in faults for at in each["nodes"]]


def open_view(page, title):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=title).click()
