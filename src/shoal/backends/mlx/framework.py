"""MLX's primitives. A stream belongs to the thread that made it, so one thread must open, run and close a stage."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shoal._errors import OutOfMemoryError, first_line
from shoal.backends.common.routing import RoutingOps
from shoal.backends.eager.framework import (
    Array,
    F,
    Framework,
    Projection,
    RoutedExperts,
    RowPool,
    StackedLinears,
    stacked_biases,
)
from shoal.backends.mlx.matrices import MlxMatrix, kind_of
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation, Linear, Mlp

_MOST_CACHED_BYTES = 1 << 30  # of freed buffers, which MLX keeps for later arrays of the same size
_SORTED_PAIRS = 64  # of a token and an expert. From here on, reading each expert once is worth a sort.
_OUT_OF_MEMORY = ("Insufficient Memory", "[malloc]", "[metal::malloc]")

_ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "sigmoid": mx.sigmoid,
    "silu": lambda x: x * mx.sigmoid(x),
    "quick_gelu": lambda x: x * mx.sigmoid(1.702 * x),
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu2": lambda x: mx.square(mx.maximum(x, 0)),
    "softplus": lambda x: mx.logaddexp(x, 0),
}


MLX_ROUTING = RoutingOps(
    scalar=float,
    sigmoid=mx.sigmoid,
    softmax=lambda x: mx.softmax(x, -1),
    top=lambda x, count: mx.argsort(-x, -1)[..., :count],
    take=lambda x, indices: mx.take_along_axis(x, indices, -1),
    look_up=lambda values, indices: values[indices],
    sum=lambda x: x.sum(-1, keepdims=True),
    reshape=lambda x, shape: x.reshape(len(x), *shape),
    keep_groups=lambda x, kept, groups: mx.where(
        mx.equal(kept[:, :, None], mx.arange(groups)).any(1)[:, :, None], x, -mx.inf
    ),
)


class _GrowingPool:
    """A `RowPool` that doubles as its rows come into use, since MLX commits all of an array's memory at once."""

    def __init__(self, shape: tuple[int, ...], precision: mx.Dtype) -> None:
        self._limit, self.array = shape[0], mx.zeros((0, *shape[1:]), precision)

    def rows(self, count: int) -> Array:
        held, *row = self.array.shape
        if count > held:
            more = mx.zeros((min(2 * count, self._limit) - held, *row), self.array.dtype)
            self.array = mx.concatenate([self.array, more])
        return self.array

    def write(self, indices: Array, rows: Array) -> None:
        self.array[indices] = rows


class MlxFramework(Framework):
    xp, routing = mx, MLX_ROUTING

    def __init__(self, device: mx.Device, precision: mx.Dtype, *, fuses: bool = False) -> None:
        """On a CPU, `fuses` needs a C++ compiler."""
        self._stream, self._precision, self._fuses = mx.default_stream(device), precision, fuses
        self._pools: list[_GrowingPool] = []
        self._gated = cache(self._load_gated)
        self._periods = cache(_periods)

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with mx.stream(self._stream):
                yield
        except RuntimeError as error:
            if not any(words in str(error) for words in _OUT_OF_MEMORY):
                raise
            raise OutOfMemoryError(
                f"MLX ran out of memory ({first_line(error)}); close other programs, or set a lower `memory`", "memory"
            ) from None
        if mx.get_cache_memory() > _MOST_CACHED_BYTES:
            mx.clear_cache()

    def close(self) -> None:
        self._pools.clear()
        mx.clear_cache()

    def to_device(self, values: NDArray[Any], *, float32: bool = False) -> Array:
        array = mx.array(np.ascontiguousarray(values))
        return self.cast(array, float32=float32) if values.dtype.kind == "f" else array

    def to_host(self, x: Array) -> Floats:
        x = x.astype(mx.float32)
        mx.eval(x, [pool.array for pool in self._pools])  # MLX is lazy, and no result of this step needs the saves
        return np.array(x)

    def cast(self, x: Array, *, float32: bool = False) -> Array:
        return x.astype(mx.float32 if float32 else self._precision)

    def new_pool(self, shape: tuple[int, ...], *, float32: bool = False) -> RowPool:
        self._pools.append(_GrowingPool(shape, mx.float32 if float32 else self._precision))
        return self._pools[-1]

    def contiguous(self, x: Array) -> Array:
        return mx.contiguous(x)

    def kind_of(self, weight: Tensor) -> Hashable:
        return kind_of(weight)

    def load_matrix(self, linears: Sequence[Linear], experts: int = 0) -> MlxMatrix:
        on_cpu = self._stream.device.type == mx.cpu
        return MlxMatrix([linear.weight for linear in linears], self._precision, on_cpu=on_cpu, experts=experts)

    def load_linears(self, linears: Sequence[Linear]) -> Projection:
        matrix = self.load_matrix(linears)
        return StackedLinears(self, linears, matrix.multiply, matrix.take)

    def load_experts(self, experts: Sequence[Mlp]) -> RoutedExperts:
        inner = _GatheredLinears(self, [[each.gate, each.up] if each.gate else [each.up] for each in experts])
        down, first = _GatheredLinears(self, [[each.down] for each in experts]), experts[0]

        def routed(x: Array, chosen: Array, weights: Array, residual: Array | None) -> Array:
            (tokens, active), is_sorted = chosen.shape, chosen.size >= _SORTED_PAIRS
            if is_sorted:
                order = mx.argsort(chosen.flatten())
                x, chosen = x[order // active][:, None], chosen.flatten()[order]
            else:
                x = x.reshape(tokens, 1, 1, -1)
            gate, *up = inner(x, chosen, is_sorted)
            (results,) = down(self.gated(up[0] if up else None, gate, first.activation, first.clamp), chosen, is_sorted)
            results = (results[mx.argsort(order)] if is_sorted else results).reshape(tokens, active, -1)
            total = (self.cast(weights)[:, None] @ results).reshape(tokens, -1)
            return total if residual is None else total + residual

        return routed

    def fused(self, function: F) -> F:
        return cast(F, mx.compile(function, shapeless=True)) if self._fuses else function

    def gated(self, x: Array | None, gate: Array, activation: Activation | None, clamp: float | None = None) -> Array:
        return self._gated(activation, clamp)(x, gate)

    def _load_gated(self, activation: Activation | None, clamp: float | None) -> Callable[[Array | None, Array], Array]:
        return self.fused(lambda x, gate: Framework.gated(self, x, gate, activation, clamp))

    def rotated(self, x: Array, positions: Array, frequencies: tuple[float, ...]) -> Array:
        """Each token is a sequence of its own, since only a sequence has an offset."""
        rope = partial(mx.fast.rope, traditional=False, base=None, scale=1, freqs=self._periods(frequencies))
        return rope(x[:, :, None], 2 * len(frequencies), offset=positions).reshape(x.shape)

    def row_maxima(self, x: Array) -> Array:
        return x.max(1, keepdims=True)

    def descending(self, x: Array) -> Array:
        return -mx.sort(-x, 1)

    def highest(self, x: Array, count: int) -> Array:
        return mx.argpartition(-x, count - 1, 1)[:, :count]

    def running_sums(self, x: Array) -> Array:
        return mx.cumsum(x, 1)

    def activate(self, x: Array, activation: Activation) -> Array:
        return _ACTIVATIONS[activation](x)

    def rms_norm(self, x: Array, weight: Array | None, epsilon: float) -> Array:
        return mx.fast.rms_norm(x, weight, epsilon)

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        return mx.fast.layer_norm(x, weight, bias, epsilon)

    def attend(
        self, query: Array, key: Array, value: Array, scale: float, mask: Array | None, sinks: Array | None
    ) -> Array:
        return mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask, sinks=sinks)


class _GatheredLinears:
    """The same linears of each expert. Those of one kind are a single call."""

    def __init__(self, framework: MlxFramework, experts: Sequence[Sequence[Linear]]) -> None:
        count, self._rows = len(experts[0]), experts[0][0].weight.rows
        is_alike = len({kind_of(linear.weight) for linear in experts[0]}) == 1
        self._stacks = []
        for part in [slice(count)] if is_alike else [slice(index, index + 1) for index in range(count)]:
            linears = [linear for expert in experts for linear in expert[part]]
            bias = stacked_biases(linears)
            on_device = None if bias is None else framework.to_device(bias.reshape(len(experts), 1, -1))
            self._stacks.append((framework.load_matrix(linears, len(experts)), on_device))

    def __call__(self, x: mx.array, chosen: mx.array, is_sorted: bool) -> Iterator[mx.array]:
        for matrix, bias in self._stacks:
            whole = matrix.multiply_chosen(x, chosen, is_sorted=is_sorted)
            whole = whole if bias is None else whole + bias[chosen]
            yield from mx.split(whole, 2, -1) if whole.shape[-1] > self._rows else [whole]


def _periods(frequencies: tuple[float, ...]) -> mx.array:
    """What MLX calls frequencies: positions for each radian."""
    return mx.array([1 / each if each else math.inf for each in frequencies])
