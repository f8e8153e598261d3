"""The operators for runtimes that execute them one by one, over the few things that differ between those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import HostTable, SpanBucket, StepTables
from shoal.backends.contract import Span
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import forward, head, head_width, input_width
from shoal.models.spec import Activation, Attention, Experts, Linear, Mlp, Model, Norm, Rope

Array = Any  # the runtime's own
Product = Callable[[Array], Array]


class EagerStage(ABC):
    """A `Stage` that is also its own `Ops`. Only NumPy arrays leave it, so its thread alone meets the runtime."""

    def __init__(self, model: Model, layers: range, capacity: Capacity) -> None:
        self.layout = capacity.layout
        self._model, self._layers, self._capacity = model, layers, capacity
        self._table, self._product = cache(HostTable), cache(self._product_of)
        self._vector = cache(lambda tensor: self._put(tensor.dense()))
        self._shared: dict[Hashable, Any] = {}  # by the layers of one step
        # One token's step brings every weight to the device, so that a fault shows at load.
        self._is_loaded, width = False, input_width(model, layers)
        self.forward([Span(0, [0], [0], None)], np.zeros((1, width), np.float32) if width else None)
        if layers.stop == model.spec.layers and (width := head_width(model)):
            self.logits(np.zeros((1, width), np.float32))
        self._is_loaded = True

    @abstractmethod
    def _put(self, values: NDArray[Any]) -> Array:
        """To the device; floats take the stage's precision."""

    @abstractmethod
    def _get(self, x: Array) -> Floats: ...

    @abstractmethod
    def _join(self, parts: Sequence[Array], axis: int) -> Array: ...

    @abstractmethod
    def _product_of(self, weights: tuple[Tensor, ...]) -> Product:
        """With the rows of several matrices of one format."""

    @abstractmethod
    def _activate(self, x: Array, activation: Activation) -> Array: ...

    @abstractmethod
    def _store(self, key: Array, value: Array, layer: int) -> tuple[Array, Array]:
        """Write the step's rows to the layer's pool, and return its keys and values as [slots, heads, size]."""

    @abstractmethod
    def _fused_attention(self, query: Array, key: Array, value: Array, scale: float, visible: Array | None) -> Array:
        """On [spans, heads, tokens, size], with fewer heads of keys than of queries."""

    @abstractmethod
    def norm(self, x: Array, norm: Norm) -> Array: ...

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        self._step, self._shared = StepTables(spans, hidden, self._model, self._layers, self._capacity), {}
        result = forward(self, self._model, self._layers, None if hidden is None else self._put(hidden))
        return self._get(result)[: self._step.result_rows]

    def logits(self, rows: Floats) -> Floats:
        return self._get(head(self, self._model, self._put(rows)))

    def close(self) -> None:
        for held in (self._table, self._product, self._vector):
            held.cache_clear()
        self._shared.clear()

    def embed(self, table: Tensor, scale: float) -> Array:
        return self._put(self._step.embed(self._table(table), scale))

    def positions(self, table: Tensor) -> Array:
        return self._put(self._table(table).take(self._step.positions))

    def add(self, x: Array, y: Array | None) -> Array:
        return x if y is None else x + y

    def project(self, x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
        weights = tuple(linear.weight for linear in linears)
        if len({weight.format for weight in weights}) > 1:
            return [self.linear(x, linear, None) for linear in linears]
        whole, ends = self._product(weights)(x), accumulate((weight.rows for weight in weights), initial=0)
        return [self._biased(whole[:, a:b], each) for (a, b), each in zip(pairwise(ends), linears, strict=True)]

    def linear(self, x: Array, linear: Linear, residual: Array | None) -> Array:
        return self.add(self._biased(self._product((linear.weight,))(x), linear), residual)

    def attention(self, query: Array, key: Array, value: Array, attention: Attention, layer: int) -> Array:
        rows, size = query.shape[0], self._model.spec.head_size
        query, key, value = (x.reshape(rows, -1, size) for x in (query, key, value))
        if attention.norms:
            query, key = self.norm(query, attention.norms[0]), self.norm(key, attention.norms[1])
        if attention.rope:
            query, key = self._rotated(query, attention.rope), self._rotated(key, attention.rope)
        if self._model.spec.causal:
            key, value = self._store(key, value, layer)
        return self._attend(query, key, value, attention).reshape(rows, -1)

    def mlp(self, x: Array, mlp: Mlp, residual: Array | None) -> Array:
        if not mlp.gate:
            return self.linear(self._activate(self.linear(x, mlp.up, None), mlp.activation), mlp.down, residual)
        gate, up = self.project(x, [mlp.gate, mlp.up])
        return self.linear(self._activate(gate, mlp.activation) * up, mlp.down, residual)

    def experts(self, x: Array, experts: Experts, residual: Array | None) -> Array:
        if not self._is_loaded:
            for expert in experts.experts:
                self._get(self.mlp(x, expert, None))
        scores = self._get(self.linear(x, experts.router, None))
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        chosen = np.argsort(-weights, axis=1, kind="stable")[:, : experts.active]
        shares = np.take_along_axis(weights, chosen, axis=1)
        shares /= (shares if experts.normalised else weights).sum(axis=1, keepdims=True)
        order = np.argsort(chosen, axis=None, kind="stable").astype(np.int32)
        used, counts = np.unique(chosen, return_counts=True)
        ordered = x[self._put(order // experts.active)]
        ranges = zip(used.tolist(), pairwise([0, *counts.cumsum().tolist()]), strict=True)
        results = self._join([self.mlp(ordered[a:b], experts.experts[each], None) for each, (a, b) in ranges], 0)
        results = results[self._put(np.argsort(order).astype(np.int32).reshape(chosen.shape))]
        return self.add((results * self._put(shares[:, :, None])).sum(1), residual)

    def read_rows(self, x: Array) -> Array:
        return x[self._once("read", lambda: self._put(self._step.read))]

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _biased(self, x: Array, linear: Linear) -> Array:
        return x + self._vector(linear.bias) if linear.bias else x

    def _rotated(self, x: Array, rope: Rope) -> Array:
        def factors() -> tuple[Array, Array]:
            cos, sin = rope.at(self._step.positions)[:, None].transpose(2, 0, 1, 3)
            still = [(0, 0), (0, 0), (0, x.shape[2] - 2 * half)]
            cos, sin = np.pad(np.dstack([cos, cos]), still, constant_values=1), np.pad(np.dstack([-sin, sin]), still)
            return self._put(cos), self._put(sin)

        half = len(rope.frequencies)
        cos, sin = self._once(id(rope), factors)
        rest = [x[:, :, 2 * half :]] if x.shape[2] > 2 * half else []
        return x * cos + self._join([x[:, :, half : 2 * half], x[:, :, :half], *rest], 2) * sin

    def _attend(self, query: Array, keys: Array, values: Array, attention: Attention) -> Array:
        """A decoder's keys and values are its pool, and an encoder's are the step's own rows."""
        parts = []
        buckets, order = self._once(("bundles", attention.window), lambda: self._buckets(attention.window))
        for rows, slots, visible in buckets:
            own, key, value = (x.swapaxes(1, 2) for x in (query[rows], keys[slots], values[slots]))
            attended = self._fused_attention(own, key, value, attention.scale, visible)
            parts.append(attended.swapaxes(1, 2).reshape(-1, *query.shape[1:]))
        return parts[0] if len(parts) == 1 else self._join(parts, 0)[order]

    def _buckets(self, window: int | None) -> tuple[list[tuple[Array, Array, Array | None]], Array]:
        """Each bundle's rows, slots and mask, and the order that puts their results back."""

        def on_device(bucket: SpanBucket) -> tuple[Array, Array, Array | None]:
            rows = self._put(bucket.rows)
            if not self._model.spec.causal:
                return rows, rows, None
            visible = bucket.visible(window)
            return rows, self._put(bucket.slots), None if visible.all() else self._put(visible[:, None])

        order = np.argsort(np.concatenate([bucket.rows.ravel() for bucket in self._step.buckets]))
        return [on_device(bucket) for bucket in self._step.buckets], self._put(order.astype(np.int32))
