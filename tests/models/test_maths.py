"""The elementary functions that stand in for the platform's."""

import ast
import math
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.models import maths

PACKAGE = Path(shoal.__file__).parent
SAME_BITS = ["models", "checkpoints", "backends/cpu", "jit", "backends/sampling", "engine/requests"]
INEXACT = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "pow", "power", "erf", "interp"}
INEXACT |= {"sin", "cos", "tan", "tanh", "hypot", "cbrt", "dot", "matmul", "einsum", "linalg", "random"}


def test_they_agree_with_the_platforms():
    rng = np.random.default_rng(0)
    for x in rng.uniform(0.001, 30, 200).tolist():
        ours = maths.exp(-x), maths.log(x), maths.inverse_sqrt(x), *maths.powers(5e5, np.array([-x / 30]))
        assert ours == pytest.approx((math.exp(-x), math.log(x), x**-0.5, 5e5 ** (-x / 30)), rel=5e-16, abs=0)
        assert maths.log_sum_exp([-x, -math.inf, -3]) == pytest.approx(np.logaddexp(-x, -3), abs=1e-15)
    angles = np.concatenate([rng.uniform(0, 7, 1000), rng.uniform(0, 2**26, 1000)])
    np.testing.assert_allclose(maths.cos_and_sin(angles), [np.cos(angles), np.sin(angles)], rtol=0, atol=5e-16)


def test_extreme_values_give_limits_and_no_exception():
    assert [maths.exp(-math.inf), maths.exp(1e30), maths.log(0)] == [0, math.inf, -math.inf]
    assert maths.log_sum_exp([-math.inf] * 2) == -math.inf
    assert math.isnan(maths.exp(math.nan)) and math.isnan(maths.log(-1))


def uses_the_platform(node):
    match node:
        case ast.Attribute(value=ast.Name(id="math" | "np"), attr=name):
            return name in INEXACT
        case ast.BinOp(
            op=ast.Pow(), left=base, right=exponent
        ):  # whole powers of two, and squares of counts, are exact
            return ast.unparse(base) not in ("2", "2.0") and ast.unparse(exponent) != "2"
    return isinstance(node, ast.MatMult)


def test_nothing_that_shapes_a_logit_or_a_token_calls_the_platforms_maths():
    found = [
        f"{path.name}: {ast.unparse(node)}"
        for folder in SAME_BITS
        for path in (PACKAGE / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if uses_the_platform(node)
    ]
    assert not found
