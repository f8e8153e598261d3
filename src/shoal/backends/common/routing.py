"""Top-k routing: which experts each token takes, and with what weights.

The rule is written once here, over a few primitives that NumPy, PyTorch and OpenVINO each supply. The CPU back end has
no arrays, so it has a kernel of its own, which the tests compare with this.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import TopKRouting

Array = Any  # a framework's own, with the operators +, * and /


@dataclass(frozen=True, kw_only=True)
class RoutingOps:
    """One framework's primitives. The first axis is the tokens, and each primitive works along the last."""

    scalar: Callable[[float], Array]  # a number that the operators take as float32
    sigmoid: Callable[[Array], Array]
    softmax: Callable[[Array], Array]
    top: Callable[[Array, int], Array]  # the indices of the k highest values, best first; ties go to the lowest index
    take: Callable[[Array, Array], Array]  # each token's own values at its indices
    look_up: Callable[[Array, Array], Array]  # one vector's values at each token's indices
    sum: Callable[[Array], Array]  # keeps the axis
    reshape: Callable[[Array, tuple[int, ...]], Array]  # all axes but the first
    # Given [tokens, groups, size], indices of groups and the number of groups, ranks all other groups last.
    keep_groups: Callable[[Array, Array, int], Array]


def choose_experts(
    ops: RoutingOps, logits: Array, routing: TopKRouting, experts: int, vector: Callable[[Tensor], Array]
) -> tuple[Array, Array]:
    """Each token's experts, best first, and their weights. Both are [tokens, active].

    `logits` and the results of `vector`, which loads a tensor, must be float32.
    """
    scores = ops.sigmoid(logits) if routing.scoring == "sigmoid" else ops.softmax(logits)
    ranked = scores + vector(routing.selection_bias) if routing.selection_bias else scores
    if routing.active_groups < routing.groups:
        by_group = ops.reshape(ranked, (routing.groups, experts // routing.groups))
        group_scores = ops.reshape(ops.sum(ops.take(by_group, ops.top(by_group, 2))), (routing.groups,))
        best_groups = ops.top(group_scores, routing.active_groups)
        ranked = ops.reshape(ops.keep_groups(by_group, best_groups, routing.groups), (experts,))
    chosen = ops.top(ranked, routing.active)
    weights = ops.take(scores, chosen)
    if routing.normalised:
        weights = weights / (ops.sum(weights) + ops.scalar(routing.epsilon))
    weights = weights * ops.scalar(routing.scale)
    if routing.expert_scales:
        weights = weights * ops.look_up(vector(routing.expert_scales), chosen)
    return chosen, weights


def _softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def _keep_groups(x: Floats, kept: Array, groups: int) -> Floats:
    is_kept = (kept[:, :, None] == np.arange(groups)).any(axis=1)
    return np.where(is_kept[:, :, None], x, np.float32(-np.inf))


NUMPY_ROUTING = RoutingOps(
    scalar=np.float32,
    sigmoid=lambda x: np.exp(-np.logaddexp(0, -x)),
    softmax=_softmax,
    top=lambda x, count: np.argsort(-x, axis=-1, kind="stable")[..., :count],
    take=lambda x, indices: np.take_along_axis(x, indices, axis=-1),
    look_up=lambda values, indices: values[indices],
    sum=lambda x: x.sum(axis=-1, keepdims=True),
    reshape=lambda x, shape: x.reshape(len(x), *shape),
    keep_groups=_keep_groups,
)
