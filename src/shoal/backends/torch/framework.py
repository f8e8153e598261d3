"""PyTorch's primitives, on any device. They hold weights as floats, whatever the stored format."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shoal.backends.common.routing import RoutingOps
from shoal.backends.eager.framework import Array, Framework, Matmul, RowPool
from shoal.checkpoints.blocks import Floats, dequantise
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


TORCH_ROUTING = RoutingOps(
    scalar=float,
    sigmoid=torch.sigmoid,
    softmax=lambda x: x.softmax(-1),
    top=lambda x, count: x.argsort(dim=-1, descending=True, stable=True)[..., :count],
    take=lambda x, indices: x.gather(-1, indices),
    look_up=lambda values, indices: values[indices],
    sum=lambda x: x.sum(-1, keepdim=True),
    reshape=lambda x, shape: x.reshape(len(x), *shape),
    keep_groups=lambda x, kept, groups: x.where(
        (kept[:, :, None] == torch.arange(groups, device=x.device)).any(1)[:, :, None], -torch.inf
    ),
)


@dataclass(frozen=True)
class _WholePool:
    """A `RowPool` that is allocated in full at the start."""

    array: torch.Tensor

    def rows(self, count: int) -> Array:
        return self.array

    def write(self, indices: Array, rows: Array) -> None:
        self.array[indices] = rows


class TorchFramework(Framework):
    xp = torch

    def __init__(self, device: torch.device, precision: torch.dtype) -> None:
        self.device, self._precision = device, precision

    def computing(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def close(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def to_device(self, values: NDArray[Any], *, float32: bool = False) -> Array:
        precision = None if values.dtype.kind != "f" else torch.float32 if float32 else self._precision
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self.device, precision)

    def to_host(self, x: Array) -> Floats:
        values: Floats = x.float().cpu().numpy()
        return values

    def cast(self, x: Array, *, float32: bool = False) -> Array:
        return x.to(torch.float32 if float32 else self._precision)

    def new_pool(self, shape: tuple[int, ...], *, float32: bool = False) -> RowPool:
        return _WholePool(torch.empty(shape, dtype=torch.float32 if float32 else self._precision, device=self.device))

    def float_matrix(self, weights: Sequence[Tensor]) -> torch.Tensor:
        """One matrix with the dequantised rows of several."""
        runs = (dequantise(run, each.format) for each in weights for _, run in each.row_chunks())
        return torch.cat(list(map(self.to_device, runs)))

    def load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        matrix = self.float_matrix(weights)
        if self.device.type == "cpu":  # with few rows, the CPU's BLAS is up to three times as fast this way round
            return lambda x: (matrix @ x.T).T.contiguous()
        return lambda x: functional.linear(x, matrix)

    def activate(self, x: Array, activation: Activation) -> Array:
        return _ACTIVATIONS[activation](x)

    def rms_norm(self, x: Array, weight: Array | None, epsilon: float) -> Array:
        return functional.rms_norm(x, x.shape[-1:], weight, epsilon)

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)

    def attend(
        self, query: Array, key: Array, value: Array, scale: float, mask: Array | None, sinks: Array | None
    ) -> Array:
        if sinks is None and key.shape == value.shape:
            return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        # PyTorch's own attention has no sinks, and would copy a latent key for each head.
        spans, heads, tokens, size = query.shape
        grouped = query.reshape(spans, key.shape[1], -1, size)
        scores = (grouped @ key.swapaxes(2, 3)).reshape(spans, heads, tokens, -1).float() * scale
        scores = scores if mask is None else scores.where(mask, -torch.inf)
        total = scores.logsumexp(3, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        weights = (scores - total).exp().to(value.dtype)
        return (weights.reshape(*grouped.shape[:3], -1) @ value).reshape(spans, heads, tokens, -1)
