"""A picture's tokens see each other in Gemma. test_fixed_towers.py compares that with transformers."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import ImageRows
from shoal.models.spec import PictureSpec
from tests.backends.support import assert_close, load, logits, open_stage, reference, span
from tests.support.tiny_models.recorded import write_safetensors

PICTURES = range(3, 43), range(100, 170)  # longer than the window; the second crosses a segment of attention
SPEC = PictureSpec(0, "stretch", 8, 8, 1, 0, (0.5,) * 3, (0.5,) * 3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    text = load(write_safetensors(tmp_path_factory.mktemp("models"), "gemma4_dense"))
    layers = [replace(layer.mixer.heads, bidirectional_pictures=bool(layer.heads.window)) for layer in text.layers]
    layers = [replace(old, mixer=replace(old.mixer, heads=new)) for old, new in zip(text.layers, layers, strict=True)]
    return replace(text, layers=tuple(layers), spec=replace(text.spec, pictures=SPEC))


def chunk(stage, model, start, stop, pages=range(7)):
    rows = np.random.RandomState(0).normal(size=(200, model.spec.width)).astype(np.float32)
    runs = [(max(each.start, start), each.stop) for each in PICTURES if start < each.stop <= stop]
    images = [ImageRows(first - start, rows[first:end]) for first, end in runs]
    return replace(span(start, stop, pages, groups=len(stage.layout.groups)), images=images)


@pytest.mark.parametrize("backend", ["cpu", "mlx", "torch", "torch with triton"])
def test_each_back_end_agrees_with_the_reference_beside_a_span_of_text(backend, model):
    def run(stage):
        text = span(0, 50, range(7, 9), groups=len(stage.layout.groups))
        steps = [chunk(stage, model, 0, 50), text], [chunk(stage, model, 50, 175)]
        return np.concatenate([logits(stage, spans) for spans in steps])

    with open_stage(backend, model) as stage:
        assert_close(run(stage), run(reference(model)), 0.02)


def test_a_token_sees_the_end_of_its_own_picture_and_of_no_other(model):
    stage = reference(model)
    whole = chunk(stage, model, 0, 175)
    first, second = whole.images
    changed = replace(second, rows=np.concatenate([second.rows[:-1], -second.rows[-1:]]))
    differs = (logits(stage, [whole]) != logits(stage, [replace(whole, images=[first, changed])])).any(axis=1)
    assert np.flatnonzero(differs)[0] == PICTURES[1].start


def test_the_cpu_gives_the_same_bits_in_chunks_in_a_pipeline_and_from_a_cache_hit_inside_a_picture(model):
    with open_stage("cpu", model) as stage:
        whole = logits(stage, [chunk(stage, model, 0, 175)])
        assert (logits(stage, [chunk(stage, model, 128, 175)]) == whole[128:]).all()
        cuts = [0, 3, 43, 44, 99, 171, 175]
        parts = [logits(stage, [chunk(stage, model, *ends, range(7, 14))]) for ends in pairwise(cuts)]
    assert (np.concatenate(parts) == whole).all()
    with open_stage("cpu", model, range(1)) as first, open_stage("cpu", model, range(1, model.spec.layers)) as second:
        spans = [chunk(first, model, 0, 175)]
        assert (logits(second, spans, first.forward(spans, None)) == whole).all()
