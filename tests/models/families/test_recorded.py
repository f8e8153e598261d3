"""Each family against transformers and llama.cpp, on the tiny cases of tests/expected/record."""

import json
import pickle

import numpy as np
import pytest

from shoal.models.parts import experts_of
from tests.models.support import load_published
from tests.support.scoring import engine_logprobs, load, reference_logprobs
from tests.support.tiny_models.recorded import (
    CASES,
    GGUF_CASES,
    PUBLISHED,
    manifest,
    write_gguf,
    write_safetensors,
)


def write(folder, case, layout):
    """A checkpoint, and the log probabilities that were recorded for it."""
    if layout == "safetensors":
        return write_safetensors(folder, case), manifest(case)["logprobs"]
    return write_gguf(folder / "model.gguf", case, layout), manifest(case)["gguf"][layout]["logprobs"]


def assert_close(model, errors, median, largest):
    assert np.median(errors) < median
    # Rounding can tip a router's or an indexer's near tie, which changes that token's experts or keys.
    is_routed = any(experts_of(layer.mlp) or (layer.heads and layer.heads.indexer) for layer in model.layers)
    assert np.quantile(errors, 0.95 if is_routed else 1) < largest


@pytest.mark.parametrize(("case", "layout"), [(case, "safetensors") for case in CASES] + GGUF_CASES)
def test_the_reference_gives_the_recorded_logprobs(case, layout, tmp_path):
    path, expected = write(tmp_path, case, layout)
    model = pickle.loads(pickle.dumps(load(path)))  # as it reaches another node
    errors = np.abs(reference_logprobs(model) - expected)
    assert_close(model, errors, *((0.0002, 0.002) if layout == "safetensors" else (0.003, 0.03)))


@pytest.mark.parametrize(
    ("case", "layout"),
    [(case, "safetensors") for case in CASES]
    + [
        pytest.param(case, layout, marks=() if layout == "default" else pytest.mark.slow) for case, layout in GGUF_CASES
    ],
)
def test_the_engine_gives_the_recorded_logprobs(case, layout, tmp_path):
    path, expected = write(tmp_path, case, layout)
    assert_close(load(path), np.abs(engine_logprobs(path, backend="cpu") - expected), 0.003, 0.05)


def published(path):
    has_many_tensors = "experts.{0-255}" in path.read_text() or "experts.{0-511}" in path.read_text()
    return pytest.param(path, id=path.stem, marks=pytest.mark.slow if has_many_tensors else ())


@pytest.mark.parametrize("path", [published(path) for path in sorted(PUBLISHED.glob("*.json"))])
def test_a_published_model_loads_with_no_weight_read(path):
    expected = json.loads(path.read_text())["parameters"]
    assert load_published(path).parameters == pytest.approx(expected, rel=1e-5)  # some norms' weights are in no file
