"""What only the CUDA path has. It runs on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal.backends import select
from shoal.backends.common.routing import NUMPY_ROUTING, choose_experts
from shoal.backends.contract import SampleReadout, SamplingParams, StateUse
from shoal.backends.sampling.sampler import Sampler, uniform
from shoal.backends.torch.requirements import TRITON_BITS
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import TopKRouting
from shoal.options import ComputeOptions
from tests.backends.support import HAS_GPU, TOKENS, assert_close, load, logits, open_stage, reference, span
from tests.support.tiny_models import recorded

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from shoal.backends.torch import cuda, matmul, runtime  # noqa: E402
from shoal.backends.torch.framework import TORCH_ROUTING  # noqa: E402
from tests.backends.torch.interpreter import capture  # noqa: E402

FRAMEWORK = cuda.TritonFramework(torch.device("cuda" if HAS_GPU else "cpu"), torch.float32)


@pytest.mark.parametrize("format", TRITON_BITS)
def test_a_quantised_product_is_that_of_ggufs_values_in_the_memory_that_was_counted(make, format):
    columns = 512 if format.endswith("_K") else 96
    tensors = make.matrix(format, 24, columns), make.matrix(format, 13, columns)
    weights, dense = matmul.DeviceWeights(FRAMEWORK, tensors), np.concatenate([each.dense() for each in tensors])
    assert (
        sum(plane.nbytes for plane in matmul.stacked_planes(tensors).values()) == dense.size * TRITON_BITS[format] / 8
    )
    for rows in (1, 20, 70):
        x = make.activations(rows, columns)
        assert_close(FRAMEWORK.to_host(weights(FRAMEWORK.to_device(x))), x @ dense.T, 1e-5)


@pytest.mark.parametrize(("format", "columns"), [("Q4_K", 256), ("F16", 40)])
@pytest.mark.parametrize("tokens", [1, 40, 90])
def test_each_row_meets_its_own_expert_however_unevenly_they_are_chosen(make, format, columns, tokens):
    linears = [make.linear(format, 20, columns, bias=True) for _ in range(5)]
    chosen = np.stack([make.rng.choice([0, 4], tokens, p=[0.9, 0.1]), np.full(tokens, 2)], 1)
    x, dispatch = make.activations(tokens, columns), matmul.Dispatch(FRAMEWORK.to_device(chosen), 5)
    result = matmul.ExpertLinears(FRAMEWORK, linears)(FRAMEWORK.to_device(x)[dispatch.tokens], dispatch)[dispatch.rows]
    every = np.stack([x @ each.weight.dense().T + each.bias.dense() for each in linears], 1)
    np.testing.assert_allclose(FRAMEWORK.to_host(result), every[np.arange(tokens)[:, None], chosen], atol=1e-4)


def test_experts_are_chosen_as_on_the_host_ties_included(make):
    scores, bias = make.activations(50, 12).round(), make.floats(make.activations(12).round() / 8)
    for each in [
        TopKRouting(active=3, expert_scales=make.vector(12)),
        TopKRouting(
            active=3, scoring="sigmoid", normalised=False, selection_bias=bias, groups=4, active_groups=2, scale=2
        ),
    ]:
        found = choose_experts(
            TORCH_ROUTING, FRAMEWORK.to_device(scores), each, 12, lambda x: FRAMEWORK.to_device(x.dense())
        )
        for ours, expected in zip(found, choose_experts(NUMPY_ROUTING, scores, each, 12, Tensor.dense), strict=True):
            np.testing.assert_allclose(FRAMEWORK.to_host(ours), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [name if name == "qwen3_5_moe_text" else pytest.param(name, marks=pytest.mark.slow) for name in recorded.CASES],
)
def test_replayed_decode_steps_match_as_sequences_come_and_go(name, tmp_path):
    model = load(recorded.write_safetensors(tmp_path, name))
    texts, done = [TOKENS[10 * n :][:36] for n in range(4)], [0] * 4
    expected = [logits(reference(model), [span(0, 36, tokens=text)]) for text in texts]
    with open_stage("torch with triton", model) as stage:
        # Three spans are padded to four, and the first crosses into its second page during a replay.
        for step in [
            {0: 31, 1: 2},
            dict.fromkeys([0, 1, 2], 1),
            dict.fromkeys([3, 2, 1, 0], 1),
            dict.fromkeys([2, 3, 0], 1),
        ]:
            spans, wanted = [], []
            for n, count in step.items():
                start, done[n] = done[n], done[n] + count
                own = span(start, done[n], [n + 4, n], texts[n], len(stage.layout.groups))
                spans.append(replace(own, state=StateUse(n if start else None, [(count, n)])))
                wanted.append(expected[n][start : done[n]])
            assert_close(logits(stage, spans), np.concatenate(wanted), 2e-4)
        assert list(stage._graphs) == [4]


def test_the_stand_in_for_graphs_refuses_what_cuda_would():
    for work in (lambda: torch.ones(1).item(), lambda: torch.ones(1).cpu(), lambda: torch.from_numpy(np.ones(1))):
        with pytest.raises(AssertionError), torch.inference_mode():
            capture(work)


def test_tokens_drawn_on_the_device_are_those_of_the_host():
    rng, sampler = np.random.default_rng(0), Sampler(1000)
    choices = [0, 0.3, 1, 2], [0, 0, 1, 5, 5000], [1, 1, 0, 0.5, 0.9], [0, 0, 0.1]
    params = [SamplingParams(*(each[rng.integers(len(each))] for each in choices)) for _ in range(300)]
    rows = rng.normal(0, 2, (300, 1000)).astype(np.float32)
    expected = [sampler.sample(rows[n], SampleReadout(params[n], seed=n), 7, []) for n in range(300)]
    rows[0, 5], expected[0] = np.nan, -1
    assert cuda.draw(FRAMEWORK.to_device(rows), params, [uniform(n, 0, 7) for n in range(300)]) == expected


def test_an_engine_answers_plain_and_constrained_requests_side_by_side_from_quantised_weights(tiny, monkeypatch):
    samplings = [shoal.Sampling(max_tokens=4, seed=1, top_k=9, n=2), shoal.Sampling(regex="[a-c]{4}", seed=2)]

    def answers(device):
        with shoal.Engine(tiny, backend="torch", device=device, quant="q4_0") as engine, ThreadPoolExecutor(2) as pool:
            return [[each.tokens for each in results] for results in pool.map(engine.generate, "ab", samplings)]

    with pytest.raises(shoal.ShoalError, match="holds floats"):
        answers("cpu")
    monkeypatch.setattr(runtime.TorchRuntime, "holds_floats", False)
    expected, draws, draw = answers("cpu"), [], cuda.draw
    monkeypatch.setattr(
        runtime, "start", lambda _, threads: runtime.TorchRuntime("torch", "cpu", threads, has_kernels=True)
    )
    monkeypatch.setattr(cuda, "TritonFramework", lambda *_: FRAMEWORK)
    monkeypatch.setattr(cuda, "draw", lambda *arguments: draws.append(1) or draw(*arguments))
    if not HAS_GPU:
        monkeypatch.setattr(cuda, "cuda_capture", lambda: capture)
    assert answers("cpu") == expected and draws


def test_without_a_c_compiler_it_says_so_and_counts_on_floats(tiny, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    FRAMEWORK.try_kernel()
    gpu = {"device_count": lambda: 1, "get_device_capability": lambda _: (8, 0), "device": nullcontext}
    for name, value in gpu.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(cuda.TritonFramework, "try_kernel", fail)
    monkeypatch.setattr(runtime, "_triton_runs", runtime._triton_runs.__wrapped__)
    chosen, model = select.choose(ComputeOptions(device="cuda")), load(tiny, "q4_0")
    assert "Triton can't run (Failed to find C compiler" in caplog.text and "without Triton" in chosen.describe()
    assert chosen.holds_floats and chosen.requirements(model).weights == 2 * model.parameters


@pytest.mark.parametrize("which", ["few", pytest.param("all", marks=pytest.mark.slow)])
def test_the_kernels_compile_for_a_gpu(which, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.backends.torch.compile_kernels", which], env=environment, check=True)
