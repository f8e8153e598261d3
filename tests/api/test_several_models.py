import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.checkpoints.locate import locate
from shoal.engine.loop import StepLoop
from shoal.service import registry
from tests.support.models import write_folder
from tests.support.serving import serving, wait_until


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    return [write_folder(root / name, seed=seed) for seed, name in enumerate("abc")]


@pytest.fixture
def loads(monkeypatch):
    """The names that have been loaded. A name in `blockers` waits for its event first."""
    names, load = type("Loads", (list,), {"blockers": {}})(), registry.load

    def watched(plan):
        names.append(name := plan.name)
        assert name not in names.blockers or names.blockers[name].wait(60)
        return load(plan)

    monkeypatch.setattr(registry, "load", watched)
    return names


def ask(served, model, prompt="a"):
    return served.post("/completion", model=model, prompt=prompt, seed=0, n_predict=30, ignore_eos=True)


def loaded(served):
    return [model["name"] for model in served.http.get("/api/ps").json()["models"]]


def test_a_downloaded_model_loads_once_on_its_first_requests(hub, tiny, loads):
    hub.add_folder("team/tiny", tiny)
    locate("team/tiny")
    names = ["team/tiny", "Team/TINY"] * 4
    with serving() as served, ThreadPoolExecutor(8) as pool:
        assert ([model.id for model in served.openai.models.list()], loaded(served)) == (["team/tiny"], [])
        assert {response.status_code for response in pool.map(lambda name: ask(served, name), names)} == {200}
        assert loads == loaded(served) == ["team/tiny"]
        assert ask(served, None).status_code == 400


@pytest.mark.parametrize("allowed", [False, True])
def test_a_request_never_names_a_path_and_downloads_only_if_allowed(hub, tiny, tmp_path, monkeypatch, allowed):
    hub.add_folder("team/tiny", tiny)
    shutil.copytree(tiny, tmp_path / "local/model")
    monkeypatch.chdir(tmp_path)
    with serving(allow_downloads=allowed) as served:
        for name in (str(tiny), "local/model", "./local/model", "local/../local/model", "a/..", "\0"):
            assert ask(served, name).status_code == served.post("/api/show", model=name).status_code == 404
        assert not hub.sent
        assert ask(served, "team/tiny").status_code == (200 if allowed else 404)


def test_one_models_load_blocks_nothing_else(folders, loads):
    loads.blockers["b"] = threading.Event()
    with serving(*folders[:2], wait=False) as served, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, served, "b")
        wait_until(lambda: "b" in loads)
        assert (ask(served, "a").status_code, served.http.get("/health").status_code) == (200, 503)
        loads.blockers["b"].set()
        assert waiting.result().status_code == 200
        wait_until(lambda: served.http.get("/health").status_code == 200)


def test_the_least_recently_used_idle_model_unloads_when_memory_is_short(folders, monkeypatch, steps):
    def free_memory():
        return 500_000_000 - 210_000_000 * sum(
            thread.name == "shoal-model" and thread not in before and thread is not threading.current_thread()
            for thread in threading.enumerate()
        )

    before = set(threading.enumerate())
    monkeypatch.setattr("shoal._host.free_memory", free_memory)
    with serving(*folders, kv_tokens=1024) as served:
        assert loaded(served) == ["b", "c"]
        ask(served, "b"), ask(served, "a")
        assert loaded(served) == ["b", "a"]
        steps.hold()
        busy = [served.openai.completions.create(model=name, prompt="a", stream=True) for name in "ab"]
        refused = ask(served, "c")
        assert (refused.status_code, "MB is free" in refused.text) == (503, True)
        steps.resume()
        assert all(list(stream) for stream in busy)


def test_a_model_whose_thread_crashes_fails_its_requests_and_loads_again(tiny, monkeypatch):
    with serving(tiny) as served:
        expected = ask(served, None).json()["tokens"]
        with monkeypatch.context() as patch:
            patch.setattr(StepLoop, "_collect", lambda *_: 1 / 0)
            assert "crashed" in ask(served, None).text
        assert ask(served, None).json()["tokens"] == expected


def test_eight_threads_on_two_models_with_loads_unloads_and_cancellations_give_serial_outputs(folders, loads):
    jobs = [("ab"[number % 2], "x" * (1 + number)) for number in range(96)]
    with serving(*folders[:2], parallel=3, kv_tokens=256) as served:
        expected = [ask(served, *job).json()["tokens"] for job in jobs]

        def work(job):
            chance = random.Random(job[1]).random()
            if chance < 0.3:
                assert served.post("/api/generate", model=job[0], keep_alive=0).json()["done_reason"] == "unload"
            elif chance < 0.6:
                body = {"model": job[0], "prompt": job[1], "stream": True, "ignore_eos": True}
                with served.http.stream("POST", "/completion", json=body) as response:
                    next(response.iter_bytes())
            return ask(served, *job).json()["tokens"]

        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(jobs), 16):  # a model unloads only when it is idle
                assert list(pool.map(work, jobs[start : start + 16])) == expected[start : start + 16]
    assert len(loads) > 4
