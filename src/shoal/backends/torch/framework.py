"""PyTorch's primitives, on any device. They hold weights as floats, whatever the stored format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shoal._errors import OutOfMemoryError
from shoal.backends.common.routing import RoutingOps
from shoal.backends.eager.framework import Array, Framework, Projection, RoutedExperts, RowPool, StackedLinears
from shoal.checkpoints.blocks import Floats, dequantise
from shoal.models.parts import Activation, Linear, Mlp

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
    "softplus": functional.softplus,
}


TORCH_ROUTING = RoutingOps(
    scalar=float,
    sigmoid=torch.sigmoid,
    softmax=lambda x: x.softmax(-1),
    top=lambda x, count: x.argsort(dim=-1, descending=True, stable=True)[..., :count],
    take=lambda x, indices: x.gather(-1, indices.long()),
    look_up=lambda values, indices: values[indices],
    sum=lambda x: x.sum(
        -1, keepdim=True, dtype=torch.float64
    ).float(),  # so that its order, which varies, hardly matters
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
    xp, routing = torch, TORCH_ROUTING

    def __init__(self, device: torch.device, precision: torch.dtype) -> None:
        self.device, self.precision = device, precision

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with (
                torch.inference_mode(),
                torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            ):
                yield
        except torch.OutOfMemoryError:
            raise OutOfMemoryError(
                f"{self.device} ran out of memory; close other programs that use it, or set a lower `gpu_memory`",
                "gpu_memory",
            ) from None

    def close(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def to_device(self, values: NDArray[Any], *, float32: bool = False) -> Array:
        precision = None if values.dtype.kind != "f" else torch.float32 if float32 else self.precision
        on_host = torch.from_numpy(np.require(values, requirements=["C", "W"])).to(precision)
        return on_host.to(self.device, non_blocking=True)  # the driver has staged pageable memory when this returns

    def to_host(self, x: Array) -> Floats:
        values: Floats = x.float().cpu().numpy()
        return values

    def cast(self, x: Array, *, float32: bool = False) -> Array:
        return x.to(torch.float32 if float32 else self.precision)

    def new_pool(self, shape: tuple[int, ...], *, float32: bool = False) -> RowPool:
        return _WholePool(torch.empty(shape, dtype=torch.float32 if float32 else self.precision, device=self.device))

    def contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def load_linears(self, linears: Sequence[Linear]) -> Projection:
        runs = (dequantise(run, each.weight.format) for each in linears for _, run in each.weight.row_chunks())
        matrix = torch.cat(list(map(self.to_device, runs)))

        def multiply(x: torch.Tensor) -> torch.Tensor:
            # With few rows, the CPU's BLAS is up to three times as fast the first way round.
            return (matrix @ x.T).T.contiguous() if self.device.type == "cpu" else functional.linear(x, matrix)

        return StackedLinears(self, linears, multiply, matrix.__getitem__)

    def load_experts(self, experts: Sequence[Mlp]) -> RoutedExperts:
        """PyTorch has no gathering matmul, so this waits for the choice, and takes the experts one after another."""
        first = experts[0]
        inner = [self.load_linears([each.gate, each.up] if each.gate else [each.up]) for each in experts]
        down = [self.load_linears([each.down]) for each in experts]

        def mlp(x: Array, expert: int) -> Array:
            gate, *up = inner[expert](x)
            return down[expert](self.gated(up[0] if up else None, gate, first.activation, first.clamp))[0]

        def routed(x: Array, chosen: Array, weights: Array, residual: Array | None) -> Array:
            order, (used, counts) = chosen.flatten().argsort(stable=True), chosen.unique(return_counts=True)
            parts = x[order // chosen.shape[1]].split(counts.tolist())
            results = torch.cat([mlp(*pair) for pair in zip(parts, used.tolist(), strict=True)])
            total = self.cast((results[order.argsort().reshape(chosen.shape)] * weights[:, :, None]).sum(1))
            return total if residual is None else total + residual

        return routed

    def row_maxima(self, x: Array) -> Array:
        return x.amax(1, keepdim=True)

    def descending(self, x: Array) -> Array:
        return x.sort(dim=1, descending=True).values

    def highest(self, x: Array, count: int) -> Array:
        return x.topk(count, sorted=False).indices

    def running_sums(self, x: Array) -> Array:
        """They are in integers, since the order of a sum of floats would depend on the number of rows."""
        return (x * 2.0**40).long().cumsum(1).float() * 2.0**-40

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
