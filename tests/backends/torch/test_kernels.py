"""The Triton kernels. They run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest

from shoal.backends.packing.formats import FORMATS, held_bytes
from shoal.checkpoints.blocks import block_shape
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Linear
from tests.backends.support import HAS_GPU, assert_close

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from shoal.backends.torch.triton_framework import TritonFramework  # noqa: E402
from tests.backends.torch.interpreter import summing_as_tensor_cores  # noqa: E402

FRAMEWORK = TritonFramework(torch.device("cuda" if HAS_GPU else "cpu"), torch.float32)
to_device, to_host = FRAMEWORK.to_device, FRAMEWORK.to_host


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_has_ggufs_values_in_the_memory_that_was_counted(make, format):
    columns = {1: 40, 32: 96, 64: 384, 128: 384, 256: 512}[block_shape(format)[0]]
    weight = make.matrix(format, 96, columns)
    projection, rows = FRAMEWORK.load_linears([Linear(weight)]), np.array([95, 0, 17, 17, 40], np.int32)
    np.testing.assert_allclose(to_host(projection.take(to_device(rows))), weight.dense()[rows], rtol=1e-6, atol=1e-7)
    x = make.activations(3, columns)
    assert_close(to_host(projection(to_device(x))[0]), x @ weight.dense().T, 1e-5)
    if columns % 32 == 0:
        assert projection._matrix.planes.nbytes + projection._matrix.metadata.nbytes == held_bytes(weight)


def test_stacked_linears_get_their_own_biases(make):
    linears, x = [make.linear("Q4_0", 24, 96, bias=True), make.linear("Q4_0", 45, 96)], make.activations(70, 96)
    for result, linear in zip(FRAMEWORK.load_linears(linears)(to_device(x)), linears, strict=True):
        assert_close(to_host(result), x @ linear.weight.dense().T + (linear.bias.dense() if linear.bias else 0), 1e-5)


def test_a_product_has_the_same_bits_in_any_tile_whether_or_not_its_columns_are_divided(make, monkeypatch):
    from shoal.backends.torch.kernels import matmul, pointwise

    monkeypatch.setattr(matmul, "_WANTED_THREAD_BLOCKS", 4)
    sums, sum_parts = [], pointwise.sum_parts
    monkeypatch.setattr(
        pointwise, "sum_parts", lambda parts, *rest: sums.append(parts.shape[:2]) or sum_parts(parts, *rest)
    )
    linear, x, residual = (
        make.linear("Q4_K", 40, 1280, bias=True),
        make.activations(140, 1280),
        make.activations(140, 40),
    )
    projection = FRAMEWORK.load_linears([linear])
    with summing_as_tensor_cores():
        whole, one, some = (to_host(projection(to_device(x[-n:]), to_device(residual[-n:]))[0]) for n in (140, 1, 30))
    assert sums == [(1, 3), (30, 3)] and (whole[-1:] == one).all() and (whole[-30:] == some).all()
    assert_close(whole, x @ linear.weight.dense().T + linear.bias.dense() + residual, 1e-5)


@pytest.mark.parametrize(
    ("gate_format", "format", "width"), [("Q4_0", "Q4_0", 64), ("F32", "F16", 40), (None, "F16", 40)]
)
@pytest.mark.parametrize("tokens", [1, 2, 90])
def test_each_row_meets_its_own_experts_however_unevenly_they_are_chosen(make, gate_format, format, width, tokens):
    inner = 32 if format == "Q4_0" else 20
    gates = [gate_format and make.linear(gate_format, inner, width, bias=True) for _ in range(5)]
    mlps = [make.mlp(format, width, inner, bias=True, gate=gate, activation="relu2") for gate in gates]
    chosen = np.stack([make.rng.choice([0, 4], tokens, p=[0.9, 0.1]), np.full(tokens, 2)], 1)
    x, weights = make.activations(tokens, width), make.activations(tokens, 2)

    def apply(linear, x):
        return x @ Tensor.dense(linear.weight).T + linear.bias.dense()

    def expert(mlp):
        return apply(mlp.down, np.maximum(apply(mlp.gate or mlp.up, x), 0) ** 2 * (apply(mlp.up, x) if mlp.gate else 1))

    expected = (np.stack(list(map(expert, mlps)), 1)[np.arange(tokens)[:, None], chosen] * weights[:, :, None]).sum(1)
    result = FRAMEWORK.load_experts(mlps)(*map(to_device, (x, chosen, weights, x)))
    assert_close(to_host(result), expected + x, 1e-4)


@pytest.mark.parametrize(
    ("target", "which"),
    [("sm_80", "few"), *(pytest.param(each, "all", marks=pytest.mark.slow) for each in ("sm_80", "sm_90", "gfx1100"))],
)
def test_the_kernels_compile_with_no_spills(target, which, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.torch.compile_kernels", target, which]
    subprocess.run(command, env=environment, check=True)
