"""The forward pass, written once over the operators that each back end supplies.

It never branches on an array's values, so a back end may record it once and replay it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Protocol, TypeVar

from shoal.checkpoints.tensor import Tensor
from shoal.models import maths
from shoal.models.parts import (
    Activation,
    Attention,
    Bounds,
    Convolution,
    DeltaRule,
    DenseAndExperts,
    Experts,
    FeedForward,
    GatedDelta,
    Heads,
    LatentAttention,
    Linear,
    Mamba2,
    Mixer,
    Mlp,
    Norm,
    Rope,
    ShortConv,
    StateSpace,
)
from shoal.models.sharding import SplitLinear
from shoal.models.spec import DenseHead, DraftHead, Layer, LayerEmbeddings, LayerInput, Model

Array = TypeVar("Array")


class Ops(Protocol[Array]):
    """Coarse operators on [tokens, width] arrays. The back end holds the step's token ids, positions, pages and states.

    A result is a new array. Only `attention` may overwrite its inputs.
    """

    attends_read_rows: bool  # `attention` takes queries from `read_rows`, with keys and values for every row

    def embed(self, table: Tensor, scale: float) -> Array:
        """Each token's row of the table, scaled. A picture's placeholder gets the vision tower's row instead."""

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


def forward(ops: Ops[Array], model: Model, layers: range, given: Array | None) -> Array:
    """Run a range of layers.

    `given` is the previous stage's output, a vision tower's patches, or None to embed the step's tokens. A draft head
    takes both the tokens and a state for each. A decoder's last layer returns only the rows that are read.
    """
    spec = model.spec

    def with_residual(x: Array, branch: Callable[[Array | None], Array], after: Norm | None) -> Array:
        if spec.post_norm or not (after or spec.residual_scale != 1):
            return _normed(ops, branch(x), after)
        return ops.add(x, _scaled(ops, _normed(ops, branch(None), after), spec.residual_scale))

    x, layer_inputs, tapped = _inputs(ops, model, layers, given)
    joined = None
    if model.draft_head:
        assert given is not None
        x, joined = _with_state(ops, model.draft_head, x, given)
    last = _last_for_every_row(model, layers, ops.attends_read_rows)
    for index in layers:
        layer = model.layers[index]
        tapped += [x] if index in model.taps else []
        kept = ops.read_rows(x) if index == last else x
        if index == last and layer_inputs is not None:
            layer_inputs = ops.read_rows(layer_inputs)
        if index == last:
            tapped = [ops.read_rows(each) for each in tapped]
        if layer.mixer:
            normed = joined if index == 0 and joined is not None else _normed(ops, x, layer.mixer_norm)
            narrows = index == last
            if narrows and layer.heads and ops.attends_read_rows:
                asking = ops.read_rows(normed) if normed is joined else _normed(ops, kept, layer.mixer_norm)
                mixed = _mix(ops, normed, asking, layer.mixer, index)
            else:
                mixed = _mix(ops, normed, normed, layer.mixer, index)
                mixed = ops.read_rows(mixed) if narrows else mixed
            kept = with_residual(kept, partial(_linear, ops, mixed, layer.mixer.output), layer.after_mixer)
        x = kept
        if layer.mlp:
            branch = partial(_feed_forward, ops, _normed(ops, x, layer.mlp_norm), layer.mlp)
            x = with_residual(x, branch, layer.after_mlp)
        if layer.input and layer_inputs is not None:
            size = layer.input.gate.weight.rows
            own = ops.columns(layer_inputs, (index - layers.start) * size, size)
            x = with_residual(x, partial(_layer_input, ops, x, own, layer.input), layer.input.norm)
        if layer.output_scale:
            x = ops.scale(x, layer.output_scale)
    if layers.stop == spec.layers:
        tapped += [x] if spec.layers in model.taps else []
        x = _normed(ops, x, model.final_norm) if spec.outputs_every_row else x
    elif model.layer_embeddings and layer_inputs is not None:
        size = model.layer_embeddings.size
        x = ops.concatenate(x, ops.columns(layer_inputs, len(layers) * size, (spec.layers - layers.stop) * size), 1)
    return reduce(lambda left, right: ops.concatenate(left, right, 1), tapped, x)


def head(ops: Ops[Array], model: Model, rows: Array) -> Array:
    """Turn the last layer's rows into logits, an embedding, or a vision tower's rows for the prompt."""
    assert model.head
    spec = model.spec
    rows = ops.columns(rows, 0, spec.width) if model.taps else rows
    rows = _normed(ops, rows, None if spec.outputs_every_row else model.final_norm)
    if model.merger:
        rows = _normed(ops, rows, model.merger.norm)
        if model.merger.linear:
            rows = ops.linear(rows, model.merger.linear, None)
    if isinstance(model.head, DenseHead):
        for dense in model.head.layers:
            rows = ops.linear(rows, dense.linear, None)
            if dense.tanh:
                rows = ops.soft_cap(rows, 1.0)
        return rows
    logits = ops.linear(rows, model.head, None) if isinstance(model.head, Linear) else ops.mlp(rows, model.head, None)
    logits = _scaled(ops, logits, spec.logit_scale)
    return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits


def input_width(model: Model, layers: range) -> int | None:
    """The width of `forward`'s `given`, or None if it takes only tokens.

    Between stages, that is the hidden state followed by any per-layer inputs of the remaining layers, and by the rows
    of any taps so far.
    """
    if layers.start:
        each = model.layer_embeddings.size if model.layer_embeddings else 0
        taps = sum(tap < layers.start for tap in model.taps)
        return model.spec.width * (1 + taps) + each * (model.spec.layers - layers.start)
    if not isinstance(model.embedding, Linear):
        return model.draft_head.state_width if model.draft_head else None
    return model.embedding.weight.columns + (model.spec.width if model.patch_positions else 0)


def head_width(model: Model) -> int | None:
    """The width of the rows that `head` takes, or None if the model has no head."""
    if model.merger and model.merger.linear:
        return model.merger.linear.weight.columns
    if isinstance(model.head, DenseHead):
        return model.spec.width
    if isinstance(model.head, Mlp):
        return model.head.up.weight.columns
    return model.head.weight.columns * (1 + len(model.taps)) if model.head else None


def _last_for_every_row(model: Model, layers: range, attends_read_rows: bool) -> int | None:
    """The layer after whose mixer only the rows that are read matter, or None if the stage must return every row.

    That is the last layer that stores KV or a recurrent state. Those after it read another's KV, or have no mixer.
    """
    if model.spec.outputs_every_row or layers.stop < model.spec.layers:
        return None

    def needs_every_row(layer: Layer) -> bool:
        shares_kv = layer.heads is not None and layer.heads.kv_layer is not None
        return layer.mixer is not None and not (shares_kv and attends_read_rows)

    return max((index for index in layers if needs_every_row(model.layers[index])), default=layers.start)


def _inputs(
    ops: Ops[Array], model: Model, layers: range, given: Array | None
) -> tuple[Array, Array | None, list[Array]]:
    """The hidden state for the first of `layers`, any per-layer inputs from that layer on, and any earlier taps."""
    spec, per_layer = model.spec, model.layer_embeddings
    if layers.start:
        assert given is not None
        rest = per_layer.size * (spec.layers - layers.start) if per_layer else 0
        taps = spec.width * sum(tap < layers.start for tap in model.taps)
        x = ops.columns(given, 0, spec.width) if rest or taps else given
        tapped = [ops.columns(given, spec.width + rest, taps)] if taps else []
        return x, ops.columns(given, spec.width, rest) if rest else None, tapped
    if isinstance(model.embedding, Linear):
        assert given is not None
        if model.patch_positions:
            pixels = model.embedding.weight.columns
            x = ops.linear(ops.columns(given, 0, pixels), model.embedding, ops.columns(given, pixels, spec.width))
        else:
            x = ops.linear(given, model.embedding, None)
    else:
        x = ops.embed(model.embedding, spec.embedding_scale)
    if model.positions:
        x = ops.add(x, ops.positions(model.positions))
    x = _normed(ops, x, model.embedding_norm)
    return x, _layer_embeddings(ops, x, per_layer, spec.width) if per_layer else None, []


def _with_state(ops: Ops[Array], part: DraftHead, embedded: Array, state: Array) -> tuple[Array, Array | None]:
    """A draft head's residual stream, and its first mixer's input if that does not come from the stream."""
    normed = _normed(ops, state, part.state_norm)
    joined = ops.concatenate(_normed(ops, embedded, part.embedding_norm), normed, 1)
    if part.projection:
        return ops.linear(joined, part.projection, None), None
    return normed if part.normed_residual else state, joined


def _layer_embeddings(ops: Ops[Array], x: Array, part: LayerEmbeddings, width: int) -> Array:
    projected = ops.norm(ops.scale(ops.linear(x, part.projection, None), maths.inverse_sqrt(width)), part.norm)
    return ops.scale(ops.add(projected, ops.look_up(part.table, math.sqrt(part.size))), math.sqrt(0.5))


def _layer_input(ops: Ops[Array], x: Array, own: Array, part: LayerInput, residual: Array | None) -> Array:
    return ops.linear(ops.gate(own, ops.linear(x, part.gate, None), part.activation), part.output, residual)


def _mix(ops: Ops[Array], x: Array, asking: Array, mixer: Mixer, layer: int) -> Array:
    """Run a mixer up to, but not including, its output projection. `asking` has those rows of x that need a query."""
    match mixer:
        case Attention():
            return _attention(ops, x, asking, mixer, layer)
        case LatentAttention():
            return _latent_attention(ops, x, asking, mixer, layer)
        case ShortConv():
            inner, before, after = ops.project(x, [mixer.input, mixer.input_gate, mixer.output_gate])
            return ops.gate(ops.convolve(ops.gate(inner, before, None), mixer.convolution, layer), after, None)
        case GatedDelta():
            qkv, gate, beta, step = ops.project(x, [mixer.qkv, mixer.gate, mixer.beta, mixer.step])
            scanned = ops.delta_rule(ops.convolve(qkv, mixer.convolution, layer), beta, step, mixer.scan, layer)
            return ops.gate(ops.norm(scanned, mixer.norm), gate, mixer.gate_activation)
        case Mamba2():
            xbc, gate, step = ops.project(x, [mixer.xbc, mixer.gate, mixer.step])
            scanned = ops.state_space(ops.convolve(xbc, mixer.convolution, layer), step, mixer.scan, layer)
            return ops.norm(ops.gate(scanned, gate, "silu"), mixer.norm)


def _attention(ops: Ops[Array], x: Array, asking: Array, mixer: Attention, layer: int) -> Array:
    of = _project_for_attention(ops, asking, [mixer.query, mixer.gate], x, [mixer.key, mixer.value])
    query, key = of[mixer.query], of.get(mixer.key)
    if mixer.joint_norms and key is not None:
        query, key = ops.norm(query, mixer.joint_norms[0]), ops.norm(key, mixer.joint_norms[1])
    attended = ops.attention(query, key, of.get(mixer.value), mixer.heads, layer)
    return ops.gate(attended, of[mixer.gate], mixer.gate_activation) if mixer.gate else attended


def _latent_attention(ops: Ops[Array], x: Array, asking: Array, mixer: LatentAttention, layer: int) -> Array:
    count, queries = mixer.heads.count, [mixer.query, mixer.query_rope]
    first = [mixer.query_down[0]] if mixer.query_down else queries
    of = _project_for_attention(ops, asking, first, x, [mixer.latent, mixer.key_rope])
    if mixer.query_down:
        query, query_rope = ops.project(ops.norm(of[mixer.query_down[0]], mixer.query_down[1]), queries)
    else:
        query, query_rope = of[mixer.query], of[mixer.query_rope]
    if (rope := mixer.heads.rope) and rope.growth:
        query = ops.grown(query, rope)
    query = ops.concatenate(query_rope, ops.head_linear(query, mixer.key_up, count), count)
    key = ops.concatenate(of[mixer.key_rope], ops.norm(of[mixer.latent], mixer.latent_norm), 1)
    return ops.head_linear(ops.attention(query, key, None, mixer.heads, layer), mixer.value_up, count)


def _project_for_attention(
    ops: Ops[Array], asking: Array, queries: Sequence[Linear | None], x: Array, keys: Sequence[Linear | None]
) -> dict[Linear | None, Array]:
    """The result of each linear: `queries` of `asking`, and `keys` of `x`. They go together if those are the same."""
    results: dict[Linear | None, Array] = {}
    for rows, given in [(x, [*queries, *keys])] if asking is x else [(asking, queries), (x, keys)]:
        if linears := list(dict.fromkeys(filter(None, given))):
            results |= zip(linears, _project(ops, rows, linears), strict=True)
    return results


def _feed_forward(ops: Ops[Array], x: Array, part: FeedForward, residual: Array | None) -> Array:
    match part:
        case Mlp(gate=Linear() as gate) if gate.clips:
            gated, up = _project(ops, x, [gate, part.up])
            return _linear(ops, ops.gate(up, gated, part.activation), part.down, residual)
        case Mlp():
            return ops.mlp(x, part, residual)
        case Experts():
            return _experts(ops, x, x, part, residual)
        case DenseAndExperts():
            dense = ops.mlp(ops.norm(x, part.dense_norm), part.dense, None)
            routed = _experts(ops, ops.norm(x, part.experts_norm), ops.norm(x, part.router_norm), part.experts, None)
            both = ops.add(ops.norm(dense, part.after_dense), ops.norm(routed, part.after_experts))
            return both if residual is None else ops.add(both, residual)


def _experts(ops: Ops[Array], x: Array, router_input: Array, part: Experts, residual: Array | None) -> Array:
    if part.shared and part.shared_gate:
        shared = ops.gate(ops.mlp(x, part.shared, None), ops.linear(x, part.shared_gate, None), "sigmoid")
        if residual is not None and isinstance(down := part.shared.down, SplitLinear):
            residual = ops.columns(residual, down.own.start, len(down.own))
        residual = shared if residual is None else ops.add(shared, residual)
    elif part.shared:
        residual = ops.mlp(x, part.shared, residual)
    logits = ops.linear(router_input, part.router, None)
    logits = ops.soft_cap(logits, part.router_cap) if part.router_cap else logits
    if not part.latent:
        return ops.experts(x, logits, part, residual)
    return ops.linear(ops.experts(ops.linear(x, part.latent[0], None), logits, part, None), part.latent[1], residual)


def _project(ops: Ops[Array], x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
    if any(linear.clips for linear in linears):
        return [_linear(ops, x, linear, None) for linear in linears]
    return ops.project(x, linears)


def _linear(ops: Ops[Array], x: Array, linear: Linear, residual: Array | None) -> Array:
    if not linear.clips:
        return ops.linear(x, linear, residual)
    result = ops.clip(ops.linear(ops.clip(x, linear.clips[0]), linear, None), linear.clips[1])
    return result if residual is None else ops.add(result, residual)


def _normed(ops: Ops[Array], x: Array, norm: Norm | None) -> Array:
    return ops.norm(x, norm) if norm else x


def _scaled(ops: Ops[Array], x: Array, factor: float) -> Array:
    return x if factor == 1 else ops.scale(x, factor)
