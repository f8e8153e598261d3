import numpy as np
import pytest

from shoal.models.parts import Experts, Linear, Mlp, TopKRouting
from tests.backends.cpu.support import assert_close, reference_ops

ROUTERS = {
    "softmax": (37, {}),
    "softmax, not normalised": (37, {"normalised": False}),
    "softmax with scales": (128, {"scale": 2.5, "expert_scales": True}),
    "softmax with a bias and an epsilon": (37, {"selection_bias": True, "epsilon": 0.1}),
    "sigmoid": (5, {"scoring": "sigmoid", "normalised": False}),
    "sigmoid with a bias": (512, {"scoring": "sigmoid", "selection_bias": True, "epsilon": 0.1, "scale": 1.8}),
    "sigmoid in groups": (256, {"scoring": "sigmoid", "selection_bias": True, "groups": 8, "active_groups": 2}),
    "sigmoid in small groups": (15, {"scoring": "sigmoid", "groups": 5, "active_groups": 2}),
}


def mixture(mlps, **routing):
    return Experts(router=None, routing=TopKRouting(**routing), experts=tuple(mlps))


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_matches_and_keeps_a_nan_to_its_own_token(run, make, name):
    count, options = ROUTERS[name]
    vectors = {key: make.floats(make.activations(count) / 4) for key in ("selection_bias", "expert_scales")}
    up, downs = make.linear("BF16", 8, 8), make.matrix("BF16", 8 * count, 8)
    mlps = [Mlp(up, Linear(downs.row_slice(8 * index, 8)), None, "silu") for index in range(count)]
    experts = mixture(mlps, active=4, **{key: vectors.get(key, value) for key, value in options.items()})
    x, logits = make.activations(20, 8), make.activations(20, count + 3)
    logits[2], logits[3] = 0, np.round(logits[3])  # ties

    def operator(ops, x, logits):
        return ops.experts(x, ops.columns(logits, 1, count), experts, None)

    expected = operator(reference_ops(), x[2:], logits[2:])
    logits[0], logits[1, 4], logits[:, -2:] = np.nan, np.nan, 100
    actual = run(operator, x, logits)
    assert np.isnan(actual[:2]).all()
    assert_close(actual[2:], expected)


@pytest.mark.parametrize(
    "kind",
    [{}, {"bias": True, "clamp": 0.7, "activation": "quick_gelu"}, {"gate": None, "activation": "relu2"}],
    ids=["SwiGLU", "clamped with biases", "ungated"],
)
@pytest.mark.parametrize("tokens", [1, 200])  # most experts with no rows; each with more than one group
def test_a_mixture_of_experts_matches(run, make, kind, tokens):
    experts = mixture([make.mlp("BF16", 50, 70, **kind) for _ in range(5)], active=2)
    inputs = (make.activations(tokens, width) for width in (50, 5, 150))
    run.check(lambda ops, x, logits, wide: ops.experts(x, logits, experts, ops.columns(wide, 99, 50)), *inputs)
