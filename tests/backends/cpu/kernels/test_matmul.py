from functools import reduce

import numpy as np
import pytest

from shoal.backends.packing.formats import FORMATS, IntegerFormat
from shoal.backends.packing.weights import PackedWeights
from shoal.checkpoints.blocks import block_shape
from shoal.models.parts import Linear, Mlp, Norm
from tests.backends.cpu.support import COVERING_FORMATS, TARGETS, OperatorRunner, assert_close, reference_ops

# Every tile size that stays in registers, tiles with each remainder, and several groups of rows.
TOKEN_COUNTS = [*range(1, 25), 64, 65, 150]


def rounded_to_int8(x, largest=127):
    """What is left of activations once each block of 32 is int8 with one scale."""
    blocks = x.reshape(len(x), -1, 32)
    absmax = np.abs(blocks).max(axis=2, keepdims=True)
    return (np.rint(blocks * (np.float32(largest) / absmax)) * (absmax / largest)).reshape(x.shape)


@pytest.mark.parametrize(
    ("target", "format"),
    [
        pytest.param(
            target,
            format,
            id=f"{target.lowering}-{format}",
            marks=[] if target is TARGETS[0] or format in COVERING_FORMATS else pytest.mark.slow,
        )
        for target in TARGETS
        for format in FORMATS
    ],
)
def test_a_matmul_has_no_error_but_the_rounding_of_its_activations(make, target, format):
    run, linear, x = OperatorRunner(target, make), make.linear(format, 70, 512), make.activations(150, 512)
    rounded = x
    if isinstance(FORMATS[format], IntegerFormat):
        rounded = rounded_to_int8(x, 95 if format.startswith("IQ2") else 127)
    expected = reference_ops().linear(rounded, linear, None)
    with run.recorded(lambda ops, x: ops.linear(x, linear, None), 512) as multiply:
        for count in TOKEN_COUNTS:
            assert_close(multiply(x[:count]), expected[:count])


def test_14_bit_products_are_as_exact_as_float16_and_never_overflow(run, make):
    weights = np.concatenate([make.activations(68, 512), np.full((2, 512), [[1], [-1]], np.float32)])
    linear = Linear(make.floats(weights).quantised("Q14"))
    x = np.concatenate([np.full((2, 512), [[1], [-1]], np.float32), make.activations(148, 512)])
    exact, halves = x.astype(float) @ weights.T, x.astype(np.float16).astype(float) @ weights.astype(np.float16).T
    with run.recorded(lambda ops, x: ops.linear(x, linear, None), 512) as multiply:
        whole = multiply(x).copy()
        assert np.abs(whole - exact).max() < np.abs(halves - exact).max()
        for count in TOKEN_COUNTS:
            np.testing.assert_array_equal(multiply(x[:count]), whole[:count])


@pytest.mark.parametrize("format", ["Q4_0", "Q5_K", "Q8_0", "MXFP4"])
def test_the_largest_products_do_not_overflow_an_integer_sum(run, make, format):
    linear = make.linear(format, 32, 512)
    blocks = np.fromfile(linear.weight.path, np.uint8).reshape(-1, block_shape(format)[1])
    scale_bytes, largest = {"Q4_0": (2, 0xFF), "Q5_K": (16, 0xFF), "Q8_0": (2, 0x80), "MXFP4": (1, 0x77)}[format]
    blocks[:, scale_bytes:] = largest
    blocks.tofile(linear.weight.path)
    run.check(lambda ops, x: ops.linear(x, linear, None), np.float32([[1] * 512, [-1] * 512]))


@pytest.mark.parametrize("format", [name for name, each in FORMATS.items() if each.bits < 4])
def test_a_low_bit_format_stays_near_its_stored_size_and_overflows_no_sum(make, format):
    linear, run = make.linear(format, 512, 512), OperatorRunner(TARGETS[0], make)
    matrix = PackedWeights(make.made).stacked([linear.weight])
    assert 1 <= matrix.pairs * matrix.pair_bytes / linear.weight.size < 1.11
    largest = np.sign(linear.weight.dense()[:8] + np.float32(1e-30))  # each agrees in sign with a whole row
    run.check(lambda ops, x: ops.linear(x, linear, None), np.float32([[1] * 512, [-1] * 512, *largest]))


def test_quantising_keeps_a_block_of_zeros_and_passes_on_nan(run, make):
    linear, x = make.linear("Q8_0", 32, 512), make.activations(3, 512)
    x[0], x[1, 40] = 0, np.nan
    actual = run(lambda ops, x: ops.linear(x, linear, None), x)
    assert not actual[0].any() and np.isnan(actual[1]).all() and np.isfinite(actual[2]).all()


def test_a_matmul_fuses_a_norm_a_bias_and_a_residual(run, make):
    norm, linear = Norm(make.vector(50), 0.1), make.linear("BF16", 70, 50, bias=True)
    x, residual = make.activations(20, 50), make.activations(20, 70)
    run.check(lambda ops, x, residual: ops.linear(ops.norm(x, norm), linear, residual), x, residual)


def test_projections_of_one_input_may_differ_in_format_and_have_few_rows(run, make):
    kinds = [("Q4_0", 40, True), ("Q8_0", 1, False), ("Q4_0", 3, False), ("BF16", 16, True), ("Q8_0", 70, True)]
    linears = [make.linear(format, rows, 512, bias) for format, rows, bias in kinds]

    def side_by_side(ops, x):
        return reduce(lambda a, b: ops.concatenate(a, b, 1), ops.project(x, linears))

    run.check(side_by_side, rounded_to_int8(make.activations(5, 512)))


def test_a_residual_may_be_part_of_a_wider_buffer(run, make):
    linear, x, wide = make.linear("BF16", 70, 50), make.activations(20, 50), make.activations(20, 200)
    run.check(lambda ops, x, wide: ops.linear(x, linear, ops.columns(wide, 130, 70)), x, wide)


@pytest.mark.parametrize(("format", "inputs", "outputs"), [("BF16", 10, 7), ("BF16", 50, 40), ("Q8_0", 64, 96)])
def test_each_head_is_multiplied_with_its_own_rows(run, make, format, inputs, outputs):
    weight, x = make.matrix(format, 5 * outputs, inputs), rounded_to_int8(make.activations(70, 320))[:, : 5 * inputs]
    run.check(lambda ops, x: ops.head_linear(x, weight, 5), x)


def test_padding_many_small_heads_may_outgrow_the_space_reserved_for_weights(make):
    weight = make.matrix("BF16", 128, 256)
    OperatorRunner(TARGETS[0], make).check(
        lambda ops, x: ops.head_linear(x, weight, 128), make.activations(2, 128 * 256)
    )


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "sigmoid"])
def test_each_activation_matches_over_its_whole_range(run, make, activation):
    identity = Linear(make.floats(np.eye(50, dtype=np.float32), "BF16"))
    mlp = Mlp(identity, identity, None, activation)
    x = np.float32([*np.linspace(-8, 8, 996), -1e4, -200, 200, 1e4]).reshape(-1, 50)
    expected = reference_ops().mlp(x, mlp, None)
    np.testing.assert_allclose(run(lambda ops, x: ops.mlp(x, mlp, None), x), expected, rtol=1e-5, atol=2e-6)


# The quantised MLP rounds its activations twice, each time by about 0.5%.
@pytest.mark.parametrize(("format", "width", "inner", "tolerance"), [("BF16", 50, 70, 1e-5), ("Q4_0", 512, 96, 0.02)])
def test_a_gated_mlp_matches(run, make, format, width, inner, tolerance):
    mlp, x = make.mlp(format, width, inner, bias=format == "BF16"), make.activations(70, width)
    run.check(lambda ops, x: ops.mlp(x, mlp, None), x, tolerance=tolerance)


@pytest.mark.parametrize("width", [32, 96, 160, 320])
def test_a_token_has_the_same_bits_in_a_group_of_any_size_and_width(run, make, width):
    """AMX takes blocks in strips of four, and tokens in tiles that may overlap."""
    linear, x = make.linear("Q4_1", 40, width), make.activations(64, width)
    with run.recorded(lambda ops, x: ops.linear(x, linear, None), width) as multiply:
        in_registers = np.concatenate([multiply(x[first : first + 2]) for first in range(0, 64, 2)])
        for count in (9, 15, 16, 17, 31, 33, 35, 47, 49, 61, 64):
            assert np.array_equal(multiply(x[:count]), in_registers[:count])
