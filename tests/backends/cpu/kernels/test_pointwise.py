import numpy as np
import pytest

from shoal.models.primitives import Norm


@pytest.mark.parametrize("width", [50, 64])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_norm_matches(run, make, kind, width):
    norm = Norm(make.vector(width), 0.1, make.vector(width) if kind == "layer" else None)
    run.check(lambda ops, x: ops.norm(x, norm), make.activations(5, width) + 1)


def test_addition_is_exact(run, make):
    x, y = make.activations(2, 5, 50)
    np.testing.assert_array_equal(run(lambda ops, x, y: ops.add(x, y), x, y), x + y)
