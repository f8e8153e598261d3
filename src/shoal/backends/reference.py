"""The reference back end: plain, slow NumPy in float32. Every other back end is tested against it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.routing import NUMPY_ROUTING, choose_experts
from shoal.backends.common.step_tables import (
    Indices,
    added_embeddings,
    image_rows,
    key_rope,
    position_rows,
    read_row_adapters,
    rope_coordinates,
    row_adapters,
    rows_read,
    visible_ends,
)
from shoal.backends.contract import CacheLayout, Span, Stage
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import forward, head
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
from shoal.models.spec import Model

_ACTIVATIONS: dict[Activation | None, Callable[[Floats], Floats]] = {
    None: lambda x: x,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "quick_gelu": lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "softplus": lambda x: np.logaddexp(np.float32(0), x),
}

# Takes a span's rows and its sequence's slots in the cache, and gives an indexer's mask of [rows, slots].
_Chosen = Callable[[slice, NDArray[np.intp]], NDArray[np.bool_]]


class ReferenceStage(Stage):
    """A stage that is also its own `Ops`."""

    attends_read_rows = False

    def __init__(self, model: Model, layers: range, layout: CacheLayout) -> None:
        self.layout = layout
        self._model = model
        self._layers = layers
        self._dense = cache(Tensor.dense)
        self._kv: dict[int, tuple[Floats, Floats]] = {}  # by layer
        self._index: dict[int, Floats] = {}  # by layer, each slot's indexer key and then its coordinates
        self._states: dict[tuple[object, int, int], Floats] = {}  # by operator, layer and slot
        self._spans: Sequence[Span] = ()
        # Each row's adapter. A linear gets either all rows or only those that are read, so the key is the row count.
        self._adapters: dict[int, Sequence[int | None]] = {}

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        self._spans = spans
        self._adapters = {len(each): each for each in (row_adapters(spans), read_row_adapters(spans))}
        return forward(self, self._model, self._layers, hidden)

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        self._adapters = {len(rows): adapters}
        return head(self, self._model, rows)

    def close(self) -> None:
        self._dense.cache_clear()
        self._kv.clear()
        self._index.clear()
        self._states.clear()

    def embed(self, table: Tensor, scale: float) -> Floats:
        x = self.look_up(table, scale)
        for first, rows in added_embeddings(self._spans):
            x[first : first + len(rows)] += rows
        for first, rows in image_rows(self._spans):
            x[first : first + len(rows)] = rows[:, : x.shape[1]]
        return x

    def add_picture_rows(self, x: Floats, part: int) -> Floats:
        for first, rows in image_rows(self._spans):
            x[first : first + len(rows)] += self.columns(rows, part * x.shape[1], x.shape[1])
        return x

    def look_up(self, table: Tensor, scale: float) -> Floats:
        return self._dense(table)[[token for span in self._spans for token in span.tokens]] * scale

    def positions(self, table: Tensor) -> Floats:
        return self._dense(table)[position_rows(self._spans, self._model.spec)]

    def read_rows(self, x: Floats) -> Floats:
        return x[rows_read(self._spans)]

    def columns(self, x: Floats, first: int, count: int) -> Floats:
        return x[:, first : first + count]

    def concatenate(self, x: Floats, y: Floats, heads: int) -> Floats:
        return np.concatenate([each.reshape(len(x), heads, -1) for each in (x, y)], axis=2).reshape(len(x), -1)

    def add(self, x: Floats, y: Floats | None) -> Floats:
        return x if y is None else np.add(x, y)

    def scale(self, x: Floats, factor: float | Tensor) -> Floats:
        return x * float(self._dense(factor)[0] if isinstance(factor, Tensor) else factor)

    def soft_cap(self, x: Floats, cap: float) -> Floats:
        capped: Floats = cap * np.tanh(x / cap)
        return capped

    def clip(self, x: Floats, bounds: Bounds) -> Floats:
        return x.clip(*bounds.read())

    def activate(self, x: Floats, activation: Activation) -> Floats:
        return _ACTIVATIONS[activation](x)

    def gate(self, x: Floats, gate: Floats, activation: Activation | None) -> Floats:
        return x * _ACTIVATIONS[activation](gate).repeat(x.shape[1] // gate.shape[1], axis=1)

    def grown(self, x: Floats, rope: Rope) -> Floats:
        factors = rope.growth_alone().at(rope_coordinates(self._spans))
        return x * factors[:, 0]

    def norm(self, x: Floats, norm: Norm | None) -> Floats:
        if not norm:
            return x
        width = x.shape[-1]
        runs = x.reshape(-1, norm.group or width)
        runs = runs - runs.mean(axis=-1, keepdims=True) if norm.bias else runs
        runs = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
        adapters = (norm.updates and self._adapters[len(x)]) or [None]
        weights = [(each is not None and norm.updates[each]) or norm.weight for each in adapters]
        x = runs.reshape(x.shape) * np.array([np.resize(self._dense(each), width) for each in weights])
        return self.add(x, self._dense(norm.bias) if norm.bias else None)

    def project(self, x: Floats, linears: Sequence[Linear]) -> Sequence[Floats]:
        return [self.linear(x, linear, None) for linear in linears]

    def linear(self, x: Floats, linear: Linear, residual: Floats | None) -> Floats:
        product = x @ self._dense(linear.weight).T
        if linear.updates:
            for row, adapter in enumerate(self._adapters[len(x)]):
                if adapter is not None and (update := linear.updates[adapter]):
                    product[row] += update.scale * (self._dense(update.b) @ (self._dense(update.a) @ x[row]))
        return self.add(product + self._dense(linear.bias) if linear.bias else product, residual)

    def head_linear(self, x: Floats, weight: Tensor, heads: int) -> Floats:
        matrices = self._dense(weight).reshape(heads, -1, weight.columns)
        products: Floats = np.einsum("thi,hoi->tho", x.reshape(len(x), heads, -1), matrices)
        return products.reshape(len(x), -1)

    def mlp(self, x: Floats, mlp: Mlp, residual: Floats | None) -> Floats:
        activation, up = _ACTIVATIONS[mlp.activation], self.linear(x, mlp.up, None)
        if not mlp.gate:
            return self.linear(activation(up), mlp.down, residual)
        gate = self.linear(x, mlp.gate, None)
        if mlp.clamp:
            gate, up = np.minimum(gate, mlp.clamp), np.clip(up, -mlp.clamp, mlp.clamp) + 1
        return self.linear(activation(gate) * up, mlp.down, residual)

    def experts(self, x: Floats, logits: Floats, experts: Experts, residual: Floats | None) -> Floats:
        total = np.zeros_like(x)
        chosen, weights = choose_experts(NUMPY_ROUTING, logits, experts.routing, len(experts.experts), self._dense)
        for index in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == index)
            total[rows] += weights[rows, ranks, None] * self.mlp(x[rows], experts.experts[index], None)
        return self.add(total, residual)

    def attention(
        self,
        query: Floats,
        key: Floats | None,
        value: Floats | None,
        heads: Heads,
        layer: int,
        chosen: _Chosen | None = None,
    ) -> Floats:
        group_index, page_size = self.layout.group_of(layer), self.layout.page_size
        group = self.layout.groups[group_index]
        query = self._rotated(self.norm(query.reshape(len(query), heads.count, -1), heads.query_norm), heads.rope)
        if key is not None:
            key = self.norm(key.reshape(len(key), heads.kv_count, -1), heads.key_norm)
            key = self._rotated(key, key_rope(heads))
            value = key[..., -heads.value_size :] if value is None else value.reshape(key.shape)
            value = self.norm(value, heads.value_norm)
            if layer not in self._kv:
                keys, values = (np.zeros((group.pages * page_size, *x.shape[1:]), np.float32) for x in (key, value))
                self._kv[layer] = keys, values
        keys, values = self._kv[layer if heads.kv_layer is None else heads.kv_layer]
        attended = np.empty((len(query), heads.count * heads.value_size), np.float32)
        for span, rows in self._span_rows():
            count = len(span.tokens)
            positions = np.arange(group.first_page(span.start, page_size) * page_size, span.start + count)
            slots = np.take(span.pages[group_index], positions // page_size) * page_size + positions % page_size
            if key is not None and value is not None:
                keys[slots[-count:]], values[slots[-count:]] = key[rows], value[rows]
            grouped = query[rows].reshape(count, heads.kv_count, -1, heads.size)
            scores = np.einsum("thgd,shd->hgts", grouped, keys[slots], optimize=True) * heads.scale
            scores = self.soft_cap(scores, heads.score_cap) if heads.score_cap else scores
            distance = positions[-count:, None] - positions
            if bias := heads.position_bias:
                scores += self._dense(bias)[:, bias.columns // 2 - distance].reshape(scores.shape)
            visible = abs(distance) < (heads.window or math.inf)
            if self._model.spec.causal:
                ends = visible_ends(span, bidirectional_images=heads.bidirectional_pictures)
                visible = (positions < np.array(ends)[:, None]) & (distance < (heads.window or math.inf))
            scores = np.where(visible & chosen(rows, slots) if chosen else visible, scores, -np.inf)
            sinks = self._dense(heads.sinks).reshape(heads.kv_count, -1, 1, 1) if heads.sinks else np.float32(-np.inf)
            peak = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
            weights = np.exp(scores - peak)
            weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peak)
            attended[rows] = np.einsum("hgts,shd->thgd", weights, values[slots], optimize=True).reshape(count, -1)
        return attended

    def sparse_attention(self, inputs: Sequence[Floats], heads: Heads, layer: int) -> Floats:
        (query, key, value, index_query, index_key), indexer = inputs, heads.indexer
        assert indexer
        queries = self._rotated(
            self.norm(index_query.reshape(len(query), indexer.heads, -1), indexer.query_norm), heads.rope
        )
        capacity = self.layout.groups[self.layout.group_of(layer)].pages * self.layout.page_size
        stored = self._index.setdefault(layer, np.zeros((capacity, indexer.size + 3), np.float32))
        new = np.hstack([index_key, rope_coordinates(self._spans)])

        def chosen(rows: slice, slots: NDArray[np.intp]) -> NDArray[np.bool_]:
            count, size = rows.stop - rows.start, indexer.block
            stored[slots[-count:]] = new[rows]
            blocks = stored[slots[: len(slots) // size * size]].reshape(-1, size, indexer.size + 3)
            keys = self.norm(blocks[:, :, :-3].mean(axis=1, keepdims=True), indexer.key_norm)
            keys = self._rotated(keys, heads.rope, blocks[:, 0, -3:].astype(np.int32))
            scores = np.maximum(queries[rows] @ keys[:, 0].T, 0).sum(axis=1)
            mask = np.ones((count, len(slots)), np.bool_)
            for row, end in enumerate(range(len(slots) - count + 1, len(slots) + 1)):
                dropped = np.argsort(-scores[row, : end // size], kind="stable")[indexer.chosen :]
                mask[row, dropped[:, None] * size + np.arange(size)] = False
            return mask

        return self.attention(query, key, value, heads, layer, chosen)

    def mix_streams(self, x: Floats, gates: Floats, streams: int) -> Floats:
        mix: Floats = self.gate(x, gates, "sigmoid").reshape(len(x), streams, x.shape[1] // streams).mean(axis=1)
        return mix

    def spread(self, x: Floats, gates: Floats, factor: float, residual: Floats | None) -> Floats:
        return self.add(self.gate(np.tile(x, gates.shape[1]), gates, "sigmoid") * factor, residual)

    def match_streams(self, x: Floats, y: Floats, streams: int) -> Floats:
        matches = (x * y).reshape(len(x), streams, -1).sum(axis=2) / math.sqrt(x.shape[1] // streams)
        roots: Floats = np.sign(matches) * np.sqrt(np.maximum(abs(matches), 1e-6))
        return roots

    def ngram_rows(self, ngrams: NgramTable, layer: int) -> Floats:
        tokens = [token for span in self._spans for token in span.tokens]

        def advance(earlier: Floats, row: int) -> tuple[Floats, Floats]:
            window = np.array([tokens[row] - ngrams.boundary, *earlier], np.float32)  # a state starts as zeros
            return window[:-1], self._dense(ngrams.table)[ngrams.rows(window[None].astype(np.int64) + ngrams.boundary)]

        return self._scan("ngrams", layer, (ngrams.history,), advance)

    def convolve(self, x: Floats, convolution: Convolution, layer: int) -> Floats:
        taps = self._dense(convolution.weight).T

        def advance(earlier: Floats, row: int) -> tuple[Floats, Floats]:
            inputs = np.vstack([earlier, x[row]])
            return inputs[1:], (inputs * taps).sum(axis=0)

        result = self._scan(convolution, layer, (len(taps) - 1, x.shape[1]), advance)
        result = self.add(result, self._dense(convolution.bias) if convolution.bias else None)
        return _ACTIVATIONS[convolution.activation](result)

    def delta_rule(self, qkv: Floats, beta: Floats, step: Floats, scan: DeltaRule, layer: int) -> Floats:
        keys_width, key_heads = scan.key_heads * scan.key_size, [scan.key_head(h) for h in range(scan.value_heads)]
        q, k = (qkv[:, at : at + keys_width].reshape(len(qkv), scan.key_heads, -1) for at in (0, keys_width))
        q, k = (
            x[:, key_heads] / np.sqrt((x * x).sum(axis=2, keepdims=True) + scan.epsilon)[:, key_heads] for x in (q, k)
        )
        v = qkv[:, 2 * keys_width :].reshape(len(qkv), scan.value_heads, -1)
        decay = np.exp(self._dense(scan.decay_rate) * np.logaddexp(0, step + self._dense(scan.step_bias)))
        strength = _ACTIVATIONS["sigmoid"](beta)

        def advance(state: Floats, row: int) -> tuple[Floats, Floats]:
            state = state * decay[row, :, None, None]
            delta = (v[row] - np.einsum("hk,hkv->hv", k[row], state)) * strength[row, :, None]
            state = state + k[row, :, :, None] * delta[:, None]
            return state, np.einsum("hk,hkv->hv", q[row], state) / math.sqrt(scan.key_size)

        return self._scan("scan", layer, (scan.value_heads, scan.key_size, scan.value_size), advance)

    def state_space(self, xbc: Floats, step: Floats, scan: StateSpace, layer: int) -> Floats:
        inner = scan.heads * scan.head_size
        x = xbc[:, :inner].reshape(len(xbc), scan.heads, -1)
        b, c = xbc[:, inner:].reshape(len(xbc), 2, scan.groups, -1).repeat(scan.heads // scan.groups, 2).swapaxes(0, 1)
        dt = np.clip(np.logaddexp(0, step + self._dense(scan.step_bias)), *scan.step_limits)
        decay = np.exp(self._dense(scan.decay_rate) * dt)

        def advance(state: Floats, row: int) -> tuple[Floats, Floats]:
            state = state * decay[row, :, None, None] + b[row, :, :, None] * (dt[row, :, None] * x[row])[:, None]
            return state, np.einsum("hn,hnd->hd", c[row], state) + self._dense(scan.skip)[:, None] * x[row]

        return self._scan("scan", layer, (scan.heads, scan.state_width, scan.head_size), advance)

    def _scan(
        self,
        operator: object,
        layer: int,
        shape: tuple[int, ...],
        advance: Callable[[Floats, int], tuple[Floats, Floats]],
    ) -> Floats:
        """`advance` takes a state and a row's index, and gives the next state and the row's output."""
        outputs = []
        for span, rows in self._span_rows():
            assert span.state
            source = span.state.source
            state = np.zeros(shape, np.float32) if source is None else self._states[operator, layer, source]
            for done, row in enumerate(range(rows.start, rows.stop), 1):
                state, output = advance(state, row)
                outputs.append(output.ravel())
                self._states |= {(operator, layer, slot): state for count, slot in span.state.saves if count == done}
        return np.array(outputs, np.float32)

    def _span_rows(self) -> Iterator[tuple[Span, slice]]:
        first = 0
        for span in self._spans:
            yield span, slice(first, first := first + len(span.tokens))

    def _rotated(self, x: Floats, rope: Rope | None, coordinates: Indices | None = None) -> Floats:
        if not rope:
            return x
        table = rope.at(rope_coordinates(self._spans) if coordinates is None else coordinates)
        cos, sin, half = table[:, None, 0], table[:, None, 1], len(rope.frequencies)
        first, second, rest = np.split(x, [half, 2 * half], axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)
