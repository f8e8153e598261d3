"""The engine view."""

from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from tests.support.browser import check_view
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


def test_it_plots_prefill_cache_hits_and_drafts_and_scrolls_by_keyboard(page, tiny, script):
    script("abc" * 20)
    with serving(tiny) as served:
        page.goto(f"{served.url}/#engine")
        expect(headline(page, "Cache hits")).to_contain_text("no recent data")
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
