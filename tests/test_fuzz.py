import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from shoal import ShoalError
from tests.support import fuzz


@cache
def run(cases):
    """Every target, in one process."""
    command = [sys.executable, "-m", "tests.support.fuzz", ",".join(fuzz.TARGETS), str(cases)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    last_words = [line.rpartition("\r")[2] for line in result.stdout.decode().split("\n")]
    return dict(zip(fuzz.TARGETS, last_words, strict=False)), result.stderr.decode()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
@pytest.mark.parametrize("cases", [400, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_a_reader_reads_damaged_input_rightly_or_refuses_it_within_its_memory_and_time(target, cases):
    verdicts, errors = run(cases)
    assert verdicts.get(target, "").startswith(f"{target}: passed"), f"{verdicts.get(target)}\n{errors}"


@pytest.mark.parametrize(
    ("target", "reader"),
    [
        ("gguf", "open_checkpoint"),
        ("folders", "open_checkpoint"),
        ("batch_files", "read_input"),
        ("replies", "ReplyParser"),
    ],
)
def test_a_reader_that_refuses_everything_fails(target, reader, tmp_path, monkeypatch):
    def refuse(*_):
        raise ShoalError("refused")

    case = fuzz.TARGETS[target](tmp_path)
    monkeypatch.setattr(fuzz, reader, refuse)
    with pytest.raises(AssertionError, match="only 0 of 100 cases were accepted"):
        fuzz.check_shares(target, [fuzz.outcome_of(case, seed) for seed in range(100)])
    with pytest.raises(ShoalError, match="refused"):  # the undamaged samples
        fuzz.TARGETS[target](tmp_path)
