import re

import pytest

from shoal._errors import ShoalError
from shoal.backends import select
from shoal.backends.cpu import recorded_bits
from shoal.cli.doctor import doctor
from shoal.jit.target import host_targets


@pytest.fixture(autouse=True)
def _a_small_plain_machine(monkeypatch):
    monkeypatch.setattr(select, "installed_backends", lambda: ["cpu"])
    monkeypatch.setattr("shoal._host.free_memory", lambda: 300 * 10**6)


def test_it_describes_the_machine_and_finds_the_recorded_bits(capsys):
    doctor(threads=3)
    lines = dict(re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (lines["Kernels"], lines["Threads"][:2]) == (host_targets()[0].lowering, "3,")
    assert lines["Memory"].startswith("300 MB free") and lines["Bandwidth"].endswith("B/s")
    assert lines["Back end cpu"].startswith("cpu with") and "pip install 'mlx" in lines["Back end mlx"]
    assert lines["Same bits"].startswith("dense matches, MoE matches, recurrent matches")


def test_a_difference_in_one_last_bit_is_an_error_that_names_the_model(capsys, monkeypatch):
    exact = recorded_bits.negative_exp
    monkeypatch.setattr(recorded_bits, "negative_exp", lambda x: (exact(x).view("i4") + 1).view("f4"))
    with pytest.raises(ShoalError, match="keep it out of clusters"):
        doctor(threads=None)
    assert "dense matches, MoE matches, recurrent DIFFERS" in capsys.readouterr().out
