"""The main flows in Firefox. Playwright drives only a build of its own, so these use Mozilla's Marionette."""

import csv
import io
import shutil
from contextlib import suppress

import pytest
from marionette_driver import By
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from shoal.catalog.suggestions import SUGGESTIONS
from tests.support.pictures import draw, encoded
from tests.support.serving import serving, wait_until
from tests.support.sheets import survey_in_process

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")

_PREFERENCES = {
    "network.dns.disabled": True,  # with the next one, Firefox reaches only the tests' own addresses
    "network.proxy.type": 0,
    "ui.primaryPointerCapabilities": 6,  # a mouse, which a headless Firefox lacks
    "browser.download.folderList": 2,  # which means browser.download.dir
}
_READ_DATABASE = """
  const [name, done] = arguments;
  indexedDB.open(`shoal.${name}`).onsuccess = ({ target }) =>
    (target.result.transaction(name).objectStore(name).getAll().onsuccess = ({ target }) => done(target.result));
"""


class Tab:
    """A Firefox tab. Finding, clicking and expecting all wait for the page."""

    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def click(self, name, within="*"):
        path = f'//{within}//button[@aria-label="{name}" or normalize-space()="{name}"][not(ancestor::*[@hidden])]'
        self.driver.find_element(By.XPATH, path).click()

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.value ?? each.innerText)"
        return self.driver.execute_script(script, [selector])

    def expect(self, selector, *texts):
        with suppress(AssertionError):  # the next line says what it found instead
            wait_until(lambda: self.texts(selector) == list(texts), pause=0.02)
        assert self.texts(selector) == list(texts)

    def stored(self, name):
        """The records that the page has committed to one of its databases. This doesn't wait."""
        return self.driver.execute_async_script(_READ_DATABASE, [name])

    def downloaded(self, name):
        """Firefox makes an empty file first, and moves the whole one there."""
        path = self.downloads / name
        wait_until(lambda: path.exists() and path.stat().st_size)
        return path.read_text(encoding="utf-8-sig")


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    """Each test has a server of its own, and so an origin with nothing stored."""
    if not FIREFOX:
        pytest.skip("needs Firefox on the PATH")
    folder = tmp_path_factory.mktemp("firefox")
    preferences = _PREFERENCES | {"browser.download.dir": str(folder)}
    files = {"workspace": str(folder), "gecko_log": str(folder)}
    driver = Marionette(bin=FIREFOX, app="fxdesktop", port=0, headless=True, prefs=preferences, **files)
    try:
        driver.start_session({"strictFileInteractability": False})  # the file inputs are hidden
        driver.timeout.implicit = 60
        yield Tab(driver, folder)
    finally:
        driver.cleanup()


def test_a_chat_keeps_its_draft_and_is_answered_searched_and_exported(tab, tiny, script, tmp_path):
    script("5~10 and 20~30\n\n```python\nx = 1\n```")
    (notes := tmp_path / "notes.txt").write_text("A herring")
    (picture := tmp_path / "a.png").write_bytes(encoded(draw("page")))
    with serving(tiny) as served:
        tab.driver.navigate(served.url)
        tab.find("#composer textarea:focus").send_keys("Read")
        tab.find("#composer [type=file]").send_keys(f"{notes}\n{picture}")
        tab.find("#composer img")
        wait_until(lambda: len(tab.stored("attachments")) == 2)
        tab.driver.refresh()
        tab.expect("#composer textarea, #composer .file span", "notes.txt", "Read")
        tab.click("Remove picture 1")
        tab.find("#composer textarea").send_keys(Keys.ENTER)
        tab.expect(".assistant[aria-busy=false] :is(p, code)", "5~10 and 20~30", "x = 1")
        wait_until(lambda: tab.stored("chats")[0]["messages"][-1]["ending"] == "stop")
        tab.driver.refresh()
        tab.click("New chat")
        tab.find("[type=search]").send_keys("20 herring")
        tab.find("#chats .title").click()
        tab.expect(".assistant .hljs-number", "1")
        tab.click("Export")
        tab.click("Markdown")
        assert tab.downloaded("Read.md").endswith("Read\n\n## tiny\n\n5~10 and 20~30\n\n```python\nx = 1\n```\n")


def test_a_sheet_is_labelled_and_downloaded(tab, tiny, home, tmp_path, monkeypatch):
    survey_in_process(monkeypatch)
    (sheet := tmp_path / "fish.csv").write_text("n,name\n1,cod\n2,tern\n")
    with serving(tiny) as served:
        tab.driver.navigate(f"{served.url}/#jobs")
        tab.find("#drop-zone input").send_keys(str(sheet))
        for label, text in (("Prompt", "Is {name} a fish?"), ("Labels", "yes\nno")):
            field = tab.driver.find_element(By.XPATH, f'//label[starts-with(normalize-space(), "{label}")]//textarea')
            field.clear()
            field.send_keys(text)
        tab.click("Run all 2 rows")
        tab.expect("#results [role=status]", "Finished")
        tab.click("Download CSV")
        rows = list(csv.DictReader(io.StringIO(tab.downloaded("fish-labelled.csv"))))
    assert [(row["name"], row["output"] in ("yes", "no")) for row in rows] == [("cod", True), ("tern", True)]


def test_a_model_is_downloaded_loaded_watched_and_deleted(tab, hub, tiny):
    name = SUGGESTIONS[0].name
    hub.add_folder(name, tiny)
    with serving(allow_downloads=True) as served:
        tab.driver.navigate(served.url)
        tab.click(f"Download {name}")
        tab.click(f"Load {name}")
        tab.expect("#stored .badge", "Loaded")
        tab.find("nav [href='#engine']").click()
        tab.find(".plot canvas")
        tab.find("nav [href='#models']").click()
        tab.click(f"Delete {name}")
        tab.click("Delete", within="dialog")
        tab.expect(".toast span", f"Deleted {name}.")
        assert not list(hub.cache.glob("models--*")) and not served.registry.runners()
