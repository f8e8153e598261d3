"""What MLX and PyTorch do on their device, against the same on the host."""

import random
from dataclasses import replace

import numpy as np
import pytest

from shoal.backends.common.routing import NUMPY_ROUTING, choose_experts
from shoal.backends.contract import SampleReadout, SamplingParams, ScoreReadout, Span, StateUse
from shoal.backends.eager import attention
from shoal.backends.eager.sampling import read_logits, row_requests
from shoal.backends.sampling.readout import _HostRow, results_of, run_step
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.lora import open_lora
from shoal.checkpoints.tensor import Tensor
from shoal.models.adapters import with_adapters
from shoal.models.build import build_model
from shoal.models.parts import Linear, TopKRouting
from tests.backends.support import TOKENS, assert_close, load, logits, needs, open_stage, reference, span
from tests.support.adapters import write_adapter
from tests.support.models import write_folder
from tests.support.tiny_models import recorded

FRAMEWORKS = ["mlx", "torch"]


@pytest.fixture(params=FRAMEWORKS)
def framework(request, tiny):
    with open_stage(request.param, load(tiny)) as stage, stage._framework.computing():
        yield stage._framework


def test_experts_are_chosen_as_on_the_host_ties_included(make, framework):
    scores, bias = make.activations(50, 12).round(), make.floats(make.activations(12).round() / 8)
    for each in [
        TopKRouting(active=3, expert_scales=make.vector(12)),
        TopKRouting(
            active=3, scoring="sigmoid", normalised=False, selection_bias=bias, groups=4, active_groups=2, scale=2
        ),
    ]:
        found = choose_experts(
            framework.routing, framework.to_device(scores), each, 12, lambda x: framework.to_device(x.dense())
        )
        for ours, expected in zip(found, choose_experts(NUMPY_ROUTING, scores, each, 12, Tensor.dense), strict=True):
            np.testing.assert_allclose(framework.to_host(ours), expected, rtol=1e-5)


def random_span(rng, size, likeliest):
    def some(count):
        return rng.choices(range(size), k=count)

    if rng.random() < 0.1:
        return Span(0, some(2), [], ScoreReadout([some(3), some(1)]))
    choices = [0, 0.3, 1, 2], [0, 0, 1, 5, 5000], [1, 1, 0, 0.5, 0.9], [0, 0, 0.1], [{}, {likeliest: -np.inf, 4: 5.0}]
    penalties = [1, 1.5], [None, 0, 2], [0, 2], [0, 0.5], [None, 0, 3]
    params, samples = SamplingParams(*map(rng.choice, choices + penalties)), rng.choice([1, 3])
    masks = rng.choice([[], [], [rng.randbytes(size // 8 - 3) for _ in range(samples)], [b""] * samples])
    history = [*some(5), likeliest, likeliest, 4]
    readout = SampleReadout(params, rng.randrange(99), 1, samples, some(rng.choice([0, 2])), history, 4, masks, 5)
    return Span(7, [*some(3), likeliest, likeliest], [], readout)


def test_samples_scores_drafts_and_errors_are_those_of_the_host(framework):
    rng, size, sampler = random.Random(0), 1003, Sampler(1003)
    spans = [random_span(rng, size, 77) for _ in range(300)]
    requests = list(row_requests(spans))
    rows = np.random.default_rng(0).normal(0, 2, (len(requests), size)).astype(np.float32)
    rows[:, 77] += 8  # so that drafts are often accepted
    rows[::50, 5] = np.nan
    expected = results_of(spans, (_HostRow(sampler, row, None) for row in rows))
    actual = results_of(spans, iter(read_logits(framework, framework.to_device(rows), requests)))
    assert {len(each.tokens) for each in expected} == {0, 1, 2, 3} and len({each.error for each in expected}) == 3

    def numbers(result):
        scores = [(each.token, each.logprob, *np.ravel(each.top)) for each in (*result.logprobs, *result.scores)]
        return [number for each in (*scores, *result.candidate_logprobs) for number in each]

    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.error) == (theirs.tokens, theirs.error)
        np.testing.assert_allclose(numbers(ours), numbers(theirs), atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gemma4_e2b", "glm4_moe_lite", "granite_hybrid"])
@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_kept_contexts_and_states_stay_right_through_drafts_snapshots_and_newcomers(
    backend, name, tmp_path, monkeypatch
):
    monkeypatch.setattr(attention, "_HEADROOM", 6)
    model, rng = load(recorded.write_safetensors(tmp_path, name)), random.Random(1)
    done, snapshots, kept, expected = [0] * 3, {}, 0, reference(model)
    with open_stage(backend, model) as stage:
        groups = len(stage.layout.groups)
        for step in range(45):
            spans = []
            for n in range(3) if step % 15 < 11 else rng.sample(range(3), 2):
                source, start = n, done[n]
                if rng.random() < 0.03:  # another sequence gets the pages
                    start = 0
                elif n in snapshots and rng.random() < 0.05:
                    source, start = 4 + n, snapshots[n]
                count = rng.choice([1] * 12 + [3]) if start else 20 + 5 * n
                accepted = rng.randint(1, count) if start else count
                done[n], saves = start + accepted, [(accepted, n)]
                if not start or rng.random() < 0.2:
                    snapshots[n], saves = done[n], [*saves, (accepted, 4 + n)]
                own = Span(
                    start, rng.choices(TOKENS, k=count), [range(4 * n, 4 * n + 4)] * groups, span(0, count).readout
                )
                spans.append(replace(own, state=StateUse(source if start else None, saves)))
            alone = [replace(each, pages=each.pages[:1]) for each in spans]
            assert_close(logits(stage, spans), logits(expected, alone), 5e-4)
            plans = [made[0] for key, made in stage._inputs._made.items() if key[0] == "buckets"]
            kept += all(bucket.additions for buckets in plans for bucket in buckets)
    assert kept >= 8


@needs("mlx")
@pytest.mark.parametrize(("format", "bits"), [("Q4_K", 4), ("Q5_0", 5), ("Q5_1", 5), ("Q5_K", 5), ("MXFP4", 4)])
def test_mlx_holds_a_format_exactly_and_in_its_own_bits(make, format, bits, tiny):
    weight = make.matrix(format, 8, 512)
    with open_stage("mlx", load(tiny)) as stage:
        matrix, framework = stage._framework.load_matrix([Linear(weight)]), stage._framework
        np.testing.assert_allclose(
            framework.to_host(matrix.take(framework.to_device(np.arange(8)))), weight.dense(), atol=1e-6
        )
    assert matrix._weights.nbytes == 8 * 512 * bits // 8


@needs("mlx")
@pytest.mark.slow  # MLX calls the C++ compiler
def test_mlxs_fused_kernels_match(tmp_path):
    from shoal.backends.eager.stage import EagerStage
    from shoal.backends.mlx.framework import MlxFramework, mx
    from tests.backends.support import CAPACITY

    for name in ("qwen3_5_moe_text", "gpt_oss_mxfp4"):
        model = load(recorded.write_safetensors(tmp_path / name, name))
        stage = EagerStage(
            model, range(model.spec.layers), CAPACITY, MlxFramework(mx.Device(mx.cpu), mx.float32, fuses=True)
        )
        steps = [span(*ends, groups=len(stage.layout.groups)) for ends in [(0, 40), (40, 41), (41, 42)]]
        assert_close(
            np.concatenate([logits(stage, [each]) for each in steps]), logits(reference(model), [span(0, 42)]), 2e-4
        )


@pytest.mark.parametrize("backend", [*FRAMEWORKS, "torch with triton"])
def test_each_row_gets_its_own_adapter(backend, tmp_path):
    base = write_folder(tmp_path / "base", tie_word_embeddings=False)
    folders = [
        write_adapter(tmp_path / "a", base),
        write_adapter(tmp_path / "b", base, seed=1, rank=3, modules="v_proj|down_proj|lm_head"),
    ]
    checkpoint = open_checkpoint(base)
    model = with_adapters(build_model(checkpoint, "none"), checkpoint, {each.name: open_lora(each) for each in folders})
    expected, sampler = reference(model), Sampler(model.spec.vocabulary)
    with open_stage(backend, model) as stage:
        for start, stop in [(0, 45), (45, 47), (47, 49)]:
            readout = SampleReadout(SamplingParams(logprobs=0))
            spans = [
                Span(start, TOKENS[start:stop], [[2 * n, 2 * n + 1]], readout, adapter=each)
                for n, each in enumerate([1, None, 0])
            ]
            spans = spans[::-1] if start == 47 else spans
            ours, theirs = (
                [each.logprobs[0].logprob for each in run_step(side, sampler, spans, None)]
                for side in (stage, expected)
            )
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
            assert np.diff(np.sort(theirs)).min() > 1e-3
