"""The ranks of a tensor split give one stage's logits, bit for bit."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.common.sizing import Sizing
from shoal.backends.contract import ImageRows, PoolReadout, StateUse
from shoal.backends.packing.formats import held_bytes
from shoal.backends.sampling.readout import read_out
from shoal.backends.sampling.sampler import Sampler
from shoal.backends.shard_costs import shard_costs
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.lora import LowRank
from shoal.models.build import build_model
from shoal.models.kv_precision import with_8_bit_kv
from shoal.models.parts import Linear
from shoal.models.spec import PictureSpec
from tests.backends.cpu import hand_built
from tests.backends.cpu.support import CAPACITY, TOKENS, cpu_stage, logits, span
from tests.support.ranks import SplitStage
from tests.support.tiny_models import recorded
from tests.support.tiny_models.families import FAMILIES, write_family
from tests.support.tiny_models.retrieval import RECORDS, write_retriever

ROOMY = replace(CAPACITY, sequences=2)
QUICK_CASES = [("qwen3_5_moe_text", "default")]  # its value heads are tiled
QUICK_CASES += [(case, "safetensors") for case in ("deepseek_v3", "granite_hybrid", "lfm2")]
CASES = [(case, "safetensors") for case in recorded.CASES] + recorded.GGUF_CASES


def recorded_model(folder, case, layout):
    if layout == "safetensors":
        return build_model(open_checkpoint(recorded.write_safetensors(folder, case)), "none")
    return build_model(open_checkpoint(recorded.write_gguf(folder / "model.gguf", case, layout)))


def steps(stage, change=lambda span: span):
    """Two groups of rows, a step with no row to read, and decoding beside another sequence. Also closes the stage."""
    results = []
    with closing(stage):
        for start, stop in pairwise([0, 70, 75, 76, 79]):
            spans = [change(span(TOKENS, start, stop, range(10))), span(TOKENS[start:], 0, 2, [10])]
            if stage.layout.state_slots:
                states = StateUse(0 if start else None, [(stop - start, 0)]), StateUse(None, ())
                spans = [replace(each, state=state) for each, state in zip(spans, states, strict=True)]
            if start == 70:
                stage.forward([replace(each, readout=None) for each in spans], None)
                continue
            rows = stage.forward(spans, None)[-64:]
            results.append(stage.logits(rows, [spans[0].adapter] * len(rows)).copy())
    return np.concatenate(results)


def assert_same_bits(model, *splits, threads=1, change=lambda span: span):
    expected = steps(cpu_stage(model, threads=1, capacity=ROOMY), change)
    assert np.isfinite(expected).all()
    for shares in splits:
        assert np.array_equal(steps(SplitStage(model, shares, ROOMY, threads), change), expected), shares
    return expected


@pytest.mark.parametrize("format", ["Q4_0", *(pytest.param(f, marks=pytest.mark.slow) for f in ("mixed", "low bits"))])
def test_a_dense_model_keeps_its_bits_with_any_shares(model_in, format):
    """It has 4 heads and 2 KV heads, so three ranks share one, and five each compute all."""
    assert_same_bits(model_in(format), (1,), (1, 1), (5, 1, 2), (1,) * 5, threads=2)


@pytest.mark.parametrize(("case", "layout"), QUICK_CASES)
def test_experts_latent_attention_and_recurrent_layers_keep_their_bits(tmp_path, case, layout):
    assert_same_bits(recorded_model(tmp_path, case, layout), (1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("build", [hand_built.shared_kv, hand_built.sinks, hand_built.latent])
def test_layers_of_awkward_sizes_keep_their_bits(make, build):
    assert_same_bits(build(make), (2, 1), (1, 1, 1), threads=3)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "layout"), CASES)
def test_every_recorded_family_keeps_its_bits(tmp_path, case, layout):
    assert_same_bits(recorded_model(tmp_path, case, layout), (1, 1), (1, 3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_other_family_keeps_its_bits_with_quantised_weights_and_kv(tmp_path, name):
    model = build_model(open_checkpoint(write_family(tmp_path, name)), "q8_0")
    assert_same_bits(with_8_bit_kv(model), (1, 1), (1, 3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted(path.stem for path in RECORDS.glob("*.json")))
def test_embedders_and_rerankers_keep_their_bits(tmp_path, case):
    model = build_model(open_checkpoint(write_retriever(tmp_path, case)))
    readout = PoolReadout(model.spec.readout, 20)
    spans = [replace(span([token % model.spec.vocabulary for token in TOKENS], 0, 20, range(2)), readout=readout)]
    results = []
    for stage in (cpu_stage(model), SplitStage(model, (1, 2), CAPACITY)):
        with closing(stage):
            results += read_out(stage, Sampler(model.spec.vocabulary), spans, stage.forward(spans, None))
    assert results[0].embedding
    assert results[0] == results[1]


def test_an_adapter_keeps_its_bits_though_one_ranks_rows_are_far_smaller_than_anothers(model_in, make):
    def adapted(linear):
        b = make.activations(linear.weight.rows, 8) / 4
        b[: len(b) // 2] *= 1e-6  # below float16's normal numbers, beside the rest
        a = make.floats(make.activations(8, linear.weight.columns))
        return replace(linear, updates=(LowRank(a, make.floats(b), 0.1),))

    def all_adapted(part):
        return replace(part, **{name: adapted(each) for name, each in vars(part).items() if isinstance(each, Linear)})

    base = model_in("Q4_0")
    layers = tuple(replace(layer, mixer=all_adapted(layer.mixer), mlp=all_adapted(layer.mlp)) for layer in base.layers)
    model = replace(all_adapted(base), layers=layers, adapters=("one",))
    with_adapter = assert_same_bits(model, (1, 1), change=lambda span: replace(span, adapter=0))
    assert not np.array_equal(with_adapter, steps(cpu_stage(base)))


def test_a_pictures_rows_take_the_place_of_tokens_from_any_rank(model_in, make):
    text, rows = model_in("Q4_0"), make.activations(30, 256)
    spec = replace(text.spec, pictures=PictureSpec(0, "stretch", 8, 8, 1, 0, (0.5,) * 3, (0.5,) * 3))

    def with_picture(span):
        return span if span.start else replace(span, images=[ImageRows(9, rows)])

    assert_same_bits(replace(text, spec=spec), (1, 1), change=with_picture)


def test_a_failed_gather_fails_its_step_and_leaves_the_stage_usable(model_in):
    def broken(parts):
        calls.append(parts)
        raise ConnectionError("the other rank is gone")

    calls, model, spans = [], model_in("Q4_0"), [span(TOKENS, 0, 20, range(2))]
    with closing(SplitStage(model, (1, 1), CAPACITY, threads=2)) as split, closing(cpu_stage(model)) as whole:
        split.collectives[0].before_gather = broken
        with pytest.raises(ConnectionError, match="is gone"):
            split.stages[0].forward(spans, None)
        split.collectives[0].before_gather = None
        assert len(calls) == 1
        assert np.array_equal(logits(split, spans), logits(whole, spans))


@pytest.mark.parametrize(
    ("case", "layout"),
    [*QUICK_CASES, *(pytest.param(case, "safetensors", marks=pytest.mark.slow) for case in recorded.CASES)],
)
def test_the_predicted_gathers_and_weights_are_those_of_real_ranks(tmp_path, case, layout):
    model = recorded_model(tmp_path, case, layout)
    costs = shard_costs(model, (1, 1), Sizing(512, None, None, 1, 64))
    with closing(SplitStage(model, (1, 1), ROOMY)) as split:
        logits(split, [replace(span(TOKENS, 0, 1, [0]), state=StateUse(None, ()))])
    sizes, predicted = split.collectives[0].sizes, costs.gather_bytes + costs.logit_bytes
    assert len(sizes) == costs.gathers
    assert predicted <= sum(sizes) <= predicted + len(sizes) * 2 * (64 + 124)  # with each part's padding
    for cost, shard in zip(costs.ranks, split.models, strict=True):
        assert cost.weights == sum(map(held_bytes, shard.tensors(range(model.spec.layers))))
        assert cost.active_parameters == shard.active_parameters
