"""The forward pass, written once for every back end. It never branches on a value."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model, Rope

Array = TypeVar("Array")


class Ops(Protocol[Array]):
    """Coarse operators on [tokens, width] arrays. The step's token ids, positions and pages are the back end's."""

    def embed(self, table: Tensor) -> Array:
        """The row of each token."""

    def norm(self, x: Array, weight: Tensor, epsilon: float) -> Array:
        """RMS normalisation."""

    def project(self, x: Array, weights: Sequence[Tensor]) -> Sequence[Array]:
        """Several products with the same input."""

    def linear(self, x: Array, weight: Tensor, residual: Array | None = None) -> Array:
        """residual + x @ weight.T"""

    def rope(self, x: Array, rope: Rope) -> Array:
        """Turn each head by its token's position."""

    def attention(self, query: Array, key: Array, value: Array, layer: int) -> Array:
        """Store the new keys and values in the layer's pages, then attend causally over each sequence."""

    def gated_mlp(self, x: Array, gate: Tensor, up: Tensor, down: Tensor, residual: Array) -> Array:
        """residual + (silu(x @ gate.T) * (x @ up.T)) @ down.T"""

    def read_rows(self, x: Array) -> Array:
        """Only the rows that the step's readouts read."""


def forward(ops: Ops[Array], model: Model, layers: range, hidden: Array | None) -> Array:
    """Run a range of layers. `hidden` is None for the first; the last gives only the rows that are read."""
    spec = model.spec
    x = ops.embed(model.embedding) if hidden is None else hidden
    for index in layers:
        layer = model.layers[index]
        normed = ops.norm(x, layer.attention_norm, spec.norm_epsilon)
        query, key, value = ops.project(normed, [layer.query, layer.key, layer.value])
        attended = ops.attention(ops.rope(query, spec.rope), ops.rope(key, spec.rope), value, index)
        if index == spec.layers - 1:
            x, attended = ops.read_rows(x), ops.read_rows(attended)
        x = ops.linear(attended, layer.output, residual=x)
        normed = ops.norm(x, layer.mlp_norm, spec.norm_epsilon)
        x = ops.gated_mlp(normed, layer.gate, layer.up, layer.down, residual=x)
    return x


def head(ops: Ops[Array], model: Model, rows: Array) -> Array:
    """Logits for rows that the last layer gave."""
    return ops.linear(ops.norm(rows, model.final_norm, model.spec.norm_epsilon), model.head)
