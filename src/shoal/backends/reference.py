"""The NumPy back end: slow, plain float32, and the measure of every other."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from shoal.backends.contract import CacheLayout, Span, rows_read
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import forward, head
from shoal.models.spec import Model, Rope


class ReferenceStage:
    """A `Stage` that is also its own `Ops`."""

    def __init__(self, model: Model, layers: range, layout: CacheLayout) -> None:
        self.layout = layout
        self._model = model
        self._layers = layers
        self._dense = cache(Tensor.dense)
        shape = (2, layout.pages * layout.page_size, model.spec.kv_heads, model.spec.head_size)
        self._kv = {layer: np.zeros(shape, np.float32) for layer in layers}
        self._spans: Sequence[Span] = ()

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        self._spans = spans
        return forward(self, self._model, self._layers, hidden)

    def logits(self, rows: Floats) -> Floats:
        return head(self, self._model, rows)

    def close(self) -> None:
        self._dense.cache_clear()
        self._kv.clear()

    def embed(self, table: Tensor) -> Floats:
        return self._dense(table)[[token for span in self._spans for token in span.tokens]]

    def norm(self, x: Floats, weight: Tensor, epsilon: float) -> Floats:
        normed: Floats = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon) * self._dense(weight)
        return normed

    def project(self, x: Floats, weights: Sequence[Tensor]) -> Sequence[Floats]:
        return [self.linear(x, weight) for weight in weights]

    def linear(self, x: Floats, weight: Tensor, residual: Floats | None = None) -> Floats:
        product = x @ self._dense(weight).T
        return product if residual is None else residual + product

    def rope(self, x: Floats, rope: Rope) -> Floats:
        table = np.concatenate([rope.table(span.start, span.start + len(span.tokens)) for span in self._spans])
        cos, sin = table[:, None, 0], table[:, None, 1]
        first, second = np.split(x.reshape(len(x), -1, 2 * len(rope.frequencies)), 2, axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2).reshape(x.shape)

    def attention(self, query: Floats, key: Floats, value: Floats, layer: int) -> Floats:
        spec, (keys, values), page_size = self._model.spec, self._kv[layer], self.layout.page_size
        attended, row = np.empty_like(query), 0
        for span in self._spans:
            count = len(span.tokens)
            rows, positions = slice(row, row + count), np.arange(span.start + count)
            slots = np.take(span.pages, positions // page_size) * page_size + positions % page_size
            keys[slots[span.start :]] = key[rows].reshape(count, spec.kv_heads, -1)
            values[slots[span.start :]] = value[rows].reshape(count, spec.kv_heads, -1)
            grouped = query[rows].reshape(count, spec.kv_heads, -1, spec.head_size)
            scores = np.einsum("thgd,shd->hgts", grouped, keys[slots]) * spec.head_size**-0.5
            scores = np.where(positions <= positions[span.start :, None], scores, -np.inf)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            attended[rows] = np.einsum("hgts,shd->thgd", weights, values[slots]).reshape(count, -1)
            row += count
        return attended

    def gated_mlp(self, x: Floats, gate: Tensor, up: Tensor, down: Tensor, residual: Floats) -> Floats:
        gates, ups = self.project(x, [gate, up])
        return self.linear(gates * (1 + np.tanh(gates / 2)) / 2 * ups, down, residual)

    def read_rows(self, x: Floats) -> Floats:
        return x[rows_read(self._spans)]
