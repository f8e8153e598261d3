"""What only an admin may do, and the limits and shares of each key."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shoal.jobs.server import supervisor
from shoal.service import callers
from tests.support import batches
from tests.support.serving import serving, wait_until
from tests.support.team import as_key, team

COMPLETE = "/v1/completions"


def test_only_an_admin_unloads_downloads_or_deletes_and_anyone_loads(hub, tiny, home):
    hub.add_folder("team/m", tiny)
    with team(allow_downloads=True) as (ann, _, root):
        verbs = "look-up", "download", "cancel", "dismiss", "unload", "delete", "delete-unfinished"
        refusals = [ann.post(f"/dashboard/models/{verb}", name="team/m") for verb in verbs]
        refusals += [ann.post(COMPLETE, model="team/m", prompt="a"), ann.http.get("/props?model=team/m")]
        refusals += [ann.post(path, model="team/m", keep_alive=0) for path in ("/api/generate", "/api/chat")]
        assert all(each.status_code == 403 and "--admin-keys" in each.text for each in refusals)
        batch = batches.ended(ann, batches.start(ann, batches.request_line("1", model="team/m")))
        assert "only an admin may download" in str(batch["errors"]) and not list(hub.cache.glob("models--*"))

        root.post(COMPLETE, model="team/m", prompt="a", max_tokens=1).raise_for_status()
        root.post("/api/generate", model="team/m", keep_alive=0).raise_for_status()
        wait_until(lambda: not root.registry.runners())
        ann.post(
            "/api/generate", model="team/m", prompt="a", keep_alive=0, options={"num_predict": 1}
        ).raise_for_status()
        assert [each["expires_in"] for each in ann.http.get("/api/ps").json()["models"]] == [None]


@pytest.mark.parametrize(
    ("access", "is_admin"),
    [
        ({"api_keys": ["ann=k"]}, True),
        ({"api_key": "k", "api_keys": ["bob=b"]}, True),
        ({"api_keys": ["ann=k", "bob=b"]}, False),
    ],
)
def test_the_default_key_and_an_only_key_are_admins(tiny, access, is_admin):
    with serving(tiny, access=access) as served:
        assert as_key(served, "k").post("/dashboard/models/unload", name="tiny").is_success == is_admin


def test_only_an_admins_priority_goes_ahead_of_other_keys(tiny, home, steps):
    with team(tiny, parallel=1) as (ann, bob, root), ThreadPoolExecutor(3) as pool:
        steps.hold()
        for number, (served, priority) in enumerate([(ann, 0), (bob, -5), (root, -1)], 1):
            pool.submit(served.post, COMPLETE, prompt=[number] * 2, max_tokens=5, ignore_eos=True, priority=priority)
            wait_until(lambda number=number: ann.stats.submitted == number and steps.seen)
        steps.resume()
        wait_until(lambda: len(ann.stats.recent) == 3)
        assert ann.stats.recent[0].key_name == "root"
        assert ann.stats.preemptions == 1  # ann's, for root


@pytest.mark.parametrize("limit", [{"access": {"key_max_requests": ["5", "ann=2"]}}, {"max_queue": 1}])
def test_a_key_at_its_limit_of_requests_gets_a_429_and_the_others_dont(tiny, home, steps, limit):
    with team(tiny, parallel=1, **limit) as (ann, bob, _), ThreadPoolExecutor(4) as pool:
        steps.hold()
        held = [pool.submit(each.post, COMPLETE, prompt="a", max_tokens=1) for each in (ann, ann, bob, bob)]
        wait_until(lambda: ann.stats.submitted == 4)
        refused = ann.post("/v1/messages", messages=[{"role": "user", "content": "a"}], max_tokens=1)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        steps.resume()
        assert [each.result().status_code for each in held] == [200] * 4
        assert all(ann.post(COMPLETE, prompt="a", max_tokens=1).is_success for _ in range(5))


def test_a_key_that_has_used_its_tokens_is_told_when_to_try_again(tiny, home, monkeypatch):
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(callers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with team(tiny, access={"key_tokens_per_minute": ["60"]}) as (ann, bob, _):

        def ask(served, **fields):
            return served.post(COMPLETE, prompt=[1] * 20, max_tokens=30, ignore_eos=True, **fields)

        assert ask(ann, logit_bias={"9999": 1}).status_code == 400  # which uses none
        assert batches.ended(ann, batches.start(ann, batches.request_line("1", max_tokens=90)))["status"] == "completed"
        assert [ask(each).status_code for each in (ann, ann, bob)] == [200] * 3
        refused = ask(ann)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "41")  # 100 tokens, less 60
        clock.now += 39
        assert ask(ann).status_code == 429
        clock.now += 2
        assert ask(ann).status_code == 200
        clock.now += 3600
        with ThreadPoolExecutor(8) as pool:  # an idle hour earns no more than a minute's tokens
            assert 2 <= sum(each.is_success for each in pool.map(ask, [ann] * 8)) <= 3


def test_one_keys_jobs_dont_keep_anothers_from_starting(tiny, home, steps, monkeypatch):
    monkeypatch.setattr(supervisor, "_MAX_RUNNING", 1)
    with team(tiny) as (ann, bob, _):
        steps.hold()
        ids = [batches.start(each, batches.request_line("1")) for each in (ann, ann, bob)]
        wait_until(lambda: batches.listed(bob, ids[2])["status"] == "in_progress")
        assert "earlier jobs" in batches.listed(ann, ids[1])["waiting"]
        steps.resume()
