"""The forward pass, written once for every back end. It never branches on a value."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Attention, Experts, Linear, Mlp, Model, Norm

Array = TypeVar("Array")


class Ops(Protocol[Array]):
    """Coarse operators on [tokens, width] arrays. The step's token ids, positions and pages are the back end's."""

    def embed(self, table: Tensor, scale: float) -> Array:
        """The scaled row of each token, or the picture's row that stands in its place."""

    def positions(self, table: Tensor) -> Array:
        """The row of each token's position."""

    def add(self, x: Array, y: Array) -> Array: ...

    def norm(self, x: Array, norm: Norm) -> Array: ...

    def project(self, x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
        """Several products with the same input."""

    def linear(self, x: Array, linear: Linear, residual: Array | None) -> Array: ...

    def attention(self, query: Array, key: Array, value: Array, attention: Attention, layer: int) -> Array:
        """Norm and rotate Q and K, store K and V in the layer's pages, and attend over each sequence."""

    def mlp(self, x: Array, mlp: Mlp, residual: Array | None) -> Array: ...

    def experts(self, x: Array, experts: Experts, residual: Array | None) -> Array: ...

    def read_rows(self, x: Array) -> Array:
        """Only the rows that the step's readouts read."""


def forward(ops: Ops[Array], model: Model, layers: range, given: Array | None) -> Array:
    """Run a range of layers on the previous stage's rows, a tower's patches, or with None the step's tokens.

    A decoder's last layer gives only the rows that are read.
    """
    spec = model.spec

    def normed(x: Array, norm: Norm | None) -> Array:
        return ops.norm(x, norm) if norm else x

    def with_residual(x: Array, branch: Callable[[Array | None], Array], after: Norm | None) -> Array:
        return ops.add(x, ops.norm(branch(None), after)) if after and not spec.post_norm else normed(branch(x), after)

    x = ops.embed(model.embedding, spec.embedding_scale) if given is None else given  # type: ignore[arg-type]
    if layers.start == 0:
        x = ops.linear(x, model.embedding, None) if isinstance(model.embedding, Linear) else x
        x = normed(ops.add(x, ops.positions(model.positions)) if model.positions else x, model.embedding_norm)
    for index in layers:
        layer = model.layers[index]
        query, key, value = ops.project(normed(x, layer.attention_norm), [layer.query, layer.key, layer.value])
        attended = ops.attention(query, key, value, layer.attention, index)
        if index == spec.layers - 1 and spec.causal:
            x, attended = ops.read_rows(x), ops.read_rows(attended)
        x = with_residual(x, partial(ops.linear, attended, layer.output), layer.after_attention)
        x = with_residual(x, partial(_apply, ops, normed(x, layer.mlp_norm), layer.mlp), layer.after_mlp)
    return normed(x, model.final_norm) if layers.stop == spec.layers and not spec.causal else x


def head(ops: Ops[Array], model: Model, rows: Array) -> Array:
    """Logits for rows that the last layer gave; from a tower, the rows that go into the prompt."""
    assert model.head
    return _apply(
        ops, ops.norm(rows, model.final_norm) if model.final_norm and model.spec.causal else rows, model.head, None
    )


def input_width(model: Model, layers: range) -> int | None:
    """Of what `forward` is given."""
    if layers.start:
        return model.spec.width
    return model.embedding.weight.columns if isinstance(model.embedding, Linear) else None


def head_width(model: Model) -> int | None:
    """Of what `head` is given."""
    return (model.head.up if isinstance(model.head, Mlp) else model.head).weight.columns if model.head else None


def _apply(ops: Ops[Array], x: Array, part: Linear | Mlp | Experts, residual: Array | None) -> Array:
    if isinstance(part, Linear):
        return ops.linear(x, part, residual)
    return ops.mlp(x, part, residual) if isinstance(part, Mlp) else ops.experts(x, part, residual)
