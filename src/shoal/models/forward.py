"""The forward pass, written once over the operators that each back end supplies.

It never branches on an array's values, so a back end may record it once and replay it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from shoal.models import maths
from shoal.models.ops import Array, Ops, StreamOps
from shoal.models.parts import (
    Attention,
    DenseAndExperts,
    Experts,
    FeedForward,
    GatedDelta,
    LatentAttention,
    Linear,
    Mamba2,
    Mixer,
    Mlp,
    NgramMemory,
    Norm,
    ShortConv,
    StreamMixer,
)
from shoal.models.sharding import SplitLinear
from shoal.models.spec import DenseHead, DraftHead, Layer, LayerEmbeddings, LayerInput, Model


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
        x, joined = _with_state(ops, model.draft_head, x, given, spec.streams)
    last = _last_for_every_row(model, layers, ops.attends_read_rows)
    for index in layers:
        layer = model.layers[index]
        tapped += [x] if index in model.taps else []
        if layer.stream_mixers:
            x = _stream_layer(_with_streams(ops), x, layer, index, narrows=index == last)
            continue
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
        if index < spec.deep_layers:
            x = ops.add_picture_rows(x, index + 1)
    if layers.stop == spec.layers:
        tapped += [x] if spec.layers in model.taps else []
        x = _final(ops, model, x) if spec.outputs_every_row else x
    elif model.layer_embeddings and layer_inputs is not None:
        size = model.layer_embeddings.size
        x = ops.concatenate(x, ops.columns(layer_inputs, len(layers) * size, (spec.layers - layers.stop) * size), 1)
    return _side_by_side(ops, [x, *tapped])


def head(ops: Ops[Array], model: Model, rows: Array) -> Array:
    """Turn the last layer's rows into logits, an embedding, or a vision tower's rows for the prompt."""
    assert model.head
    spec = model.spec
    rows = ops.columns(rows, 0, spec.width) if model.taps else rows
    rows = rows if spec.outputs_every_row else _final(ops, model, rows)
    if model.merger:
        rows = _normed(ops, rows, model.merger.norm)
        if model.merger.linear:
            rows = ops.linear(rows, model.merger.linear, None)
        if model.merger.activation:
            rows = ops.activate(rows, model.merger.activation)
    if isinstance(model.head, DenseHead):
        for dense in model.head.layers:
            rows = ops.linear(rows, dense.linear, None)
            if dense.tanh:
                rows = ops.soft_cap(rows, 1.0)
            rows = _normed(ops, ops.activate(rows, dense.activation) if dense.activation else rows, dense.norm)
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
        return model.spec.row_width * (1 + taps) + each * (model.spec.layers - layers.start)
    if not isinstance(model.embedding, Linear):
        return model.draft_head.state_width if model.draft_head else None
    return model.embedding.weight.columns + (model.spec.width if model.patch_positions else 0)


def head_width(model: Model) -> int | None:
    """The width of the rows that `head` takes, or None if the model has no head."""
    if model.merger and model.merger.linear:
        return model.merger.linear.weight.columns
    if model.final_mixer and not model.spec.outputs_every_row:
        return model.spec.row_width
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
    x = x if model.draft_head else _side_by_side(ops, [x] * spec.streams)
    return x, _layer_embeddings(ops, x, per_layer, spec.width) if per_layer else None, []


def _with_state(
    ops: Ops[Array], part: DraftHead, embedded: Array, state: Array, streams: int
) -> tuple[Array, Array | None]:
    """A draft head's residual stream, and its first mixer's input if that does not come from the stream."""
    normed, embedded = _normed(ops, state, part.state_norm), _normed(ops, embedded, part.embedding_norm)
    if not part.projection:
        return normed if part.normed_residual else state, ops.concatenate(embedded, normed, 1)
    width = part.state_width // streams
    joined = (ops.concatenate(embedded, ops.columns(normed, stream * width, width), 1) for stream in range(streams))
    return _side_by_side(ops, [ops.linear(each, part.projection, None) for each in joined]), None


def _final(ops: Ops[Array], model: Model, x: Array) -> Array:
    if model.final_mixer:
        return _mixed_streams(_with_streams(ops), x, model.final_mixer)[0]
    return _normed(ops, x, model.final_norm)


def _with_streams(ops: Ops[Array]) -> StreamOps[Array]:
    assert isinstance(ops, StreamOps), "a back end without these operators refuses the model"
    return ops


def _stream_layer(ops: StreamOps[Array], x: Array, layer: Layer, index: int, *, narrows: bool) -> Array:
    """A layer with several residual streams. If it `narrows`, it returns only the rows that are read."""
    assert layer.stream_mixers and layer.mixer and layer.mlp
    if layer.memory:
        x = _with_memory(ops, x, layer.memory, index, layer.stream_mixers[0].streams)
    mix, (gates,) = _mixed_streams(ops, x, layer.stream_mixers[0])
    if narrows and layer.heads and ops.attends_read_rows:
        mixed = _mix(ops, mix, ops.read_rows(mix), layer.mixer, index)
    else:
        mixed = _mix(ops, mix, mix, layer.mixer, index)
        mixed = ops.read_rows(mixed) if narrows else mixed
    if narrows:
        x, gates = ops.read_rows(x), ops.read_rows(gates)
    x = ops.spread(ops.linear(mixed, layer.mixer.output, None), gates, 2, x)
    mix, (gates,) = _mixed_streams(ops, x, layer.stream_mixers[1])
    return ops.spread(_feed_forward(ops, mix, layer.mlp, None), gates, 2, x)


def _mixed_streams(ops: StreamOps[Array], x: Array, part: StreamMixer) -> tuple[Array, list[Array]]:
    """The mix, and the gates for the branch's output if the part has any."""
    normed = ops.norm(x, part.norm)
    projected = ops.project(normed, [part.down, part.inject] if part.inject else [part.down])
    low, *gates = (ops.scale(each, 1 / part.streams) for each in projected)
    return ops.mix_streams(normed, ops.linear(ops.gate(low, low, "sigmoid"), part.up, None), part.streams), gates


def _with_memory(ops: StreamOps[Array], x: Array, part: NgramMemory, layer: int, streams: int) -> Array:
    key, value = ops.project(ops.ngram_rows(part.ngrams, layer), [part.key, part.value])
    matches = ops.match_streams(ops.norm(x, part.query_norm), ops.norm(key, part.key_norm), streams)
    found = ops.spread(value, matches, 1, None)
    return ops.add(x, ops.add(found, ops.convolve(ops.norm(found, part.convolution_norm), part.convolution, layer)))


def _layer_embeddings(ops: Ops[Array], x: Array, part: LayerEmbeddings, width: int) -> Array:
    projected = ops.norm(ops.scale(ops.linear(x, part.projection, None), maths.inverse_sqrt(width)), part.norm)
    if not part.table:
        return projected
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
    index_query, index_key = mixer.index or (None, None)
    queries, keys = [mixer.query, mixer.gate, index_query], [mixer.key, mixer.value, index_key]
    of = _project_for_attention(ops, asking, queries, x, keys)
    query, key = of[mixer.query], of.get(mixer.key)
    if mixer.joint_norms and key is not None:
        query, key = ops.norm(query, mixer.joint_norms[0]), ops.norm(key, mixer.joint_norms[1])
    if mixer.index:
        inputs = [query, of[mixer.key], of[mixer.value], of[index_query], of[index_key]]
        attended = _with_streams(ops).sparse_attention(inputs, mixer.heads, layer)
    else:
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


def _side_by_side(ops: Ops[Array], parts: Sequence[Array]) -> Array:
    return reduce(lambda left, right: ops.concatenate(left, right, 1), parts)


def _normed(ops: Ops[Array], x: Array, norm: Norm | None) -> Array:
    return ops.norm(x, norm) if norm else x


def _scaled(ops: Ops[Array], x: Array, factor: float) -> Array:
    return x if factor == 1 else ops.scale(x, factor)
