"""PyTorch's primitives with Triton's kernels in place of its own. Weights stay in their stored format."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from shoal import _host
from shoal.backends.eager.framework import Array, Function, Projection, RoutedExperts, stacked_biases
from shoal.backends.packing.experts import PackedExperts
from shoal.backends.packing.formats import BLOCK, blocks_in
from shoal.backends.packing.weights import Matrix, PackedWeights, alternating
from shoal.backends.torch.framework import TorchFramework
from shoal.backends.torch.kernels import pointwise
from shoal.backends.torch.kernels.matmul import CardMatrix, Dispatch
from shoal.checkpoints.tensor import Tensor, constant
from shoal.models.parts import Activation, Linear, Mlp


class TritonFramework(TorchFramework):
    def try_kernel(self) -> None:
        """Raise whatever keeps Triton from running here. It needs a C compiler, but only when a kernel first runs."""
        with self.computing():
            projection = self.load_linears([Linear(constant(1, 32).quantised("Q8_0"))])
            self.to_host(projection(self.to_device(np.ones((1, 32))))[0])

    def load_linears(self, linears: Sequence[Linear]) -> Projection:
        return _CardLinears(self, linears)

    def load_experts(self, experts: Sequence[Mlp]) -> RoutedExperts:
        stacks = [[linear.weight for linear in stack] for stack in _stacks(experts)]
        weights = PackedWeights(tensor for stack in stacks for tensor in stack)
        packed = PackedExperts(weights.interleaved(stacks[:-1]), weights.stacked(stacks[-1]))
        weights.fill(_host.usable_cores())
        return CardExperts(self, experts, packed, self.expert_biases(experts))

    def expert_biases(self, experts: Sequence[Mlp]) -> list[torch.Tensor | None]:
        """Of any gates, the ups and the downs."""
        biases = (stacked_biases(stack, BLOCK) for stack in _stacks(experts))
        return [None if each is None else self.to_device(each, float32=True) for each in biases]

    def load_head_linear(self, weight: Tensor, heads: int) -> Function:
        """Each head is an expert that every token chooses."""
        outputs = weight.rows // heads
        parts = [weight.row_slice(head * outputs, outputs) for head in range(heads)] if outputs % BLOCK else [weight]
        matrix = CardMatrix.copy_of(_packed(parts), weight.columns, self.device, heads)

        def multiply(x: torch.Tensor) -> torch.Tensor:
            dispatch = Dispatch(torch.arange(len(x) * heads, device=x.device) % heads, heads)
            return matrix.multiply_pairs(x.reshape(len(x) * heads, -1), outputs, None, dispatch).reshape(len(x), -1)

        return multiply

    def gated(self, x: Array | None, gate: Array, activation: Activation | None, clamp: float | None = None) -> Array:
        return pointwise.gated(x, gate, activation, clamp)

    def rms_norm(self, x: Array, weight: Array | None, epsilon: float) -> Array:
        return pointwise.rms_norm(x, weight, epsilon)


def _packed(tensors: Sequence[Tensor]) -> Matrix:
    weights = PackedWeights(tensors)
    matrix = weights.stacked(tensors)
    weights.fill(_host.usable_cores())
    return matrix


def _stacks(experts: Sequence[Mlp]) -> list[list[Linear]]:
    gates = [each.gate for each in experts if each.gate]
    return [*([gates] if gates else []), [each.up for each in experts], [each.down for each in experts]]


class _CardLinears:
    """A `Projection`. Each linear's rows are padded to whole blocks."""

    def __init__(self, framework: TritonFramework, linears: Sequence[Linear]) -> None:
        weights, bias = [linear.weight for linear in linears], stacked_biases(linears, BLOCK)
        starts = accumulate((BLOCK * blocks_in(weight.rows) for weight in weights), initial=0)
        self._columns = [slice(start, start + weight.rows) for weight, start in zip(weights, starts, strict=False)]
        self._matrix = CardMatrix.copy_of(_packed(weights), weights[0].columns, framework.device)
        self._bias = None if bias is None else framework.to_device(bias, float32=True)
        self._precision = framework.precision

    def __call__(self, x: Array, residual: Array | None = None, *, float32: bool = False) -> Sequence[Array]:
        precision = torch.float32 if float32 else self._precision
        if len(self._columns) == 1:
            return [self._matrix.multiply(x, self._columns[0].stop, self._bias, residual, precision)]
        whole = self._matrix.multiply(x, self._matrix.rows, self._bias, None, precision)
        return [whole[:, each] for each in self._columns]

    def take(self, indices: Array) -> Array:
        return self._matrix.take(indices, self._precision)


class CardExperts:
    """A layer's `RoutedExperts`. Gates and ups of one format are one matrix, with a block of each in turn."""

    def __init__(
        self,
        framework: TritonFramework,
        experts: Sequence[Mlp],
        packed: PackedExperts,
        biases: list[torch.Tensor | None],
    ) -> None:
        self._mlp, self._count, inner, (*inner_biases, self._down_bias) = experts[0], len(experts), packed.inner, biases
        alike = len(inner) == 2 and inner[0].format == inner[1].format
        self._alternates = alike and (inner_biases[0] is None) == (inner_biases[1] is None)
        if self._alternates:
            blocks = [each.reshape(-1, BLOCK) for each in inner_biases if each is not None]
            inner, inner_biases = [alternating(*inner)], [torch.cat(blocks, 1) if blocks else None]
        width, inner_width = self._mlp.up.weight.columns, self._mlp.down.weight.columns
        matrices = (CardMatrix.copy_of(each, width, framework.device, self._count) for each in inner)
        self._inner = list(zip(matrices, inner_biases, strict=True))
        self._down = CardMatrix.copy_of(packed.down, inner_width, framework.device, self._count)

    def __call__(self, x: Array, chosen: Array, weights: Array, residual: Array | None) -> Array:
        dispatch, mlp = Dispatch(chosen, self._count), self._mlp
        gate, *up = (matrix.multiply_pairs(x, matrix.rows, bias, dispatch) for matrix, bias in self._inner)
        if self._alternates:
            gate, *up = gate.reshape(-1, 2 * BLOCK).chunk(2, 1)
        inner = pointwise.gated(up[0] if up else None, gate, mlp.activation, mlp.clamp).reshape(dispatch.pairs, -1)
        results = self._down.multiply_pairs(inner, mlp.down.weight.rows, self._down_bias, dispatch)
        return pointwise.sum_parts(results.reshape(*chosen.shape, -1), weights, None, residual, x.dtype)
