import threading

import pytest

from shoal.engine.scheduling.scheduler import Scheduler
from shoal.service import registry
from tests.support.serving import serving, wait_until


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
def test_when_a_models_thread_dies_its_requests_fail_health_says_so_and_it_loads_again(tiny, monkeypatch, kind):
    def die(*_):
        raise kind("bang")

    body, may_load, load = {"prompt": "a", "n_predict": 5, "seed": 1}, threading.Event(), registry.load
    with serving(tiny) as served:
        before = served.post("/completion", **body).json()["content"]
        monkeypatch.setattr(registry, "load", lambda *arguments: may_load.wait(60) and load(*arguments))
        with monkeypatch.context() as broken:
            broken.setattr(Scheduler, "complete", lambda *_: broken.setattr(Scheduler, "plan", die))
            failed = served.post("/completion", **body)
        assert (failed.status_code, "crashed (bang)" in failed.text) == (500, True)
        health = served.http.get("/health")
        assert (health.status_code, "crashed" in health.text) == (503, True)
        may_load.set()
        wait_until(lambda: served.http.get("/health").status_code == 200)
        assert served.registry.runners() and served.post("/completion", **body).json()["content"] == before
