"""Chooses each token's experts on the host, for the back ends that have no kernel for that."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.experts import TopKRouting


def choose_experts(
    logits: Floats, routing: TopKRouting, dense: Callable[[Tensor], Floats]
) -> tuple[NDArray[np.intp], Floats]:
    """The experts of each token, best first, and their weights. Both are [tokens, active]."""
    if routing.scoring == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -logits))
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    ranked = scores + dense(routing.selection_bias) if routing.selection_bias else scores
    if routing.active_groups < routing.groups:
        by_group = ranked.reshape(len(logits), routing.groups, logits.shape[1] // routing.groups).copy()
        order = np.argsort(-np.sort(by_group)[..., -2:].sum(axis=2), axis=1, kind="stable")
        by_group[np.arange(len(logits))[:, None], order[:, routing.active_groups :]] = -np.inf
        ranked = by_group.reshape(logits.shape)
    chosen = np.argsort(-ranked, axis=1, kind="stable")[:, : routing.active]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if routing.normalised:
        weights /= weights.sum(axis=1, keepdims=True) + routing.epsilon
    weights *= routing.scale
    return chosen, weights * dense(routing.expert_scales)[chosen] if routing.expert_scales else weights
