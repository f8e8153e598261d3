"""The MLX back end's entry point, and MLX's primitives.

A stream belongs to the thread that made it, so one thread must open, run and close a stage.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shoal._errors import RequestError
from shoal.backends.common.sizing import Capacity
from shoal.backends.common.weight_formats import GROUP, nibbles_in_order, stack_affine
from shoal.backends.contract import Stage
from shoal.backends.eager.framework import Array, Framework, Matmul, RowPool
from shoal.backends.eager.stage import EagerStage
from shoal.backends.mlx.requirements import CAPABILITIES, requirements
from shoal.backends.runtime import Requirements, Runtime
from shoal.checkpoints.blocks import FLOAT_FORMATS, Floats, block_shape
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation
from shoal.models.spec import Model

_ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "sigmoid": mx.sigmoid,
    "silu": lambda x: x * mx.sigmoid(x),
    "quick_gelu": lambda x: x * mx.sigmoid(1.702 * x),
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu2": lambda x: mx.square(mx.maximum(x, 0)),
}


def start(device: str | None, threads: int) -> Runtime:
    devices = ["gpu", "cpu"] if mx.metal.is_available() else ["cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        raise RequestError(f"MLX has no `device` {device!r:.40} here; use {' or '.join(devices)}", "device")
    return MlxRuntime("mlx", chosen, 1)


class MlxRuntime(Runtime):
    capabilities = CAPABILITIES

    def requirements(self, model: Model) -> Requirements:
        return requirements(model, self.device)

    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        device, precision = (mx.cpu, mx.float32) if self.device == "cpu" else (mx.gpu, mx.bfloat16)
        return EagerStage(model, layers, capacity, MlxFramework(mx.Device(device), precision))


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
    xp = mx

    def __init__(self, device: mx.Device, precision: mx.Dtype) -> None:
        self._stream, self._precision = mx.default_stream(device), precision
        self._pools: list[_GrowingPool] = []

    @contextmanager
    def computing(self) -> Iterator[None]:
        with mx.stream(self._stream):
            yield
            mx.eval([pool.array for pool in self._pools])  # MLX is lazy, and no result of this step needs the saves

    def close(self) -> None:
        self._pools.clear()
        mx.clear_cache()

    def to_device(self, values: NDArray[Any], *, float32: bool = False) -> Array:
        array = mx.array(np.ascontiguousarray(values))
        return self.cast(array, float32=float32) if values.dtype.kind == "f" else array

    def to_host(self, x: Array) -> Floats:
        return np.array(x.astype(mx.float32))

    def cast(self, x: Array, *, float32: bool = False) -> Array:
        return x.astype(mx.float32 if float32 else self._precision)

    def new_pool(self, shape: tuple[int, ...], *, float32: bool = False) -> RowPool:
        self._pools.append(_GrowingPool(shape, mx.float32 if float32 else self._precision))
        return self._pools[-1]

    def load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        if weights[0].format in FLOAT_FORMATS:
            matrix = mx.concatenate([self.to_device(each.dense().reshape(each.rows, -1)) for each in weights]).T
            if self._stream.device.type == mx.cpu:  # there the product is twice as fast with the weights transposed
                matrix = mx.contiguous(matrix)
            mx.eval(matrix)
            return lambda x: x @ matrix
        if weights[0].format == "MXFP4":
            return _mxfp4_matmul(weights)
        whole = stack_affine(weights)
        codes, scales, biases = map(self.to_device, (whole.codes.view(np.uint32), whole.scales, whole.biases))
        mx.eval(scales, biases)
        product = partial(mx.quantized_matmul, transpose=True, group_size=GROUP, bits=whole.bits)
        return lambda x: product(x, codes, scales, biases)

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


def _mxfp4_matmul(weights: tuple[Tensor, ...]) -> Matmul:
    """MLX multiplies with MXFP4 as it is. A stored block is one byte of exponent, followed by its codes."""
    rows, (group, size) = sum(weight.rows for weight in weights), block_shape("MXFP4")
    blocks = np.concatenate([weight.read_all() for weight in weights]).reshape(-1, size)
    codes = mx.array(nibbles_in_order(blocks[:, 1:]).reshape(rows, -1).view(np.uint32))
    exponents = mx.array(blocks[:, 0].copy().reshape(rows, -1))
    return lambda x: mx.quantized_matmul(x, codes, exponents, transpose=True, group_size=group, bits=4, mode="mxfp4")
