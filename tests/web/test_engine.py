"""The engine view."""

from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import check_view, wait_for_redraw
from tests.support.models import write_folder
from tests.support.serving import serving, wait_until


def headline(page, title):
    return page.locator(".plot", has=page.get_by_text(title, exact=True)).locator("strong")


def test_requests_beyond_the_batch_are_counted_even_during_a_long_step(page, tiny, steps):
    with serving(tiny, parallel=2) as served, ThreadPoolExecutor(7) as pool:
        page.goto(f"{served.url}/#engine")
        seen = len(steps.seen)
        steps.hold()
        try:
            answers = [pool.submit(served.post, "/completion", prompt="a", n_predict=20, ignore_eos=True)]
            wait_until(lambda: len(steps.seen) > seen)
            answers += [
                pool.submit(served.post, "/completion", prompt="b", n_predict=20, ignore_eos=True) for _ in range(6)
            ]
            expect(headline(page, "Queue")).to_have_text("6 waiting")
            steps.permits.release(1)
            expect(headline(page, "Batch")).to_have_text("2 of 2")
            expect(headline(page, "Queue")).to_have_text("5 waiting")
        finally:
            steps.resume()
        assert [answer.result().status_code for answer in answers] == [200] * 7
        expect(headline(page, "Queue")).to_have_text("0 waiting")


def test_it_has_the_figures_of_metrics_for_the_busy_model_from_its_first_request(page, tiny, tmp_path, script):
    script("abc" * 20)
    with serving(tiny, write_folder(tmp_path / "other")) as served:
        served.post("/dashboard/models/unload", name="other").raise_for_status()
        page.goto(f"{served.url}/#engine")
        chooser = page.get_by_label("Model to watch")
        expect(chooser).to_have_value("tiny")
        held = []
        page.route("**/dashboard/state", lambda route: held.append(route))  # so that no poll comes between the requests
        wait_until(lambda: page.title() and held)  # Playwright calls the handler only during a call of its own
        for _ in range(3):
            served.post("/completion", model="other", prompt=[*b"abc" * 11]).raise_for_status()
        page.unroute_all()
        expect(chooser).to_have_value("other")
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        totals = {each.name: each.value for f in families for each in f.samples if each.labels == {"model": "other"}}
        prompt, hits, generated = (
            totals[f"shoal_{name}_tokens_total"] for name in ("prompt", "prefix_hit", "generated")
        )
        expect(page.locator("#totals")).to_contain_text(f"{prompt:.0f} prompt tokens and {generated:.0f} generated")
        expect(headline(page, "Cache hits")).to_have_text(f"{hits / prompt:.0%} of prompt tokens")
        expect(page.locator(".plot", has=page.get_by_text("Decode", exact=True))).to_contain_text("peak")
        chooser.select_option("tiny")
        served.post("/completion", model="other", prompt="a").raise_for_status()
        wait_for_redraw(page)
        expect(chooser).to_have_value("tiny")


def test_drafts_that_one_poll_sees_and_the_next_sees_accepted_are_never_over_100_percent(page, tiny):
    with serving(tiny) as served:
        stats = served.stats
        stats.drafted_tokens = 8
        page.goto(f"{served.url}/#engine")
        expect(headline(page, "Drafts")).to_have_text("0% accepted")
        vars(stats).update(drafted_tokens=12, accepted_drafts=6)
        expect(headline(page, "Drafts")).to_have_text("50% accepted")
        expect(page.locator(".plot", has=page.get_by_text("Drafts", exact=True))).to_contain_text("peak 100%")


def test_it_plots_prefill_cache_hits_and_drafts_and_scrolls_by_keyboard(page, tiny, script):
    script("abc" * 20)
    with serving(tiny) as served:
        page.goto(f"{served.url}/#engine")
        expect(headline(page, "Cache hits")).to_contain_text("none yet")
        prompt = [*b"abc" * 11]
        for _ in range(20):
            served.post("/completion", prompt=prompt).raise_for_status()
        stats = served.stats
        assert (stats.prefilled_tokens, stats.cached_tokens) == (33 + 19, 19 * 32)
        expect(headline(page, "Cache hits")).to_have_text("92% of prompt tokens")
        # How many are drafted depends on the steps' times, so the share can be any number. JavaScript rounds halves up.
        accepted = int(100 * (stats.accepted_drafts / stats.drafted_tokens) + 0.5)
        expect(headline(page, "Drafts")).to_have_text(f"{accepted}% accepted")
        expect(page.locator(".plot", has_text="Prefill")).to_contain_text("peak")
        expect(page.locator(".timeline").nth(1).locator("i")).to_have_count(3)
        check_view(page, "engine")
        page.get_by_role("button", name="Theme").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("End")
        expect(page.locator(".timeline").last).to_be_in_viewport()
        assert page.get_by_role("region", name="Engine").evaluate("view => view.scrollTop") > 0
