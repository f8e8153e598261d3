"""Matrices in the forms that MLX multiplies with: floats, affine codes of 2 to 8 bits, and MXFP4."""

from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from shoal.backends.common.weight_formats import affine_kind, nibbles_in_order, stack_affine
from shoal.checkpoints.blocks import FLOAT_FORMATS, block_shape
from shoal.checkpoints.tensor import Tensor


def kind_of(weight: Tensor) -> Hashable:
    if weight.format in FLOAT_FORMATS:
        return "floats"
    return weight.format if weight.format == "MXFP4" else affine_kind(weight, any_bits=True)


class MlxMatrix:
    """The rows of several matrices of one kind. With `experts`, they are divided into that many matrices."""

    def __init__(self, weights: Sequence[Tensor], precision: mx.Dtype, *, on_cpu: bool, experts: int = 0) -> None:
        self._precision, self._on_cpu, rows = precision, on_cpu, sum(weight.rows for weight in weights)
        self._format: dict[str, Any] = {}  # empty for floats
        if weights[0].format in FLOAT_FORMATS:
            matrix = mx.concatenate(
                [mx.array(each.dense().reshape(each.rows, -1)).astype(precision) for each in weights]
            )
            parts = [matrix]
        elif weights[0].format == "MXFP4":  # a stored block is one byte of exponent, followed by its codes
            group, size = block_shape("MXFP4")
            blocks = np.concatenate([weight.read_all() for weight in weights]).reshape(-1, size)
            parts = [mx.array(nibbles_in_order(blocks[:, 1:]).view(np.uint32)), mx.array(blocks[:, 0].copy())]
            self._format = {"group_size": group, "bits": 4, "mode": "mxfp4"}
        else:
            whole = stack_affine(weights, any_bits=True)
            parts = [
                mx.array(whole.codes.view(np.uint32)),
                *(mx.array(each).astype(precision) for each in (whole.scales, whole.biases)),
            ]
            self._format = {"group_size": whole.kind.group, "bits": whole.kind.bits}
        shape = (experts, rows // experts, -1) if experts else (rows, -1)
        self._weights, *factors = (each.reshape(shape) for each in parts)
        self._factors: dict[str, Any] = dict(zip(("scales", "biases"), factors, strict=False))
        if not self._format:  # on a CPU the product is twice as fast with the transposed weights in their own order
            transposed = self._weights.swapaxes(-1, -2)
            self._weights = mx.contiguous(transposed) if on_cpu else transposed
        mx.eval(self._weights, factors)

    def multiply(self, x: mx.array) -> mx.array:
        if not self._format:
            return x @ self._weights
        return mx.quantized_matmul(x, self._weights, **self._factors, **self._format)

    def multiply_chosen(self, x: mx.array, chosen: mx.array, *, is_sorted: bool) -> mx.array:
        """Multiply [..., 1, inputs] by the experts that `chosen` has in those first axes."""
        if self._format:
            settings = self._factors | self._format
            return mx.gather_qmm(x, self._weights, rhs_indices=chosen, sorted_indices=is_sorted, **settings)
        precision = mx.float32 if self._on_cpu else x.dtype  # it has no other on a CPU
        product = mx.gather_mm(
            x.astype(precision), self._weights.astype(precision), rhs_indices=chosen, sorted_indices=is_sorted
        )
        return product.astype(x.dtype)

    def take(self, indices: mx.array) -> mx.array:
        if not self._format:
            return self._weights.T[indices]
        factors = {name: each[indices] for name, each in self._factors.items()}
        return mx.dequantize(self._weights[indices], **factors, **self._format).astype(self._precision)
