"""Mixtures of experts."""

from dataclasses import dataclass
from typing import Literal

from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Linear, Mlp, Norm


@dataclass(frozen=True, kw_only=True)
class TopKRouting:
    """How a token's router logits choose its experts and weigh them. Ties go to the lowest expert."""

    active: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the chosen scores are divided by their sum plus `epsilon`
    epsilon: float = 0.0
    selection_bias: Tensor | None = None  # added to sigmoid scores for the choice, but not for the weights
    # With sigmoid scores, the choice is within the `active_groups` whose two best experts score highest together.
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0  # of the weights, at the end
    expert_scales: Tensor | None = None  # a further factor for each expert


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token takes the weighted sum of a few routed experts, and any shared one."""

    router: Linear
    routing: TopKRouting
    experts: tuple[Mlp, ...]  # alike in all but their values
    shared: Mlp | None = None
    shared_gate: Linear | None = None  # with one output, whose sigmoid weighs the shared expert
    latent: tuple[Linear, Linear] | None = None  # into and out of a narrower space that the routed experts work in


@dataclass(frozen=True, kw_only=True)
class DenseAndExperts:
    """Gemma 4's sum of a dense MLP and routed experts, where each branch has its own norms."""

    dense_norm: Norm
    dense: Mlp
    after_dense: Norm
    router_norm: Norm
    experts_norm: Norm
    experts: Experts
    after_experts: Norm


FeedForward = Mlp | Experts | DenseAndExperts


def experts_of(mlp: FeedForward | None) -> Experts | None:
    return mlp.experts if isinstance(mlp, DenseAndExperts) else mlp if isinstance(mlp, Experts) else None
