"""The ranks of a tensor split give one stage's logits, bit for bit."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import StateUse
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.backends.cpu import hand_built
from tests.backends.cpu.support import CAPACITY, TOKENS, cpu_stage, logits, span
from tests.support.ranks import SplitStage
from tests.support.tiny_models import recorded

ROOMY = replace(CAPACITY, sequences=2)


def steps(stage, **changes):
    """Two groups of rows, a step with no row to read, and decoding beside another sequence. Also closes the stage."""
    results = []
    with closing(stage):
        for start, stop in pairwise([0, 70, 75, 76, 79]):
            spans = [replace(span(TOKENS, start, stop, range(10)), **changes), span(TOKENS[start:], 0, 2, [10])]
            if stage.layout.state_slots:
                states = StateUse(0 if start else None, [(stop - start, 0)]), StateUse(None, ())
                spans = [replace(each, state=state) for each, state in zip(spans, states, strict=True)]
            if start == 70:
                stage.forward([replace(each, readout=None) for each in spans], None)
            else:
                results.append(logits(stage, spans))
    return np.concatenate(results)


def assert_same_bits(model, *splits, threads=1, **changes):
    expected = steps(cpu_stage(model, threads=1, capacity=ROOMY), **changes)
    assert np.isfinite(expected).all()
    for shares in splits:
        assert np.array_equal(steps(SplitStage(model, shares, ROOMY, threads), **changes), expected), shares


@pytest.mark.parametrize("format", ["Q4_0", "mixed", "BF16"])
def test_a_dense_model_keeps_its_bits_with_any_shares(model_in, format):
    assert_same_bits(model_in(format), (1,), (1, 1), (5, 1, 2), (1,) * 5, threads=2)


@pytest.mark.parametrize("build", [hand_built.shared_kv, hand_built.sinks, hand_built.latent])
def test_layers_of_awkward_sizes_keep_their_bits(make, build):
    assert_same_bits(build(make), (2, 1), (1, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "layout"), [(case, "safetensors") for case in recorded.CASES] + recorded.GGUF_CASES)
def test_every_family_keeps_its_bits(tmp_path, case, layout):
    if layout == "safetensors":
        path = recorded.write_safetensors(tmp_path, case)
    else:
        path = recorded.write_gguf(tmp_path / "model.gguf", case, layout)
    assert_same_bits(build_model(open_checkpoint(path), "none"), (1, 1), (1, 3, 2))
