import numpy as np
import pytest

from shoal.models.experts import Experts
from shoal.models.primitives import Linear


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize("tokens", [1, 200])  # most experts with no rows; each with more than one group
def test_a_mixture_of_experts_matches(run, make, normalised, tokens):
    experts = Experts(make.linear("BF16", 5, 50), tuple(make.mlp("BF16", 50, 70) for _ in range(5)), 2, normalised)
    x, residual = make.activations(2, tokens, 50)
    run.check(lambda ops, x, residual: ops.experts(x, experts, residual), x, residual)


def test_equal_scores_choose_the_first_experts(run, make):
    router = Linear(make.floats(np.zeros((5, 50), np.float32), "BF16"))
    experts = Experts(router, tuple(make.mlp("BF16", 50, 70) for _ in range(5)), 2, True)
    run.check(lambda ops, x: ops.experts(x, experts, None), make.activations(3, 50))
