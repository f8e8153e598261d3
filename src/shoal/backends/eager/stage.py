"""The stage of an eager framework, with the operators that keep no state between steps."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise

import numpy as np

from shoal.backends.common.routing import NUMPY_ROUTING, choose_experts
from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import HostTable, StepLimits, StepTables, key_rope, warm_up
from shoal.backends.contract import Span, Stage
from shoal.backends.eager.attention import GatheredAttention
from shoal.backends.eager.framework import Array, Framework, StepInputs, ToDevice
from shoal.backends.eager.recurrent import Recurrences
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
        attention: GatheredAttention | None = None,
    ) -> None:
        self._model, self._layers, self._limits = model, layers, StepLimits(model, layers, capacity)
        self.layout = self._limits.layout
        self._framework, self._xp = framework, framework.xp
        self._attention = attention or GatheredAttention(framework, self.layout, causal=model.spec.causal)
        self._recurrences = Recurrences(framework, self.layout)
        self._table, self._matmul, self._on_host = cache(HostTable), cache(framework.load_matmul), cache(Tensor.dense)
        self._vector = cache(lambda tensor: framework.to_device(tensor.dense().ravel()))
        self._is_loaded = False
        warm_up(self, model, layers)
        self._is_loaded = True

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        step = StepTables(spans, hidden, self._limits)
        with self._framework.computing():
            return self._framework.to_host(self._run(StepInputs(step, self._framework.to_device)))[: step.result_rows]

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        with self._framework.computing():
            return self._framework.to_host(head(self, self._model, self._framework.to_device(rows)))

    def close(self) -> None:
        for cached in (self._table, self._matmul, self._on_host, self._vector):
            cached.cache_clear()
        self._inputs.clear()
        self._attention.close()
        self._recurrences.close()
        self._framework.close()

    def embed(self, table: Tensor, scale: float) -> Array:
        return self._inputs.array(("embed", table), lambda step: step.embed(self._table(table), scale))

    def look_up(self, table: Tensor, scale: float) -> Array:
        return self._inputs.array(
            ("look up", table), lambda step: self._table(table).take(step.tokens) * np.float32(scale)
        )

    def positions(self, table: Tensor) -> Array:
        return self._inputs.array("positions", lambda step: self._table(table).take(step.position_rows()))

    def read_rows(self, x: Array) -> Array:
        return x[self._inputs.array("read", StepTables.read_indices)]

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
        return self._framework.cast(cap * self._xp.tanh(self._framework.cast(x, float32=True) / cap))

    def clip(self, x: Array, bounds: Bounds) -> Array:
        return self._xp.clip(x, self._vector(bounds.low), self._vector(bounds.high))

    def gate(self, x: Array, gate: Array, activation: Activation | None) -> Array:
        return x * (self._framework.activate(gate, activation) if activation else gate)

    def norm(self, x: Array, norm: Norm | None) -> Array:
        if not norm:
            return x
        weight = self._vector(norm.weight)
        if norm.bias:
            return self._framework.layer_norm(x, weight, self._vector(norm.bias), norm.epsilon)
        runs = x.reshape(-1, norm.group) if norm.group else x
        if weight.shape[0] == runs.shape[-1]:
            return self._framework.rms_norm(runs, weight, norm.epsilon).reshape(x.shape)
        return self._framework.rms_norm(runs, None, norm.epsilon).reshape(x.shape) * weight

    def project(self, x: Array, linears: Sequence[Linear]) -> Sequence[Array]:
        results: dict[Linear, Array] = {}
        for format in dict.fromkeys(linear.weight.format for linear in linears):
            alike = [linear for linear in linears if linear.weight.format == format]
            whole = self._matmul(tuple(linear.weight for linear in alike))(x)
            ends = pairwise(accumulate((linear.weight.rows for linear in alike), initial=0))
            results |= {each: self._biased(whole[:, a:b], each) for (a, b), each in zip(ends, alike, strict=True)}
        return [results[linear] for linear in linears]

    def linear(self, x: Array, linear: Linear, residual: Array | None) -> Array:
        return self.add(self._biased(self._matmul((linear.weight,))(x), linear), residual)

    def head_linear(self, x: Array, weight: Tensor, heads: int) -> Array:
        rows, matrices = x.shape[0], self._vector(weight).reshape(heads, -1, weight.columns).swapaxes(1, 2)
        return (x.reshape(rows, heads, -1).swapaxes(0, 1) @ matrices).swapaxes(0, 1).reshape(rows, -1)

    def mlp(self, x: Array, mlp: Mlp, residual: Array | None) -> Array:
        gate, up = self.project(x, [mlp.gate, mlp.up]) if mlp.gate else (None, self.linear(x, mlp.up, None))
        return self.linear(self._activated(up, gate, mlp), mlp.down, residual)

    def experts(self, x: Array, logits: Array, experts: Experts, residual: Array | None) -> Array:
        to_device, to_host = self._framework.to_device, self._framework.to_host
        if not self._is_loaded:  # the warm-up step loads every expert, and not only those that its token chooses
            for expert in experts.experts:
                to_host(self.mlp(x, expert, None))
        with np.errstate(invalid="ignore"):  # a row of NaN gets weights of NaN
            chosen, weights = choose_experts(
                NUMPY_ROUTING, to_host(logits), experts.routing, len(experts.experts), self._on_host
            )
        order = np.argsort(chosen, axis=None, kind="stable")
        used, counts = np.unique(chosen, return_counts=True)
        ordered = x[to_device(order // chosen.shape[1])]
        ranges = zip(used.tolist(), pairwise([0, *counts.cumsum().tolist()]), strict=True)
        results = [self.mlp(ordered[a:b], experts.experts[each], None) for each, (a, b) in ranges]
        by_row = self._xp.concatenate(results, 0)[to_device(np.argsort(order).reshape(chosen.shape))]
        return self.add((by_row * to_device(weights[:, :, None])).sum(1), residual)

    def attention(self, query: Array, key: Array | None, value: Array | None, heads: Heads, layer: int) -> Array:
        rows = query.shape[0]
        query = self._rotated(self.norm(query.reshape(rows, heads.count, -1), heads.query_norm), heads.rope)
        if key is not None:
            key = self._rotated(self.norm(key.reshape(rows, heads.kv_count, -1), heads.key_norm), key_rope(heads))
        if value is not None:
            value = self.norm(value.reshape(rows, heads.kv_count, -1), heads.value_norm)
        sinks = self._vector(heads.sinks) if heads.sinks else None
        return self._attention(query, key, value, sinks, heads, layer).reshape(rows, -1)

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        return self._recurrences.convolve(x, convolution, layer)

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array:
        return self._recurrences.delta_rule(qkv, beta, step, scan, layer)

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array:
        return self._recurrences.state_space(xbc, step, scan, layer)

    def _run(self, inputs: StepInputs) -> Array:
        self._inputs = inputs
        self._attention.begin(inputs)
        self._recurrences.begin(inputs)
        given = inputs.get("hidden", lambda step, to_device: None if step.hidden is None else to_device(step.hidden))
        return forward(self, self._model, self._layers, given)

    def _activated(self, up: Array, gate: Array | None, mlp: Mlp) -> Array:
        if gate is None:
            return self._framework.activate(up, mlp.activation)
        if mlp.clamp:
            gate, up = self._xp.clip(gate, None, mlp.clamp), self._xp.clip(up, -mlp.clamp, mlp.clamp) + 1
        return self.gate(up, gate, mlp.activation)

    def _biased(self, x: Array, linear: Linear) -> Array:
        return x + self._vector(linear.bias) if linear.bias else x

    def _rotated(self, x: Array, rope: Rope | None) -> Array:
        if not rope:
            return x
        half, size = len(rope.frequencies), x.shape[2]
        cos, sin = self._inputs.get((rope, size), partial(_rotations, rope, size))
        rest = [x[:, :, 2 * half :]] if size > 2 * half else []
        return x * cos + self._xp.concatenate([x[:, :, half : 2 * half], x[:, :, :half], *rest], 2) * sin


def _rotations(rope: Rope, size: int, step: StepTables, to_device: ToDevice) -> tuple[Array, Array]:
    """RoPE as two factors: one for a head of `size` dimensions, and one for that head with its halves swapped."""
    cos, sin = step.rotations(rope)[:, None].transpose(2, 0, 1, 3)
    rest = np.zeros((len(cos), 1, size - 2 * len(rope.frequencies)), np.float32)
    return to_device(np.dstack([cos, cos, rest + 1])), to_device(np.dstack([-sin, sin, rest]))
