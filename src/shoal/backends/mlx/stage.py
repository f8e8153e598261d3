"""The MLX stage. A stream belongs to the thread that made it, so one thread must open, run and close it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from shoal.backends.common import affine
from shoal.backends.common.eager import Array, EagerStage, Matmul
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span
from shoal.checkpoints.blocks import FLOAT_FORMATS, Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Activation, Norm
from shoal.models.spec import Model

_ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "silu": lambda x: x * mx.sigmoid(x),
    "quick_gelu": lambda x: x * mx.sigmoid(1.702 * x),
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
}


class MlxStage(EagerStage):
    def __init__(self, model: Model, layers: range, capacity: Capacity, device: mx.Device, precision: mx.Dtype) -> None:
        self._stream, self._precision = mx.default_stream(device), precision
        self._pools: dict[int, list[mx.array]] = {}
        super().__init__(model, layers, capacity)

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        with mx.stream(self._stream):
            return super().forward(spans, hidden)

    def logits(self, rows: Floats) -> Floats:
        with mx.stream(self._stream):
            return super().logits(rows)

    def close(self) -> None:
        super().close()
        self._pools.clear()
        mx.clear_cache()

    def norm(self, x: Array, norm: Norm) -> Array:
        if norm.bias:
            return mx.fast.layer_norm(x, self._vector(norm.weight), self._vector(norm.bias), norm.epsilon)
        return mx.fast.rms_norm(x, self._vector(norm.weight), norm.epsilon)

    def _to_device(self, values: NDArray[Any]) -> Array:
        array = mx.array(np.ascontiguousarray(values))
        return array.astype(self._precision) if values.dtype.kind == "f" else array

    def _to_host(self, x: Array) -> Floats:
        return np.array(x.astype(mx.float32))

    def _concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return mx.concatenate(list(parts), axis)

    def _load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        if weights[0].format in FLOAT_FORMATS:
            matrix = self._concatenate([self._to_device(weight.dense()) for weight in weights], 0).T
            if self._stream.device.type == mx.cpu:  # where the product is twice as fast with a row for each input
                matrix = mx.contiguous(matrix)
            mx.eval(matrix)
            return lambda x: x @ matrix
        whole = affine.stacked([affine.representable(weight) for weight in weights])
        codes, scales, biases = (
            mx.array(whole.codes.view(np.uint32)),
            self._to_device(whole.scales),
            self._to_device(whole.biases),
        )
        mx.eval(scales, biases)
        product = partial(mx.quantized_matmul, transpose=True, group_size=affine.GROUP, bits=whole.bits)
        return lambda x: product(x, codes, scales, biases)

    def _activate(self, x: Array, activation: Activation) -> Array:
        return _ACTIVATIONS[activation](x)

    def _store(self, key: Array, value: Array, layer: int) -> tuple[Array, Array]:
        slots, needed = self._per_step(
            "slots", lambda: (self._to_device(self._step.slots), int(self._step.pages.max()) + 1)
        )
        if layer not in self._pools:
            self._pools[layer] = [mx.zeros((0, *key.shape[1:]), self._precision) for _ in range(2)]
        pools = self._pools[layer]
        # MLX commits an array whole, so the pool doubles as pages come into use.
        if needed * self.layout.page_size > pools[0].shape[0]:
            more = min(2 * needed, self.layout.pages) * self.layout.page_size - pools[0].shape[0]
            pools[:] = [mx.pad(pool, [(0, more), (0, 0), (0, 0)]) for pool in pools]
        pools[0][slots], pools[1][slots] = key, value
        return pools[0], pools[1]

    def _fused_attention(self, query: Array, key: Array, value: Array, scale: float, mask: Array | None) -> Array:
        return mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask)
