"""The operators that a back end supplies, and that the forward pass is written over."""

from collections.abc import Sequence
from typing import Protocol, TypeVar, runtime_checkable

from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import (
    Activation,
    Bounds,
    Convolution,
    DeltaRule,
    Experts,
    Heads,
    Linear,
    Mlp,
    NgramTable,
    Norm,
    Rope,
    StateSpace,
)

Array = TypeVar("Array")


class Ops(Protocol[Array]):
    """Coarse operators on [tokens, width] arrays. The back end holds the step's token ids, positions, pages and states.

    A result is a new array. Only attention and `add_picture_rows` may overwrite their inputs.
    """

    attends_read_rows: bool  # `attention` takes queries from `read_rows`, with keys and values for every row

    def embed(self, table: Tensor, scale: float) -> Array:
        """Each token's row of the table, scaled. A picture's placeholder gets the vision tower's row instead."""

    def add_picture_rows(self, x: Array, part: int) -> Array:
        """Add to each picture's placeholders that part of the vision tower's rows. `embed` takes part 0."""

    def look_up(self, table: Tensor, scale: float) -> Array:
        """Each token's row of the table, scaled."""

    def positions(self, table: Tensor) -> Array:
        """The row of each token's position."""

    def read_rows(self, x: Array) -> Array:
        """Select the rows that the step's readouts need."""

    def columns(self, x: Array, first: int, count: int) -> Array: ...

    def concatenate(self, x: Array, y: Array, heads: int) -> Array:
        """For each head in turn, its columns of x and then its columns of y."""

    def add(self, x: Array, y: Array) -> Array: ...

    def scale(self, x: Array, factor: float | Tensor) -> Array:
        """x * factor, where a tensor has a single value."""

    def soft_cap(self, x: Array, cap: float) -> Array:
        """cap * tanh(x / cap)"""

    def clip(self, x: Array, bounds: Bounds) -> Array: ...

    def activate(self, x: Array, activation: Activation) -> Array: ...

    def gate(self, x: Array, gate: Array, activation: Activation | None) -> Array:
        """x * activation(gate), where the gate is as wide as x, or has a column for each of several equal runs."""

    def grown(self, x: Array, rope: Rope) -> Array:
        """Each row times `Rope.growth` at its position."""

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

        `key` and `value` are None in a layer that reads another layer's pages, and `value` is None in latent attention.
        `value` may be the same array as `key`, and then means the key before its norm and RoPE.
        """

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        """Convolve each sequence, continuing from its state in this layer."""

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array: ...

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array: ...


@runtime_checkable
class StreamOps(Ops[Array], Protocol):
    """The further operators of a back end with the capability `streams`."""

    def mix_streams(self, x: Array, gates: Array, streams: int) -> Array:
        """The mean over the streams of x * sigmoid(gates)."""

    def spread(self, x: Array, gates: Array, factor: float, residual: Array | None) -> Array:
        """A stream for each of the gates' columns, which is x * factor * sigmoid(gate)."""

    def match_streams(self, x: Array, y: Array, streams: int) -> Array:
        """A column for each stream, with `NgramMemory`'s sign(match) * sqrt(|match|)."""

    def ngram_rows(self, ngrams: NgramTable, layer: int) -> Array:
        """Each token's rows of the table, continuing from its sequence's last tokens in this layer's state."""

    def sparse_attention(self, inputs: Sequence[Array], heads: Heads, layer: int) -> Array:
        """Like `attention`. The inputs are the queries, keys and values, and then the indexer's queries and key."""
