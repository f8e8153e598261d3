"""The operators for eager runtimes (MLX and PyTorch), written once over the few primitives that differ."""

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
from shoal.models.experts import Experts
from shoal.models.forward import forward, head, head_width, input_width
from shoal.models.mixers import Attention
from shoal.models.primitives import Activation, Linear, Mlp, Norm, Rope
from shoal.models.spec import Model

Array = Any  # the runtime's own
Matmul = Callable[[Array], Array]


class EagerStage(ABC):
    """A `Stage` that is also its own `Ops`. Only NumPy arrays leave it, so only its own thread calls the runtime."""

    def __init__(self, model: Model, layers: range, capacity: Capacity) -> None:
        self.layout = capacity.layout
        self._model, self._layers, self._capacity = model, layers, capacity
        self._table, self._matmul = cache(HostTable), cache(self._load_matmul)
        self._vector = cache(lambda tensor: self._to_device(tensor.dense()))
        self._step_cache: dict[Hashable, Any] = {}  # tables that all layers of a step use
        # One token's step brings every weight to the device, so that a fault shows at load.
        self._is_loaded, width = False, input_width(model, layers)
        self.forward([Span(0, [0], [0], None)], np.zeros((1, width), np.float32) if width else None)
        if layers.stop == model.spec.layers and (width := head_width(model)):
            self.logits(np.zeros((1, width), np.float32))
        self._is_loaded = True

    @abstractmethod
    def _to_device(self, values: NDArray[Any]) -> Array:
        """To the device; floats take the stage's precision."""

    @abstractmethod
    def _to_host(self, x: Array) -> Floats: ...

    @abstractmethod
    def _concatenate(self, parts: Sequence[Array], axis: int) -> Array: ...

    @abstractmethod
    def _load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        """A function that multiplies by several matrices of one format, stacked."""

    @abstractmethod
    def _activate(self, x: Array, activation: Activation) -> Array: ...

    @abstractmethod
    def _store(self, key: Array, value: Array, layer: int) -> tuple[Array, Array]:
        """Write the step's rows to the layer's pool, and return its keys and values as [slots, heads, size]."""

    @abstractmethod
    def _fused_attention(self, query: Array, key: Array, value: Array, scale: float, mask: Array | None) -> Array:
        """On [spans, heads, tokens, size], with fewer heads of keys than of queries."""

    @abstractmethod
    def norm(self, x: Array, norm: Norm) -> Array: ...

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        self._step, self._step_cache = StepTables(spans, hidden, self._model, self._layers, self._capacity), {}
        result = forward(self, self._model, self._layers, None if hidden is None else self._to_device(hidden))
        return self._to_host(result)[: self._step.result_rows]

    def logits(self, rows: Floats) -> Floats:
        return self._to_host(head(self, self._model, self._to_device(rows)))

    def close(self) -> None:
        for cached in (self._table, self._matmul, self._vector):
            cached.cache_clear()
        self._step_cache.clear()

    def embed(self, table: Tensor, scale: float) -> Array:
        return self._to_device(self._step.embed(self._table(table), scale))

    def positions(self, table: Tensor) -> Array:
        return self._to_device(self._table(table).take(self._step.positions))

    def add(self, x: Array, y: Array | None) -> Array:
        return x if y is None else x + y

    def project(self, x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
        weights = tuple(linear.weight for linear in linears)
        if len({weight.format for weight in weights}) > 1:
            return [self.linear(x, linear, None) for linear in linears]
        whole, ends = self._matmul(weights)(x), accumulate((weight.rows for weight in weights), initial=0)
        return [self._biased(whole[:, a:b], each) for (a, b), each in zip(pairwise(ends), linears, strict=True)]

    def linear(self, x: Array, linear: Linear, residual: Array | None) -> Array:
        return self.add(self._biased(self._matmul((linear.weight,))(x), linear), residual)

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
                self._to_host(self.mlp(x, expert, None))
        scores = self._to_host(self.linear(x, experts.router, None))
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        chosen = np.argsort(-weights, axis=1, kind="stable")[:, : experts.active]
        routing_weights = np.take_along_axis(weights, chosen, axis=1)
        routing_weights /= (routing_weights if experts.normalised else weights).sum(axis=1, keepdims=True)
        order = np.argsort(chosen, axis=None, kind="stable").astype(np.int32)
        used, counts = np.unique(chosen, return_counts=True)
        ordered = x[self._to_device(order // experts.active)]
        ranges = zip(used.tolist(), pairwise([0, *counts.cumsum().tolist()]), strict=True)
        results = self._concatenate([self.mlp(ordered[a:b], experts.experts[each], None) for each, (a, b) in ranges], 0)
        results = results[self._to_device(np.argsort(order).astype(np.int32).reshape(chosen.shape))]
        return self.add((results * self._to_device(routing_weights[:, :, None])).sum(1), residual)

    def read_rows(self, x: Array) -> Array:
        return x[self._per_step("read", lambda: self._to_device(self._step.read))]

    def _per_step(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._step_cache:
            self._step_cache[key] = make()
        return self._step_cache[key]

    def _biased(self, x: Array, linear: Linear) -> Array:
        return x + self._vector(linear.bias) if linear.bias else x

    def _rotated(self, x: Array, rope: Rope) -> Array:
        def factors() -> tuple[Array, Array]:
            cos, sin = rope.at(self._step.positions)[:, None].transpose(2, 0, 1, 3)
            unrotated = [(0, 0), (0, 0), (0, x.shape[2] - 2 * half)]
            cos, sin = (
                np.pad(np.dstack([cos, cos]), unrotated, constant_values=1),
                np.pad(np.dstack([-sin, sin]), unrotated),
            )
            return self._to_device(cos), self._to_device(sin)

        half = len(rope.frequencies)
        cos, sin = self._per_step(id(rope), factors)
        rest = [x[:, :, 2 * half :]] if x.shape[2] > 2 * half else []
        return x * cos + self._concatenate([x[:, :, half : 2 * half], x[:, :, :half], *rest], 2) * sin

    def _attend(self, query: Array, keys: Array, values: Array, attention: Attention) -> Array:
        """A decoder's keys and values are its pool, and an encoder's are the step's own rows."""
        parts = []
        buckets, order = self._per_step(("bundles", attention.window), lambda: self._buckets(attention.window))
        for rows, slots, mask in buckets:
            own, key, value = (x.swapaxes(1, 2) for x in (query[rows], keys[slots], values[slots]))
            attended = self._fused_attention(own, key, value, attention.scale, mask)
            parts.append(attended.swapaxes(1, 2).reshape(-1, *query.shape[1:]))
        return parts[0] if len(parts) == 1 else self._concatenate(parts, 0)[order]

    def _buckets(self, window: int | None) -> tuple[list[tuple[Array, Array, Array | None]], Array]:
        """Each bucket's rows, slots and mask, and the order that puts their results back."""

        def on_device(bucket: SpanBucket) -> tuple[Array, Array, Array | None]:
            rows = self._to_device(bucket.rows)
            if not self._model.spec.causal:
                return rows, rows, None
            mask = bucket.mask(window)
            return rows, self._to_device(bucket.slots), None if mask.all() else self._to_device(mask[:, None])

        order = np.argsort(np.concatenate([bucket.rows.ravel() for bucket in self._step.buckets]))
        return [on_device(bucket) for bucket in self._step.buckets], self._to_device(order.astype(np.int32))
