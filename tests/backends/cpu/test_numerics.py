"""Every lowering gives the bits that are recorded for the numerics version."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shoal.backends.contract import StateUse
from shoal.backends.cpu import NUMERICS_VERSION, recorded_bits
from shoal.backends.cpu.recorded_bits import SAMPLE_MODELS
from tests.backends.cpu.support import TARGETS, cpu_stage, logits, reference_stage, span
from tests.backends.support import row_errors
from tests.expected.make_bits import CASES, PATH

RECORDED = json.loads(PATH.read_text())
RECORD = "run `python -m tests.expected.make_bits`"
each_lowering = pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, id=target.lowering, marks=() if target is TARGETS[0] else pytest.mark.slow)
        for target in TARGETS
        if target.fused
    ],
)


def assert_recorded_bits(case, make, target):
    assert CASES[case](make, target) == RECORDED["digests"].get(case), (
        "If other lowerings pass, this one is wrong. If you meant to change a kernel's arithmetic, raise "
        f"NUMERICS_VERSION in src/shoal/backends/cpu/__init__.py, and {RECORD}."
    )


def test_the_bits_are_recorded_for_this_version():
    assert RECORDED["version"] == NUMERICS_VERSION, RECORD


@pytest.mark.parametrize("case", CASES)
@each_lowering
def test_a_lowering_gives_the_recorded_bits(make, target, case):
    assert_recorded_bits(case, make, target)


@pytest.mark.parametrize("name", recorded_bits.RECORDED)
@each_lowering
def test_a_lowering_gives_the_recorded_logits_of_whole_models(target, name):
    assert recorded_bits.computed_bits(name, target, threads=2) == recorded_bits.RECORDED[name], RECORD


@pytest.mark.parametrize("name", recorded_bits.RECORDED)
def test_the_sample_models_give_the_references_logits(name):
    """So what is recorded is right, and not just the same everywhere."""
    model = SAMPLE_MODELS[name]()
    spans = [replace(span(list(range(20)), 0, 20, [0, 1]), state=StateUse(None, [(20, 0)]))]
    with closing(cpu_stage(model)) as stage:
        errors = row_errors(logits(stage, spans), logits(reference_stage(model), spans))
    assert np.median(errors) < 0.05  # activations have 8 bits
