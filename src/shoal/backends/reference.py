"""The NumPy back end: slow, plain float32, and what every other is tested against."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from shoal.backends.contract import CacheLayout, Span, image_rows, rows_read
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import forward, head
from shoal.models.spec import Activation, Attention, Experts, Linear, Mlp, Model, Norm, Rope

_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "quick_gelu": lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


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

    def embed(self, table: Tensor, scale: float) -> Floats:
        x = self._dense(table)[[token for span in self._spans for token in span.tokens]] * scale
        for first, rows in image_rows(self._spans):
            x[first : first + len(rows)] = rows
        return x

    def positions(self, table: Tensor) -> Floats:
        return np.concatenate([self._dense(table)[span.start :][: len(span.tokens)] for span in self._spans])

    def add(self, x: Floats, y: Floats | None) -> Floats:
        return x if y is None else np.add(x, y)

    def norm(self, x: Floats, norm: Norm) -> Floats:
        x = x - x.mean(axis=-1, keepdims=True) if norm.bias else x
        x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * self._dense(norm.weight)
        return self.add(x, self._dense(norm.bias) if norm.bias else None)

    def project(self, x: Floats, linears: Sequence[Linear]) -> Sequence[Floats]:
        return [self.linear(x, linear, None) for linear in linears]

    def linear(self, x: Floats, linear: Linear, residual: Floats | None) -> Floats:
        product = x @ self._dense(linear.weight).T
        return self.add(product + self._dense(linear.bias) if linear.bias else product, residual)

    def attention(self, query: Floats, key: Floats, value: Floats, attention: Attention, layer: int) -> Floats:
        spec, (keys, values), page_size = self._model.spec, self._kv[layer], self.layout.page_size
        attended, row = np.empty_like(query), 0
        query, key, value = (x.reshape(len(x), -1, spec.head_size) for x in (query, key, value))
        if attention.norms:
            query, key = self.norm(query, attention.norms[0]), self.norm(key, attention.norms[1])
        if attention.rope:
            query, key = self._rotated(query, attention.rope), self._rotated(key, attention.rope)
        for span in self._spans:
            count = len(span.tokens)
            rows, positions = slice(row, row + count), np.arange(span.start + count)
            slots = np.take(span.pages, positions // page_size) * page_size + positions % page_size
            keys[slots[span.start :]], values[slots[span.start :]] = key[rows], value[rows]
            grouped = query[rows].reshape(count, spec.kv_heads, -1, spec.head_size)
            scores = np.einsum("thgd,shd->hgts", grouped, keys[slots]) * attention.scale
            if spec.causal:
                distance = positions[span.start :, None] - positions
                scores = np.where((distance >= 0) & (distance < (attention.window or len(positions))), scores, -np.inf)
            attended[rows] = np.einsum("hgts,shd->thgd", _softmax(scores), values[slots]).reshape(count, -1)
            row += count
        return attended

    def mlp(self, x: Floats, mlp: Mlp, residual: Floats | None) -> Floats:
        activation, up = _ACTIVATIONS[mlp.activation], self.linear(x, mlp.up, None)
        inner = activation(self.linear(x, mlp.gate, None)) * up if mlp.gate else activation(up)
        return self.linear(inner, mlp.down, residual)

    def experts(self, x: Floats, experts: Experts, residual: Floats | None) -> Floats:
        total = np.zeros_like(x)
        for row, shares in enumerate(_softmax(self.linear(x, experts.router, None))):
            chosen = np.argsort(-shares, kind="stable")[: experts.active]
            for index in chosen:
                share = shares[index] / (shares[chosen].sum() if experts.normalised else 1)
                total[row] += share * self.mlp(x[row], experts.experts[index], None)
        return self.add(total, residual)

    def read_rows(self, x: Floats) -> Floats:
        return x[rows_read(self._spans)]

    def _rotated(self, x: Floats, rope: Rope) -> Floats:
        table = np.concatenate([rope.table(span.start, span.start + len(span.tokens)) for span in self._spans])
        cos, sin, half = table[:, None, 0], table[:, None, 1], len(rope.frequencies)
        first, second, rest = np.split(x, [half, 2 * half], axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)


def _softmax(scores: Floats) -> Floats:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares
