"""The plain PyTorch stage, which runs on any device. It holds weights as floats, whatever their stored format."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shoal.backends.common.eager import Array, EagerStage, Matmul
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span
from shoal.checkpoints.blocks import Floats, dequantise
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Activation, Norm
from shoal.models.spec import Model

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class TorchStage(EagerStage):
    def __init__(
        self, model: Model, layers: range, capacity: Capacity, device: torch.device, precision: torch.dtype
    ) -> None:
        self._device, self._precision, spec = device, precision, model.spec
        shape = (2, capacity.layout.pages * capacity.page_size, spec.kv_heads, spec.head_size)
        self._pools = {layer: torch.empty(shape, dtype=precision, device=device) for layer in layers if spec.causal}
        super().__init__(model, layers, capacity)

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        with torch.inference_mode():
            return super().forward(spans, hidden)

    def logits(self, rows: Floats) -> Floats:
        with torch.inference_mode():
            return super().logits(rows)

    def close(self) -> None:
        super().close()
        self._pools.clear()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def norm(self, x: Array, norm: Norm) -> Array:
        if norm.bias:
            return functional.layer_norm(
                x, x.shape[-1:], self._vector(norm.weight), self._vector(norm.bias), norm.epsilon
            )
        return functional.rms_norm(x, x.shape[-1:], self._vector(norm.weight), norm.epsilon)

    def _to_device(self, values: NDArray[Any]) -> Array:
        precision = self._precision if values.dtype.kind == "f" else None
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self._device, precision)

    def _to_host(self, x: Array) -> Floats:
        values: Floats = x.float().cpu().numpy()
        return values

    def _concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return torch.cat(list(parts), axis)

    def _load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        matrix = self._concatenate(
            [self._to_device(dequantise(run, each.format)) for each in weights for _, run in each.row_chunks()], 0
        )
        if self._device.type == "cpu":  # its BLAS is up to three times as fast this way round on a few rows
            return lambda x: (matrix @ x.T).T.contiguous()
        return lambda x: functional.linear(x, matrix)

    def _activate(self, x: Array, activation: Activation) -> Array:
        return _ACTIVATIONS[activation](x)

    def _store(self, key: Array, value: Array, layer: int) -> tuple[Array, Array]:
        slots, (keys, values) = (
            self._per_step("slots", lambda: self._to_device(self._step.slots).long()),
            self._pools[layer],
        )
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def _fused_attention(self, query: Array, key: Array, value: Array, scale: float, mask: Array | None) -> Array:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
