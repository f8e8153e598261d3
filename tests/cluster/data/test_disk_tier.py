"""The disk cache under each split: a hit has one machine's bits, and anything wrong is a miss."""

import errno
import threading
from contextlib import closing

import pytest

import shoal
from shoal.backends.disk.store import EntryStore
from shoal.cluster.data import disk_tier
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.engine.scheduling import offload
from tests.support.disk_cache import OPTIONS, SAMPLING, prompt, run
from tests.support.local_cluster import LocalCluster, pipeline, tensor
from tests.support.models import write_folder
from tests.support.serving import wait_until
from tests.support.tiny_models.recorded import write_safetensors


@pytest.fixture(autouse=True)
def _wait_for_every_save(monkeypatch):
    """On a busy machine, the usual limit could drop a save that a later hit needs."""
    monkeypatch.setattr(disk_tier, "_CLOSE_SECONDS", 60)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("disk") / "plain")


@pytest.fixture(scope="module")
def cold(plain):
    return alone(plain)


def alone(model):
    with closing(Runner.local(model, OPTIONS.replace(disk_cache=0))) as runner:
        return run(runner, prompt(0))[0]


def once(model, *splits):
    with LocalCluster(*splits).running(model, OPTIONS) as runner:
        return run(runner, prompt(0))


def files_by_node(prompt_cache):
    files = sorted(prompt_cache.glob("*.kv"))
    return [[each for each in files if each.name[:16] == salt] for salt in {each.name[:16] for each in files}]


@pytest.mark.parametrize("split", [pipeline(1, 3), tensor(1, 2)], ids=["pipeline", "tensor"])
def test_a_recurrent_model_hits_after_a_restart_in_several_batches(split, prompt_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "_BATCH_ENTRIES", 7)
    model = write_safetensors(tmp_path / "model", "qwen3_5_moe_text")
    expected = alone(model)
    assert [once(model, split), once(model, split)] == [(expected, 0), (expected, 592)]


def test_other_layers_and_other_shares_never_read_a_nodes_entries(plain, cold, prompt_cache):
    for split in pipeline(1), pipeline(), tensor(1, 1), tensor(3, 1):
        assert once(plain, split) == (cold, 0)
    assert len(files_by_node(prompt_cache)) == 7
    assert once(plain, tensor(1, 1)) == (cold, 592)


@pytest.mark.parametrize("fault", ["deleted", "damaged"])
def test_what_one_node_has_lost_is_computed_and_saved_there_again(plain, cold, prompt_cache, fault):
    once(plain, pipeline(1))
    broken, whole = files_by_node(prompt_cache)
    for file in broken:
        if fault == "deleted":
            file.unlink()
        else:
            file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"x"))
    assert once(plain, pipeline(1)) == (cold, 0)
    if fault == "damaged":  # a fetch stops at its first bad entry, so it may not have met every file
        assert all(once(plain, pipeline(1))[0] == cold for _ in broken[1:])
    assert once(plain, pipeline(1)) == (cold, 592)
    assert whole in files_by_node(prompt_cache)


def test_a_nodes_full_disk_is_named_once_on_the_head_and_changes_no_answer(plain, cold, prompt_cache, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (cluster := LocalCluster(pipeline(1))).running(plain, OPTIONS) as runner:
        cluster.chains[0].workers[1].disk._store.folder.write = full
        assert run(runner, prompt(0)) == (cold, 0)
        wait_until(lambda: "on node" in caplog.text)
        run(runner, prompt(1))
    assert caplog.text.count("on node 127.0.0.1, the disk cache can't write") == 1
    assert once(plain, pipeline(1)) == (cold, 0)


def test_a_request_goes_to_the_replica_whose_disk_has_its_prompt(plain, cold, prompt_cache):
    once(plain, pipeline(1))
    assert once(plain, pipeline(), pipeline(1)) == (cold, 592)


def test_a_node_that_is_lost_during_a_read_leaves_the_request_to_another_replica(
    plain, cold, prompt_cache, monkeypatch
):
    once(plain, pipeline(1))
    reading, released, cluster = threading.Event(), threading.Event(), LocalCluster(pipeline(), pipeline(1))
    monkeypatch.setattr(EntryStore, "read", lambda *_: reading.set() or not released.wait(60))
    with cluster.running(plain, OPTIONS) as runner:
        handle = runner.submit(GenerateRequest([prompt(0)], SAMPLING, streamed=False))
        wait_until(reading.is_set)
        cluster.chains[1].kill()
        (result,) = join(handle.mailbox.take())
        released.set()
    assert (result.tokens, result.logprobs) == cold


@pytest.mark.slow
def test_a_node_on_another_back_end_refuses_a_size_and_otherwise_runs_without(plain, prompt_cache):
    cluster = LocalCluster(pipeline(1), backend="torch")
    with (
        pytest.raises(shoal.ShoalError, match="only the cpu back end has a disk cache"),
        cluster.running(plain, OPTIONS),
    ):
        pass
    with cluster.running(plain, OPTIONS.replace(disk_cache="auto")) as runner:
        assert run(runner, prompt(0))[1] == 0
    assert not files_by_node(prompt_cache)
