"""The operators that a back end supplies to the forward pass."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from shoal.checkpoints.tensor import Tensor
from shoal.models.experts import Experts
from shoal.models.mixers import DeltaRule, Heads, StateSpace
from shoal.models.primitives import Activation, Bounds, Convolution, Linear, Mlp, Norm

Array = TypeVar("Array")


class Ops(Protocol[Array]):
    """Coarse operators on [tokens, width] arrays. The step's token ids, positions, pages and states are the back end's.

    A result is a new array. Only `attention` may overwrite its inputs.
    """

    def embed(self, table: Tensor, scale: float) -> Array:
        """The scaled row of each token, or the picture's row that stands in its place."""

    def look_up(self, table: Tensor, scale: float) -> Array:
        """The scaled row of each token."""

    def positions(self, table: Tensor) -> Array:
        """The row of each token's position."""

    def read_rows(self, x: Array) -> Array:
        """Only the rows that the step's readouts read."""

    def columns(self, x: Array, first: int, count: int) -> Array: ...

    def concatenate(self, x: Array, y: Array, heads: int) -> Array:
        """For each head in turn, its columns of x and then its columns of y."""

    def add(self, x: Array, y: Array) -> Array: ...

    def scale(self, x: Array, factor: float | Tensor) -> Array:
        """A tensor has one value."""

    def soft_cap(self, x: Array, cap: float) -> Array:
        """cap * tanh(x / cap)"""

    def clip(self, x: Array, bounds: Bounds) -> Array: ...

    def gate(self, x: Array, gate: Array, activation: Activation | None) -> Array:
        """x * activation(gate), where the gate is as wide as x or has one column."""

    def norm(self, x: Array, norm: Norm) -> Array: ...

    def project(self, x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
        """Several matmuls with the same input."""

    def linear(self, x: Array, linear: Linear, residual: Array | None) -> Array: ...

    def head_linear(self, x: Array, weight: Tensor, heads: int) -> Array:
        """Each head's columns of x times that head's own rows of the weight."""

    def mlp(self, x: Array, mlp: Mlp, residual: Array | None) -> Array: ...

    def experts(self, x: Array, logits: Array, experts: Experts, residual: Array | None) -> Array:
        """The routed experts alone, chosen by the router's logits."""

    def attention(self, query: Array, key: Array | None, value: Array | None, heads: Heads, layer: int) -> Array:
        """Norm and rotate, store any keys and values in the layer's pages, and attend over each sequence.

        There is no key in a layer that reads another's pages, and no value there or in latent attention. The value may
        be the key itself, as it is before its norm and RoPE.
        """

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        """Over each sequence, going on from its state in this layer."""

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array: ...

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array: ...
