"""The stage of an eager framework, with the operators that keep no state between steps."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache

import numpy as np

from shoal._errors import OutOfMemoryError
from shoal.backends.common.disk_parts import mixtures_in
from shoal.backends.common.routing import choose_experts
from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import (
    HostTable,
    Indices,
    StepLimits,
    StepTables,
    added_embeddings,
    image_rows,
    key_rope,
    read_row_adapters,
    rope_coordinates,
    row_adapters,
    warm_up,
)
from shoal.backends.contract import LOGIT_ROWS, DeviceSampler, Span, SpanResult, Stage
from shoal.backends.eager.adapters import StageAdapters
from shoal.backends.eager.attention import GatheredAttention
from shoal.backends.eager.framework import Array, Framework, Projection, RoutedExperts, StepInputs
from shoal.backends.eager.recurrent import Recurrences
from shoal.backends.eager.sampling import DeviceRow, read_logits, row_requests
from shoal.backends.packing.experts import HostExperts
from shoal.backends.sampling.readout import results_of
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
    Norm,
    Rope,
    StateSpace,
    experts_of,
)
from shoal.models.spec import Model


class EagerStage(Stage):
    """A stage that is also its own `Ops`. It returns only NumPy arrays, so no other thread calls the framework."""

    attends_read_rows = False

    def __init__(
        self,
        model: Model,
        layers: range,
        capacity: Capacity,
        framework: Framework,
        host_experts: Mapping[int, HostExperts] | None = None,
    ) -> None:
        """`host_experts` has, by layer, those that stay on the CPU."""
        self._model, self._layers, self._limits = model, layers, StepLimits(model, layers, capacity)
        self.layout = self._limits.layout
        self._framework, self._xp = framework, framework.xp
        self._attention = GatheredAttention(framework, self.layout, causal=model.spec.causal)
        self._recurrences = Recurrences(framework, self.layout)
        # By the identity of a layer's `Experts`, which would take long to hash.
        self._host_experts = {id(experts_of(model.layers[i].mlp)): each for i, each in (host_experts or {}).items()}
        self._experts: dict[int, RoutedExperts] = {}
        self._precise = {model.head, *(each.router for each in mixtures_in(model.layers))}  # linears that give float32
        self._table, self._projection = cache(HostTable), cache(framework.load_linears)
        self._head_linear = cache(framework.load_head_linear)
        self._vector = cache(lambda tensor: framework.to_device(tensor.dense().ravel()))
        self._float32 = cache(lambda tensor: framework.to_device(tensor.dense().ravel(), float32=True))
        self._constant = cache(lambda values, kind: framework.to_device(np.array(values, kind), float32=True))
        self._stacks = cache(self._stacks_of)
        try:
            with framework.computing():
                self._updates = StageAdapters(framework, model, layers, None)
            warm_up(self, model, layers)
        except OutOfMemoryError:
            self.close()  # or the error's traceback would hold on to the card's memory
            raise

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        step = StepTables(spans, hidden, self._limits)
        with self._framework.computing():
            return self._framework.to_host(self._result(step))[: step.result_rows]

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        with self._framework.computing():
            return self._framework.to_host(self._head(self._framework.to_device(rows), adapters))

    @property
    def device_sampler(self) -> DeviceSampler | None:
        return self._sample if self._model.spec.generates else None

    def set_adapters(self, model: Model) -> None:
        with self._framework.computing():
            self._updates = StageAdapters(self._framework, model, self._layers, self._updates)

    def close(self) -> None:
        vars(self).pop("_updates", None)
        caches = self._table, self._projection, self._head_linear, self._vector, self._float32
        for cached in (*caches, self._constant, self._stacks):
            cached.cache_clear()
        for name in ("_experts", "_host_experts", "_inputs", "_rotations"):  # a load that fails may have made only some
            vars(self).get(name, {}).clear()
        self._attention.close()
        self._recurrences.close()
        self._framework.close()

    def embed(self, table: Tensor, scale: float) -> Array:
        x = self._projection((Linear(table),)).take(self._inputs.array("tokens", lambda step: step.tokens))
        x = x if scale == 1 else self._framework.cast(self._framework.cast(x, float32=True) * scale)
        for first, rows in added_embeddings(self._inputs.step.spans):
            x[first : first + len(rows)] += self._framework.to_device(rows)
        for first, rows in image_rows(self._inputs.step.spans):
            x[first : first + len(rows)] = self._framework.to_device(rows[:, : x.shape[1]])
        return x

    def add_picture_rows(self, x: Array, part: int) -> Array:
        for first, rows in image_rows(self._inputs.step.spans):
            x[first : first + len(rows)] += self._framework.to_device(rows[:, part * x.shape[1] :][:, : x.shape[1]])
        return x

    def look_up(self, table: Tensor, scale: float) -> Array:
        """Per-layer embeddings can be half of a model, so they stay in the host's memory."""
        return self._inputs.array(
            ("look up", table), lambda step: self._table(table).take(step.tokens) * np.float32(scale)
        )

    def positions(self, table: Tensor) -> Array:
        return self._projection((Linear(table),)).take(self._inputs.array("position rows", StepTables.position_rows))

    def read_rows(self, x: Array) -> Array:
        step = self._inputs.step
        return x if len(step.read) == step.rows else x[self._inputs.array("read", StepTables.read_indices)]

    def columns(self, x: Array, first: int, count: int) -> Array:
        return x[:, first : first + count]

    def concatenate(self, x: Array, y: Array, heads: int) -> Array:
        rows = x.shape[0]
        return self._xp.concatenate([each.reshape(rows, heads, -1) for each in (x, y)], 2).reshape(rows, -1)

    def add(self, x: Array, y: Array | None) -> Array:
        return x if y is None else x + y

    def scale(self, x: Array, factor: float | Tensor) -> Array:
        return x * (self._vector(factor) if isinstance(factor, Tensor) else factor)

    def soft_cap(self, x: Array, cap: float) -> Array:
        capped = cap * self._xp.tanh(self._framework.cast(x, float32=True) / cap)
        return self._framework.cast(capped, float32=x.dtype == capped.dtype)

    def clip(self, x: Array, bounds: Bounds) -> Array:
        return self._xp.clip(x, self._vector(bounds.low), self._vector(bounds.high))

    def activate(self, x: Array, activation: Activation) -> Array:
        return self._framework.gated(None, x, activation)

    def gate(self, x: Array, gate: Array, activation: Activation | None) -> Array:
        if gate.shape[1] in (1, x.shape[1]):
            return self._framework.gated(x, gate, activation)
        runs = x.reshape(-1, x.shape[1] // gate.shape[1])
        return self._framework.gated(runs, gate.reshape(-1, 1), activation).reshape(x.shape)

    def grown(self, x: Array, rope: Rope) -> Array:
        return x * self._framework.cast(self._rope_table(rope.growth_alone())[:, :1])

    def norm(self, x: Array, norm: Norm | None) -> Array:
        if not norm:
            return x
        weight = self._vector(norm.weight)
        if norm.bias:
            return self._framework.layer_norm(x, weight, self._vector(norm.bias), norm.epsilon)
        runs = x.reshape(-1, norm.group) if norm.group else x
        if (by_adapter := self._updates.norms.get(norm.weight)) is not None:
            weight = by_adapter[self._adapters(len(x))[:, 0]]
        elif weight.shape[0] == runs.shape[-1]:
            return self._framework.rms_norm(runs, weight, norm.epsilon).reshape(x.shape)
        return self._framework.rms_norm(runs, None, norm.epsilon).reshape(x.shape) * weight

    def project(self, x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
        results: dict[Linear, Array] = {}
        for alike, projection in self._stacks(tuple(linears)):
            results |= zip(alike, projection(x), strict=True)
        return [self._adapted(results[linear], x, linear) for linear in linears]

    def linear(self, x: Array, linear: Linear, residual: Array | None) -> Array:
        ((_, projection),) = self._stacks((linear,))
        return self._adapted(projection(x, residual, float32=linear in self._precise)[0], x, linear)

    def head_linear(self, x: Array, weight: Tensor, heads: int) -> Array:
        return self._head_linear(weight, heads)(x)

    def mlp(self, x: Array, mlp: Mlp, residual: Array | None) -> Array:
        gate, up = self.project(x, [mlp.gate, mlp.up]) if mlp.gate else (self.linear(x, mlp.up, None), None)
        return self.linear(self._framework.gated(up, gate, mlp.activation, mlp.clamp), mlp.down, residual)

    def experts(self, x: Array, logits: Array, experts: Experts, residual: Array | None) -> Array:
        if on_host := self._host_experts.get(id(experts)):
            return self._experts_on_host(x, logits, experts, on_host, residual)
        if id(experts) not in self._experts:
            self._experts[id(experts)] = self._framework.load_experts(experts.experts)
        return self._experts[id(experts)](x, *self._choose(logits, experts), residual)

    def attention(self, query: Array, key: Array | None, value: Array | None, heads: Heads, layer: int) -> Array:
        rows = query.shape[0]
        query = self._rotated(self.norm(query.reshape(rows, heads.count, -1), heads.query_norm), heads.rope)
        if key is not None:
            key = self._rotated(self.norm(key.reshape(rows, heads.kv_count, -1), heads.key_norm), key_rope(heads))
        if value is not None:
            value = self.norm(value.reshape(rows, heads.kv_count, -1), heads.value_norm)
        sinks = self._vector(heads.sinks) if heads.sinks else None
        return self._attention(query, key, value, sinks, heads, layer)

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        return self._recurrences.convolve(x, convolution, layer)

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array:
        return self._recurrences.delta_rule(qkv, beta, step, scan, layer)

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array:
        return self._recurrences.state_space(xbc, step, scan, layer)

    def _result(self, step: StepTables) -> Array:
        """What `forward` returns, on the device, perhaps with more rows after it."""
        return self._run(StepInputs(step, self._framework.to_device))

    def _run(self, inputs: StepInputs) -> Array:
        self._inputs, self._rotations = inputs, dict[Hashable, Array]()
        self._adapters: Callable[[int], Array] = self._step_adapters
        self._attention.begin(inputs)
        self._recurrences.begin(inputs)
        given = inputs.get("hidden", lambda step, to_device: None if step.hidden is None else to_device(step.hidden))
        return forward(self, self._model, self._layers, given)

    def _head(self, rows: Array, adapters: Sequence[int | None]) -> Array:
        self._adapters = lambda count: self._framework.to_device(_numbers(adapters or [None] * count))
        return head(self, self._model, rows)

    def _sample(self, spans: Sequence[Span], hidden: Floats | None) -> list[SpanResult]:
        step, requests = StepTables(spans, hidden, self._limits), list(row_requests(spans))
        adapters, read = read_row_adapters(spans), list[DeviceRow]()
        with self._framework.computing():
            rows = self._result(step)
            for start in range(0, len(requests), LOGIT_ROWS):
                part = slice(start, min(start + LOGIT_ROWS, len(requests)))
                read += read_logits(self._framework, self._head(rows[part], adapters[part]), requests[part])
            if not requests:  # a step must end here, or its errors and its time would count as the next one's
                self._framework.to_host(rows[:1])
        return results_of(spans, iter(read))

    def _stacks_of(self, linears: tuple[Linear, ...]) -> list[tuple[list[Linear], Projection]]:
        """The linears by their kind. A tied head gets the projection that the embedding has."""
        kinds: dict[Hashable, list[Linear]] = {}
        for linear in dict.fromkeys(linears):
            kinds.setdefault(self._framework.kind_of(linear.weight), []).append(linear)
        plain = (tuple(Linear(each.weight, each.bias) for each in alike) for alike in kinds.values())
        return list(zip(kinds.values(), map(self._projection, plain), strict=True))

    def _adapted(self, result: Array, x: Array, linear: Linear) -> Array:
        updates = self._updates.linears.get(linear.weight)
        return result + updates(x, self._adapters(len(x))) if updates else result

    def _step_adapters(self, rows: int) -> Array:
        """A linear gets all of a step's rows, or only those that are read."""
        if rows >= self._inputs.step.rows:
            return self._inputs.array("adapters", lambda step: _numbers(row_adapters(step.spans)))
        return self._inputs.array("read adapters", lambda step: _numbers(read_row_adapters(step.spans) or [None]))

    def _choose(self, logits: Array, experts: Experts) -> tuple[Array, Array]:
        logits = self._framework.cast(logits, float32=True)
        return choose_experts(self._framework.routing, logits, experts.routing, len(experts.experts), self._float32)

    def _experts_on_host(
        self, x: Array, logits: Array, experts: Experts, on_host: HostExperts, residual: Array | None
    ) -> Array:
        both = self._xp.concatenate([self._framework.cast(each, float32=True) for each in (x, logits)], 1)
        result = self._on_host(both, lambda rows: on_host.compute(*np.hsplit(rows, [x.shape[1]])), x)
        return self.add(result, residual)

    def _on_host(self, x: Array, function: Callable[[Floats], Floats], like: Array) -> Array:
        """Wait for x, and apply a function to it on the host. The result has the shape of `like`."""
        return self._framework.to_device(function(self._framework.to_host(x)))

    def _rotated(self, x: Array, rope: Rope | None) -> Array:
        if not rope:
            return x
        in_picture = rope.axes and any(span.coordinates is not None for span in self._inputs.step.spans)
        if rope.scale == 1 and not (rope.growth or in_picture):
            positions = self._inputs.array("positions", lambda step: step.positions)
            if (rotated := self._framework.rotated(x, positions, rope.frequencies)) is not None:
                return rotated
        xp, half, size = self._xp, len(rope.frequencies), x.shape[2]
        if (rope, size) not in self._rotations:  # factors for a head, and for that head with its halves swapped
            table = self._framework.cast(self._rope_table(rope))[:, None]
            cos, sin = table[:, :, :half], table[:, :, half:]
            zeros = xp.broadcast_to(xp.zeros_like(cos[:, :, :1]), (len(x), 1, size - 2 * half))
            self._rotations[rope, size] = (
                xp.concatenate([cos, cos, zeros + 1], 2),
                xp.concatenate([-sin, sin, zeros], 2),
            )
        cos, sin = self._rotations[rope, size]
        rest = [x[:, :, 2 * half :]] if size > 2 * half else []
        return x * cos + xp.concatenate([x[:, :, half : 2 * half], x[:, :, :half], *rest], 2) * sin

    def _rope_table(self, rope: Rope) -> Array:
        """`Rope.at` for each row, computed on the device: float32 of [rows, cosines and then sines]."""
        if rope not in self._rotations:
            if rope.axes:
                places = self._inputs.array("coordinates", lambda step: rope_coordinates(step.spans))
                places = places[:, self._constant(rope.axes, np.int32)]
            else:
                places = self._inputs.array("positions", lambda step: step.positions)[:, None]
            xp, scale = self._xp, rope.scale
            angles = self._framework.cast(places, float32=True) * self._constant(rope.frequencies, np.float32)
            if rope.growth:
                beta, period = rope.growth
                scale *= 1 + beta * xp.log1p(self._framework.cast(places // period, float32=True))
            self._rotations[rope] = xp.concatenate([xp.cos(angles) * scale, xp.sin(angles) * scale], 1)
        return self._rotations[rope]


def _numbers(adapters: Sequence[int | None]) -> Indices:
    return np.array([[0 if each is None else each + 1] for each in adapters], np.int32)
