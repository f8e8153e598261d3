import os

import numpy as np
import pytest

from shoal._errors import CheckpointError
from shoal.checkpoints.locate import open_checkpoint
from shoal.cluster.data import transfer
from shoal.cluster.data.transfer import Sources, Transfer
from shoal.models.build import build_model
from tests.support.models import write_gguf


class Head:
    def __init__(self, stop_after=None, damaged=0):
        self.sent, self.stop_after, self.damaged = 0, stop_after, damaged

    def read(self, tensor, start):
        for at in range(start, tensor.size, transfer.PIECE):
            if self.stop_after is not None and self.sent >= self.stop_after:
                raise ConnectionError
            piece, self.damaged = transfer.read_piece(tensor, at), self.damaged - 1
            self.sent += len(piece)
            yield piece if self.damaged < 0 else bytes(len(piece))

    digest = staticmethod(transfer.digest)


@pytest.fixture
def fetch(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(transfer, "PIECE", 1000)
    path, layers = write_gguf(tmp_path / "tiny.gguf", tiny), range(1, 2)

    def run(head):
        model = build_model(open_checkpoint(path))
        job = Transfer(model, layers, Sources.of("tiny", model, range(1)), lambda size: None)
        for copy, original in zip(job.run(head).tensors(layers), model.tensors(layers), strict=True):
            assert next(copy.file_tensors()).path.is_relative_to(tmp_path / "home")
            np.testing.assert_array_equal(copy.dense(), original.dense())
        assert job.done == job.total == sum(tensor.size for tensor in model.tensors(layers)) < model.size
        return job.total

    run.path = path
    return run


def test_an_interrupted_transfer_resumes_and_a_finished_one_is_kept_until_the_file_changes(fetch, tmp_path):
    first, second, third, fourth = Head(stop_after=20_000), Head(), Head(), Head()
    with pytest.raises(ConnectionError):
        fetch(first)
    assert fetch(second) == first.sent + second.sent
    fetch(third)
    os.utime(fetch.path, ns=(1, 1))
    assert (fetch(fourth), third.sent) == (fourth.sent, 0)
    assert len(list(tmp_path.glob("home/layers/1/*/*"))) == 1


def test_a_damaged_piece_is_fetched_again_and_never_kept(fetch):
    with pytest.raises(CheckpointError, match="damaged twice"):
        fetch(Head(damaged=10**6))
    head = Head(damaged=1)
    assert fetch(head) < head.sent
