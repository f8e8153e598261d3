import subprocess
import sys

import pytest

from tests.support.fuzz import TARGETS
from tests.support.network import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
@pytest.mark.parametrize("cases", [400, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", TARGETS)
def test_a_reader_takes_damaged_input_or_refuses_it_within_its_memory_and_time(target, cases):
    command = [sys.executable, "-m", "tests.support.fuzz", target, str(cases)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-12:] + result.stderr
