"""Every lowering gives the bits that are recorded for the numerics version."""

import json

import pytest

from shoal.backends.cpu.numerics import NUMERICS_VERSION
from tests.backends.cpu.support import TARGETS
from tests.expected.make_bits import CASES, PATH

RECORDED = json.loads(PATH.read_text())
RECORD = "run `python -m tests.expected.make_bits`"


def assert_recorded_bits(case, make, target):
    assert CASES[case](make, target) == RECORDED["digests"].get(case), (
        "If other lowerings pass, this one is wrong. If you meant to change a kernel's arithmetic, raise "
        f"NUMERICS_VERSION in src/shoal/backends/cpu/numerics.py, and {RECORD}."
    )


def test_the_bits_are_recorded_for_this_version():
    assert RECORDED["version"] == NUMERICS_VERSION, RECORD


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, id=target.lowering, marks=[pytest.mark.slow] * (target is not TARGETS[0]))
        for target in TARGETS
        if target.fused
    ],
)
def test_a_lowering_gives_the_recorded_bits(make, target, case):
    assert_recorded_bits(case, make, target)
