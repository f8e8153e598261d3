"""Routes tokens to experts on the device. Nothing is read back, and no shape depends on the choice."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from shoal.backends.torch.library import TorchLibrary
from shoal.backends.torch.matmul import Weights, tile_rows
from shoal.checkpoints.tensor import Tensor
from shoal.models.experts import TopKRouting
from shoal.models.primitives import Linear


def choose_experts(
    logits: torch.Tensor, routing: TopKRouting, vector: Callable[[Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The experts of each token and their weights, both [tokens, active]. `vector` gives float32."""
    scores = logits.float().sigmoid() if routing.scoring == "sigmoid" else logits.float().softmax(1)
    ranked = scores + vector(routing.selection_bias) if routing.selection_bias else scores
    if routing.active_groups < routing.groups:
        by_group = ranked.reshape(len(logits), routing.groups, -1)
        losers = _best_first(by_group.sort().values[..., -2:].sum(2))[:, routing.active_groups :]
        ranked = by_group.scatter(1, losers[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)
    chosen = _best_first(ranked)[:, : routing.active]
    weights = scores.gather(1, chosen)
    if routing.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + routing.epsilon)
    weights = weights * routing.scale
    return chosen, weights * vector(routing.expert_scales)[chosen] if routing.expert_scales else weights


def _best_first(scores: torch.Tensor) -> torch.Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)


class Dispatch:
    """A row for each choice of each token, sorted by expert and cut into the matmul's tiles."""

    def __init__(self, chosen: torch.Tensor, count: int) -> None:
        self.experts, order = chosen.flatten().sort(stable=True)
        self.tokens, self.rows = order // chosen.shape[1], order.argsort().reshape(chosen.shape)
        size = tile_rows(len(order), count)
        bounds = torch.searchsorted(self.experts, torch.arange(count + 1, device=chosen.device))
        tiles = (bounds.diff() + size - 1) // size
        # As many as any choice could need. The spare ones start past the last expert's rows, and so do nothing.
        tile, ends = torch.arange(min(len(order), count + len(order) // size), device=chosen.device), tiles.cumsum(0)
        expert = torch.searchsorted(ends, tile, right=True).clamp(max=count - 1)
        first = bounds[expert] + (tile - (ends - tiles)[expert]) * size
        self.tiles = torch.stack([expert, first, bounds[1:][expert]], 1)


class ExpertLinears:
    """One projection of all a layer's experts."""

    def __init__(self, library: TorchLibrary, linears: Sequence[Linear]) -> None:
        self._weights = Weights(library, [linear.weight for linear in linears], len(linears))
        biases = [linear.bias.dense().ravel() for linear in linears if linear.bias]
        self._biases = library.to_device(np.stack(biases)) if biases else None

    def __call__(self, x: torch.Tensor, dispatch: Dispatch) -> torch.Tensor:
        result = self._weights(x, dispatch.tiles)
        return result if self._biases is None else result + self._biases[dispatch.experts]
