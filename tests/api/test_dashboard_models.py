"""The routes of the dashboard's models view: their guard, what they may delete, and downloads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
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


def loaded(served):
    return [runner.name for runner in served.registry.runners()]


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
        assert deletable(served) == {"tiny": False, "team/m": False}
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
        ask(served, "delete", "team/m").raise_for_status()
        assert list(cache.cached_models()) == ["team/m:F16", "team/m:Q8_0"]
        assert loaded(served) == ["mine", "team/m:q8_0"]
        ask(served, "delete", "team/m:Q8_0").raise_for_status()
        assert (deletable(served), loaded(served)) == (kept, ["mine"])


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


def complete(served, name, **options):
    return served.http.post("/completion", json={"model": name, "prompt": "a", "n_predict": 1}, **options)


@pytest.fixture
def gguf_only(hub, tiny, tmp_path):
    """Several names for the one model of team/g."""
    hub.repositories["team/g"] = {"g-Q8_0.gguf": write_gguf(tmp_path / "g.gguf", tiny, "Q8_0").read_bytes()}
    return ["team/g", "team/g:Q8_0", "TEAM/G:q8_0", "Team/g:g-Q8_0", "team/G:latest"]


@pytest.mark.parametrize("is_downloaded", [False, True])
def test_one_file_under_many_names_is_downloaded_once_and_loaded_once(hub, gguf_only, is_downloaded):
    if is_downloaded:
        download("TEAM/g")
    with serving(allow_downloads=True) as served, ThreadPoolExecutor(5) as pool:
        assert [answer.status_code for answer in pool.map(lambda name: complete(served, name), gguf_only)] == [200] * 5
        (name,) = loaded(served)
        assert deletable(served) == {name: True}
        assert hub.sent == [("g-Q8_0.gguf", 0)]
        assert [folder.name for folder in hub.cache.glob("models--*")] == ["models--team--g"]
        ask(served, "delete", name).raise_for_status()
        assert not loaded(served) and not cache.cached_models()


def test_another_name_for_a_served_file_uses_the_served_model(hub, gguf_only):
    with serving("team/g:Q8_0") as served:
        assert [complete(served, name).status_code for name in gguf_only] == [200] * 5
        assert loaded(served) == ["team/g:Q8_0"]


def test_a_download_under_a_second_name_joins_the_first(hub, gguf_only):
    gate = threading.Event()
    hub.on_send = lambda: gate.wait(60)
    with serving(allow_downloads=True) as served:
        for name in gguf_only[:4]:
            ask(served, "download", name).raise_for_status()
        assert list(downloads(served)) == ["team/g"]
        gate.set()
        wait_until(lambda: not downloads(served))
    assert hub.sent == [("g-Q8_0.gguf", 0)]


def test_a_folder_that_another_tool_spelt_differently_is_not_downloaded_again(hub, tiny):
    hub.add_folder("team/m", tiny)
    download("team/m").parents[1].rename(hub.cache / "models--TEAM--M")
    sent = list(hub.sent)
    assert download("team/m") == cache.find_cached("Team/m") == cache.cached_models()["TEAM/M"]
    assert hub.sent == sent
    cache.remove("team/m")
    assert not list(hub.cache.glob("models--*"))


def test_a_request_that_forbids_downloads_starts_none(hub, mixed):
    with serving(allow_downloads=True) as served:
        refused = complete(served, "team/m", headers={"Shoal-Download": "never"})
        assert (refused.status_code, hub.sent) == (404, [])
        assert complete(served, "team/m").status_code == 200


def test_a_refused_deletion_changes_nothing(hub, mixed, steps, monkeypatch):
    download("team/m")
    with serving(allow_downloads=True) as served, ThreadPoolExecutor(1) as pool:
        steps.hold()
        answer = pool.submit(complete, served, "team/m")
        wait_until(lambda: steps.seen)
        assert "still answering" in ask(served, "delete", "team/m").text
        steps.resume()
        assert answer.result().status_code == 200
        monkeypatch.setattr("os.access", lambda *_: False)
        assert "read-only" in ask(served, "delete", "team/m").text
        assert (loaded(served), served.registry.unloading()) == (["team/m"], {})
        assert cache.find_cached("team/m")


def test_a_load_that_begins_during_a_deletion_waits_and_downloads_nothing(hub, mixed, monkeypatch):
    download("team/m:F16")
    has_begun, may_end, remove = threading.Event(), threading.Event(), cache.remove_model
    monkeypatch.setattr(cache, "remove_model", lambda name: (has_begun.set(), may_end.wait(60), remove(name)))
    with serving(allow_downloads=True) as served, ThreadPoolExecutor(2) as pool:
        deletion = pool.submit(ask, served, "delete", "team/m:F16")
        assert has_begun.wait(60)
        answer = pool.submit(complete, served, "team/m:F16")
        wait_until(served.registry.loading)
        may_end.set()
        assert (deletion.result().status_code, answer.result().status_code) == (200, 404)
        assert (loaded(served), len(hub.sent)) == ([], 1)


def test_a_deletion_is_refused_while_its_repository_downloads_in_another_letter_case(hub, mixed):
    download("team/m:F16")
    gate = threading.Event()
    hub.on_send = lambda: gate.wait(60)
    with serving(allow_downloads=True) as served:
        ask(served, "download", "TEAM/M:Q8_0").raise_for_status()
        assert "is downloading" in ask(served, "delete", "team/m:F16").text
        gate.set()
        wait_until(lambda: not downloads(served))


def cut(blob):
    blob.write_bytes(blob.read_bytes()[:-20])


@needs_posix
@pytest.mark.parametrize("spoil", [cut, Path.unlink])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("team/m:F16", "m-F16.gguf"),
        ("team/m", "part-0.safetensors"),
        ("team/m", "model.safetensors.index.json"),
        ("team/m", "config.json"),
        ("team/m", "tokenizer.json"),
    ],
)
def test_a_damaged_model_is_listed_and_can_be_fetched_again_or_deleted(hub, mixed, tmp_path, name, file, spoil):
    hub.repositories["team/m"].pop("model.safetensors")
    hub.repositories["team/m"] |= {p.name: p.read_bytes() for p in write_folder(tmp_path / "m", sharded=True).iterdir()}
    whole = {"team/m", "team/m:F16"}
    download("team/m:F16")
    blob = (download("team/m") / file).resolve()

    def listed():
        overview = served.http.get("/dashboard/models").json()
        return {each["name"] for each in overview["stored"]}, {e["name"]: e["files"] for e in overview["damaged"]}

    with serving(allow_downloads=True) as served:
        assert listed() == (whole, {})
        spoil(blob)
        assert listed() == (whole - {name}, {name: [file]})
        hub.sent.clear()
        ask(served, "download", name).raise_for_status()
        wait_until(lambda: not served.registry.pulls.running())
        assert (listed(), hub.sent) == ((whole, {}), [(file, 0)])
        assert blob.read_bytes() == hub.repositories["team/m"][file]
        spoil(blob)
        ask(served, "delete", name).raise_for_status()
        assert listed() == (whole - {name}, {})


def test_a_model_that_has_lost_a_shard_is_damaged(hub, tmp_path):
    hub.add_folder("team/m", write_folder(tmp_path / "m", sharded=True))
    (shard := cache.model_files(download("team/m"))[0]).unlink()
    with serving() as served:
        assert [each["files"] for each in served.http.get("/dashboard/models").json()["damaged"]] == [[shard.name]]


@needs_posix
def test_other_tools_files_are_neither_called_damaged_nor_deleted_by_a_download(hub, tiny):
    hub.add_folder("team/m", tiny)
    hub.add_folder("team/odd", tiny)
    hub.repositories["team/odd"]["model.safetensors"] = b"a layout that only another program reads"
    folder, odd = download("team/m"), download("team/odd") / "model.safetensors"
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    with serving(allow_downloads=True) as served:
        assert "team/m" not in [each["name"] for each in served.http.get("/dashboard/models").json()["damaged"]]
        ask(served, "download", "team/odd").raise_for_status()
        wait_until(lambda: downloads(served)["team/odd"]["phase"] == "failed")
    assert odd.is_file()


def test_a_repair_that_fails_says_so_and_a_model_that_shoal_cannot_run_is_not_damaged(hub, mixed, tiny, tmp_path):
    hub.repositories["team/odd"] = {"o-F16.gguf": write_gguf(tmp_path / "o.gguf", tiny, architecture="x").read_bytes()}
    download("team/odd")
    cut(download("team/m:F16").resolve())
    hub.repositories.clear()
    with serving(allow_downloads=True) as served:
        ask(served, "download", "team/m:F16").raise_for_status()
        wait_until(lambda: downloads(served)["team/m:F16"]["phase"] == "failed")
        assert [each["name"] for each in served.http.get("/dashboard/models").json()["damaged"]] == ["team/m:F16"]
