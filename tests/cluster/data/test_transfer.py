import os
import shutil

import numpy as np
import pytest

from shoal._errors import CheckpointError
from shoal.checkpoints.excerpt import Excerpt
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.lora import open_lora
from shoal.cluster.data import transfer
from shoal.cluster.data.transfer import SourceFiles, Transfer
from shoal.models.adapters import with_adapters
from shoal.models.build import build_model
from shoal.models.sharding import Shard, shard_model
from tests.support.adapters import write_adapter
from tests.support.models import write_gguf
from tests.support.tiny_models import recorded
from tests.support.tiny_models.retrieval import write_retriever


class FakeHead:
    def __init__(self, fail_after_bytes=None, corrupt_chunks=0):
        self.sent, self.fail_after_bytes, self.corrupt_chunks = 0, fail_after_bytes, corrupt_chunks

    def read(self, excerpt, start):
        for at in range(start, excerpt.size, transfer.CHUNK_BYTES):
            if self.fail_after_bytes is not None and self.sent >= self.fail_after_bytes:
                raise ConnectionError
            chunk, self.corrupt_chunks = transfer.read_chunk(excerpt, at), self.corrupt_chunks - 1
            self.sent += len(chunk)
            yield chunk if self.corrupt_chunks < 0 else bytes(len(chunk))

    digest = staticmethod(transfer.digest)


@pytest.fixture
def fetch(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1000)
    path, layers = write_gguf(tmp_path / "tiny.gguf", tiny), range(1, 2)

    def run(head):
        model = build_model(open_checkpoint(path))
        job = Transfer(model, layers, SourceFiles.of("tiny", model), lambda size: None)
        for copy, original in zip(job.run(head).tensors(layers), model.tensors(layers), strict=True):
            assert next(copy.file_tensors()).path.is_relative_to(tmp_path / "home")
            np.testing.assert_array_equal(copy.dense(), original.dense())
        assert job.done_bytes == job.total_bytes == sum(tensor.size for tensor in model.tensors(layers)) < model.size
        return job.total_bytes

    run.path = path
    return run


def test_an_interrupted_transfer_resumes_and_a_finished_one_is_kept_until_the_file_changes(fetch, tmp_path):
    first, second, third, fourth = FakeHead(fail_after_bytes=20_000), FakeHead(), FakeHead(), FakeHead()
    with pytest.raises(ConnectionError):
        fetch(first)
    assert fetch(second) == first.sent + second.sent
    fetch(third)
    os.utime(fetch.path, ns=(1, 1))
    assert (fetch(fourth), third.sent) == (fourth.sent, 0)
    assert len(list(tmp_path.glob("home/layers/1/*/*"))) == 1


def test_a_corrupt_chunk_is_fetched_again_and_never_kept(fetch):
    with pytest.raises(CheckpointError, match="damaged twice"):
        fetch(FakeHead(corrupt_chunks=10**6))
    head = FakeHead(corrupt_chunks=1)
    assert fetch(head) < head.sent


def test_an_embedders_dense_layers_stay_apart_though_their_files_have_one_name_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    model, layers = build_model(open_checkpoint(write_retriever(tmp_path, "embedding_gemma"))), range(5, 6)
    copied = Transfer(model, layers, SourceFiles.of("tiny", model), lambda size: None).run(FakeHead())
    for copy, original in zip(copied.last_tensors(), model.last_tensors(), strict=True):
        np.testing.assert_array_equal(copy.dense(), original.dense())


def test_a_file_that_is_replaced_or_deleted_is_no_longer_served(fetch, tmp_path):
    model = build_model(open_checkpoint(fetch.path))
    files, tensor = SourceFiles.of("tiny", model), transfer.stored_tensors(model)[0]
    original = fetch.path.rename(tmp_path / "original")
    with pytest.raises(CheckpointError, match="can't be read"):
        files.check()
    shutil.copy2(original, fetch.path)  # with the same size and time
    with pytest.raises(CheckpointError, match="has changed"):
        transfer.digest(Excerpt.whole(tensor), files.identities[fetch.path])
    original.replace(fetch.path)
    files.check()


def test_adapters_of_one_shape_stay_apart_and_a_retrained_one_is_fetched_without_its_base(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    checkpoint, folders = open_checkpoint(tiny), [write_adapter(tmp_path / str(n), tiny, seed=n) for n in range(2)]

    def fetched_bytes():
        model = with_adapters(build_model(checkpoint), checkpoint, {each.name: open_lora(each) for each in folders})
        head, layers = FakeHead(), range(1, 2)
        copied = Transfer(model, layers, SourceFiles.of("tiny", model), lambda size: None).run(head)
        for copy, original in zip(copied.tensors(layers), model.tensors(layers), strict=True):
            np.testing.assert_array_equal(copy.dense(), original.dense())
        return head.sent

    fetched_bytes()
    write_adapter(folders[1], tiny, seed=2)
    assert 0 < fetched_bytes() < (folders[1] / "adapter_model.safetensors").stat().st_size
    assert len(list(tmp_path.glob("home/layers/1/*/*"))) == 3


def fetch_shard(model, rank, shares, head):
    """Checks every tensor of the copy, and gives the bytes that the transfer counted."""
    shard, layers = shard_model(model, Shard(rank, shares)), range(model.spec.layers)
    job = Transfer(shard, layers, SourceFiles.of("tiny", model), lambda size: None)
    for copy, original in zip(job.run(head).tensors(layers), shard.tensors(layers), strict=True):
        assert all("layers" in stored.path.parts for stored in copy.file_tensors())
        np.testing.assert_array_equal(copy.read_all(), original.read_all())
    assert job.done_bytes == job.total_bytes
    return job.total_bytes


@pytest.mark.parametrize(
    ("case", "is_gguf"),
    [
        ("qwen3_5_moe_text", True),  # stacked experts, and tiled value heads
        ("qwen3_next", False),  # heads interleaved in fused tensors
        ("gpt_oss_mxfp4", False),
        ("deepseek_v3", False),
        ("nemotron_h", True),
    ],
)
def test_a_rank_fetches_only_its_own_rows(tmp_path, monkeypatch, case, is_gguf):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 5000)
    path = recorded.write_gguf(tmp_path / "m.gguf", case) if is_gguf else recorded.write_safetensors(tmp_path, case)
    model, head = build_model(open_checkpoint(path)), FakeHead()
    whole = sum(tensor.size for tensor in transfer.stored_tensors(model, range(model.spec.layers)))
    assert fetch_shard(model, 1, (1, 1), head) == head.sent < 0.7 * whole


def test_a_ranks_rows_resume_are_kept_and_give_way_to_those_of_a_new_share(fetch, tmp_path):
    model, heads = build_model(open_checkpoint(fetch.path)), [FakeHead(20_000), *(FakeHead() for _ in range(3))]

    def saved_bytes():
        return sum(path.stat().st_size for path in (tmp_path / "home").rglob("*") if path.is_file())

    with pytest.raises(ConnectionError):
        fetch_shard(model, 1, (1, 1), heads[0])
    assert fetch_shard(model, 1, (1, 1), heads[1]) == heads[0].sent + heads[1].sent == saved_bytes()
    fetch_shard(model, 1, (1, 1), heads[2])
    assert heads[2].sent == 0
    assert fetch_shard(model, 1, (1, 9), heads[3]) == saved_bytes()


def test_a_rank_takes_its_rows_from_whole_tensors_that_its_node_already_has(fetch):
    model, head = build_model(open_checkpoint(fetch.path)), FakeHead()
    Transfer(model, range(model.spec.layers), SourceFiles.of("tiny", model), lambda size: None).run(FakeHead())
    fetch_shard(model, 0, (1, 1), head)
    assert head.sent == 0
