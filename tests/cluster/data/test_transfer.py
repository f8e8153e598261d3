import os
import shutil

import numpy as np
import pytest

from shoal._errors import CheckpointError
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.lora import open_lora
from shoal.cluster.data import transfer
from shoal.cluster.data.transfer import ModelFiles, Transfer
from shoal.models.adapters import with_adapters
from shoal.models.build import build_model
from tests.support.adapters import write_adapter
from tests.support.models import write_gguf
from tests.support.tiny_models.retrieval import write_retriever


class FakeHead:
    def __init__(self, fail_after_bytes=None, corrupt_chunks=0):
        self.sent, self.fail_after_bytes, self.corrupt_chunks = 0, fail_after_bytes, corrupt_chunks

    def read(self, tensor, start):
        for at in range(start, tensor.size, transfer.CHUNK_BYTES):
            if self.fail_after_bytes is not None and self.sent >= self.fail_after_bytes:
                raise ConnectionError
            chunk, self.corrupt_chunks = transfer.read_chunk(tensor, at), self.corrupt_chunks - 1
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
        job = Transfer(model, layers, ModelFiles.of("tiny", model), lambda size: None)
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
    copied = Transfer(model, layers, ModelFiles.of("tiny", model), lambda size: None).run(FakeHead())
    for copy, original in zip(copied.last_tensors(), model.last_tensors(), strict=True):
        np.testing.assert_array_equal(copy.dense(), original.dense())


def test_a_file_that_is_replaced_or_deleted_is_no_longer_served(fetch, tmp_path):
    model = build_model(open_checkpoint(fetch.path))
    files, tensor = ModelFiles.of("tiny", model), transfer.stored_tensors(model)[0]
    original = fetch.path.rename(tmp_path / "original")
    with pytest.raises(CheckpointError, match="can't be read"):
        files.check()
    shutil.copy2(original, fetch.path)  # with the same size and time
    with pytest.raises(CheckpointError, match="has changed"):
        transfer.digest(tensor, files.identities[fetch.path])
    original.replace(fetch.path)
    files.check()


def test_adapters_of_one_shape_stay_apart_and_a_retrained_one_is_fetched_without_its_base(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    checkpoint, folders = open_checkpoint(tiny), [write_adapter(tmp_path / str(n), tiny, seed=n) for n in range(2)]

    def fetched_bytes():
        model = with_adapters(build_model(checkpoint), checkpoint, {each.name: open_lora(each) for each in folders})
        head, layers = FakeHead(), range(1, 2)
        copied = Transfer(model, layers, ModelFiles.of("tiny", model), lambda size: None).run(head)
        for copy, original in zip(copied.tensors(layers), model.tensors(layers), strict=True):
            np.testing.assert_array_equal(copy.dense(), original.dense())
        return head.sent

    fetched_bytes()
    write_adapter(folders[1], tiny, seed=2)
    assert 0 < fetched_bytes() < (folders[1] / "adapter_model.safetensors").stat().st_size
    assert len(list(tmp_path.glob("home/layers/1/*/*"))) == 3
