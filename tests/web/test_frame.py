"""What is around every view."""

import pytest
from playwright.sync_api import expect

from tests.support import batches
from tests.support.browser import check_view, open_view
from tests.support.serving import serving, wait_until
from tests.support.team import team


def test_it_asks_for_the_key_until_it_is_right(page, tiny):
    with serving(tiny, access={"api_key": "sécret"}) as served:
        assert "default-src 'none'" in page.goto(served.url).headers["content-security-policy"]
        expect(page.get_by_role("dialog")).to_contain_text("needs its API key")
        check_view(page, "key")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("is wrong")
        page.keyboard.type("sécret\n")
        expect(page.locator("#status")).to_have_text("1 model loaded")
        expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_server_that_stops_is_noticed_and_so_is_its_return(page, tiny):
    with serving(tiny) as served:
        page.goto(f"{served.url}/#engine")
        expect(page.locator(".plot").first).to_be_visible()
        port = served.http.base_url.port
    expect(page.get_by_role("alert")).to_contain_text("The server doesn't answer")
    expect(page.locator("#status")).to_have_text("Offline")
    check_view(page, "offline")
    with serving(tiny, port=port):
        expect(page.locator("#status")).to_have_text("1 model loaded")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_an_empty_server_opens_on_its_models_and_each_view_says_what_to_do(page, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))  # with no other test's jobs
    with serving() as served:
        page.goto(served.url)
        expect(page).to_have_title("Models · Shoal")
        for title in ("Chat", "Jobs", "Engine"):
            open_view(page, title)
            expect(page.locator(f"#{title.lower()}-view .empty").first).to_be_visible()
            check_view(page, f"empty-{title.lower()}")
        open_view(page, "Cluster")
        expect(page.locator("#cluster-view")).to_contain_text("shoal join")
        check_view(page, "empty-cluster")


def test_a_chosen_theme_outlives_a_reload(page, tiny_server):
    page.goto(tiny_server.url)
    for name in ("automatic", "light"):
        page.get_by_role("button", name=f"Theme: {name}").press("Enter")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


@pytest.mark.parametrize(("role", "name"), [("button", "Theme"), ("link", "Jobs")])
def test_a_chat_that_loads_late_leaves_the_focus_in_the_header(page, tiny_server, role, name):
    held = []
    page.route("**/dashboard/state", lambda route: held.append(route), times=1)
    page.goto(tiny_server.url)
    control = page.get_by_role(role, name=name)
    control.focus()
    wait_until(lambda: page.title() and held)  # Playwright calls the handler only during a call of its own
    held[0].continue_()
    expect(page.get_by_label("Message", exact=True)).to_be_visible()
    assert control.evaluate("element => element === document.activeElement")


def test_a_key_that_is_no_admin_sees_only_its_own_jobs_and_cant_unload(page, tiny, home):
    with team(tiny) as (ann, bob, _):
        for served, name in ((ann, "anns.jsonl"), (bob, "bobs.jsonl")):
            batches.start(served, batches.request_line("1", max_tokens=1), name=name)
        page.goto(f"{ann.url}/#jobs")
        page.get_by_label("API key").fill("bob-key")
        page.keyboard.press("Enter")
        expect(page.get_by_text("bobs.jsonl")).to_be_visible()
        expect(page.get_by_text("anns.jsonl")).to_have_count(0)
        open_view(page, "Models")
        expect(page.get_by_text("Only an admin's key may")).to_be_visible()
        expect(page.get_by_role("button", name="Unload")).to_have_count(0)
