import numpy as np
import pytest

from shoal.models.parts import Norm
from tests.backends.cpu.support import reference_ops


@pytest.mark.parametrize("width", [50, 64])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_norm_matches(run, make, kind, width):
    norm = Norm(make.vector(width), 0.1, make.vector(width) if kind == "layer" else None)
    run.check(lambda ops, x: ops.norm(x, norm), make.activations(5, width) + 1)


@pytest.mark.parametrize(("width", "group", "weights"), [(64, 4, 4), (150, 50, 150), (256, 128, 128)])
def test_a_grouped_norm_matches(run, make, width, group, weights):
    norm = make.norm(weights, group=group)
    run.check(lambda ops, x: ops.norm(ops.columns(x, 3, width), norm), make.activations(5, width + 3))


@pytest.mark.parametrize("width", [1, 50, 9000])  # the last has several tasks for each row
def test_addition_is_exact_between_any_columns(run, make, width):
    x, y = make.activations(5, width), make.activations(5, width + 77)
    actual = run(lambda ops, x, y: ops.add(x, ops.columns(ops.columns(y, 70, width + 7), 7, width)), x, y, threads=2)
    np.testing.assert_array_equal(actual, x + y[:, 77:])


def test_scaling_by_a_number_and_by_a_tensor_is_exact(run, make):
    x, factor = make.activations(5, 50), make.vector(1)
    actual = run(lambda ops, x: ops.scale(ops.scale(x, 0.3), factor), x)
    np.testing.assert_array_equal(actual, x * np.float32(0.3) * factor.dense())


def test_a_soft_cap_has_a_small_relative_error_at_any_size(run):
    sizes = np.concatenate([np.geomspace(1e-20, 1e20, 400), np.linspace(0, 300, 4598), [np.inf, np.nan]])
    x = np.float32([sizes, -sizes])
    np.testing.assert_allclose(run(lambda ops, x: ops.soft_cap(x, 30.0), x), 30 * np.tanh(np.float64(x) / 30), 1e-6)


@pytest.mark.parametrize("columns", [50, 1])
@pytest.mark.parametrize("activation", [None, "sigmoid", "silu"])
def test_a_gate_matches(run, make, activation, columns):
    x, gates = make.activations(5, 50), make.activations(5, 59)
    run.check(lambda ops, x, gates: ops.gate(x, ops.columns(gates, 9, columns), activation), x, gates)


@pytest.mark.parametrize(("heads", "left", "right"), [(1, 50, 3), (5, 7, 33), (2, 64, 512)])
def test_concatenation_interleaves_heads(run, make, heads, left, right):
    x, y = make.activations(5, heads * left), make.activations(5, heads * right)
    actual = run(lambda ops, x, y: ops.concatenate(x, y, heads), x, y)
    np.testing.assert_array_equal(actual, reference_ops().concatenate(x, y, heads))
