"""The routes of the dashboard's models view: their guard, what they may delete, and downloads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shoal._errors import RequestError
from shoal.checkpoints.locate import download
from shoal.checkpoints.remote import hub as cache
from shoal.options import LoadOptions
from shoal.service.registry import Registry
from shoal.service.stored_models import Room, delete_unfinished
from tests.support.models import write_folder, write_gguf
from tests.support.platforms import needs_posix
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.ollama_store import add_model


@pytest.fixture
def mixed(hub, tiny, tmp_path):
    """team/m has safetensors and two GGUF models."""
    hub.add_folder("team/m", tiny)
    for kind in ("Q8_0", "F16"):
        hub.repositories["team/m"][f"m-{kind}.gguf"] = write_gguf(tmp_path / f"{kind}.gguf", tiny, kind).read_bytes()


def ask(served, verb, name):
    return served.post(f"/dashboard/models/{verb}", name=name)


def downloads(served):
    return {each["name"]: each for each in served.http.get("/dashboard/state").json()["downloads"]}


def deletable(served):
    return {each["name"]: each["can_delete"] for each in served.http.get("/dashboard/models").json()["stored"]}


def test_without_the_flag_nothing_is_asked_of_the_hub_or_deleted(hub, mixed, tiny, monkeypatch):
    download("team/m")
    asked = []
    monkeypatch.setattr(hub, "verify_request", lambda *request: not asked.append(request))
    with serving(tiny) as served:
        for verb in ("look-up", "download", "delete", "delete-unfinished"):
            assert "--allow-downloads" in ask(served, verb, "team/m").json()["error"]["message"]
        assert ask(served, "load", "team/m:F16").status_code == 404
        assert deletable(served) == {"tiny": False}
    assert not asked and cache.find_cached("team/m")


def test_a_name_is_never_a_path(hub, tiny, monkeypatch):
    monkeypatch.chdir(tiny.parents[1])
    with serving(allow_downloads=True) as served:
        for name in (str(tiny), f"{tiny.parent.name}/tiny", "../tiny"):
            assert [ask(served, verb, name).status_code for verb in ("look-up", "delete", "load")] == [404] * 3
        assert ask(served, "download", str(tiny)).status_code == 404
    assert (tiny / "model.safetensors").is_file()


@needs_posix
def test_deleting_spares_other_models_the_operators_files_and_ollamas(hub, mixed, tmp_path, monkeypatch):
    _, named, _ = map(download, ("team/m", "team/m:F16", "team/m:Q8_0"))
    (tmp_path / "mine.gguf").symlink_to(named)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    add_model(tmp_path / "ollama", "registry.ollama.ai/team/other/latest", model=tmp_path / "F16.gguf")
    with serving(tmp_path / "mine.gguf", allow_downloads=True) as served:
        kept = {"mine": False, "team/m:F16": False, "team/other:latest": False}
        assert deletable(served) == kept | {"team/m": True, "team/m:Q8_0": True}
        assert [ask(served, "delete", name).status_code for name in kept] == [404, 400, 404]
        ask(served, "load", "team/m:q8_0").raise_for_status()
        assert "unload it first" in ask(served, "delete", "team/m:Q8_0").text
        ask(served, "delete", "team/m").raise_for_status()
        assert list(cache.cached_models()) == ["team/m:F16", "team/m:Q8_0"]
        ask(served, "unload", "team/m:q8_0").raise_for_status()
        ask(served, "delete", "team/m:Q8_0").raise_for_status()
        assert deletable(served) == kept


def test_a_requests_download_can_be_cancelled_and_then_resumes(hub, mixed):
    gate, name = threading.Event(), "team/m:F16"
    hub.drop_after["m-F16.gguf"] = 5000
    hub.on_send = lambda: len(hub.sent) == 2 and gate.wait(60)
    with serving(allow_downloads=True) as served, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(served.post, "/completion", model=name, prompt="a", n_predict=1)
        wait_until(lambda: len(hub.sent) == 2)
        ask(served, "download", name).raise_for_status()
        assert downloads(served)[name]["done"] == 5000
        assert "is downloading" in ask(served, "delete-unfinished", "team/m").text
        ask(served, "cancel", name).raise_for_status()
        assert "was cancelled" in answer.result().text
        gate.set()
        wait_until(lambda: all(thread.name != "shoal-pull" for thread in threading.enumerate()))
        assert (downloads(served)[name]["phase"], cache.find_cached(name)) == ("cancelled", None)
        download(name)  # as `shoal pull` would
        assert not downloads(served)
    assert [start for _, start in hub.sent].count(0) == 1


def test_a_model_that_cannot_run_is_refused_before_it_is_downloaded(hub, tmp_path):
    hub.add_folder("team/m", write_folder(tmp_path / "model", model_type="rwkv7"))
    with serving(allow_downloads=True) as served:
        ask(served, "download", "team/m").raise_for_status()
        wait_until(lambda: downloads(served)["team/m"]["phase"] == "failed")
        assert "rwkv7" in downloads(served)["team/m"]["error"]
    assert "model.safetensors" not in dict(hub.sent)


@needs_posix
def test_an_unfinished_models_shards_are_deleted_and_a_whole_model_stays(hub, tiny, tmp_path):
    hub.add_folder("team/m", write_folder(tmp_path / "model", sharded=True))
    hub.repositories["team/m"]["m-F16.gguf"] = write_gguf(tmp_path / "m.gguf", tiny).read_bytes()
    download("team/m:F16")
    *whole, last = cache.model_files(download("team/m"))
    last.resolve().rename(f"{last.resolve()}.shoal-1.incomplete")
    last.unlink()
    before = sum(blob.stat().st_size for blob in hub.cache.glob("*/blobs/*"))
    with pytest.raises(RequestError, match="started with team/m's files"):
        delete_unfinished(Registry([str(last.parent)], LoadOptions()), "team/m")
    with serving(allow_downloads=True) as served:
        (left,) = served.http.get("/dashboard/models").json()["unfinished"]
        ask(served, "delete-unfinished", "team/m").raise_for_status()
    assert before - sum(blob.stat().st_size for blob in hub.cache.glob("*/blobs/*")) == left["size"]
    assert whole and not any(shard.exists() for shard in whole)
    assert list(cache.cached_models()) == ["team/m:F16"]


def test_a_cluster_holds_what_no_one_node_does():
    registry = Registry([], LoadOptions())
    registry.cluster = SimpleNamespace(nodes=lambda: [SimpleNamespace(memory=4 * 10**9)] * 2)
    assert [Room.of(registry).holds(size * 10**9) for size in (7, 8)] == [True, False]
