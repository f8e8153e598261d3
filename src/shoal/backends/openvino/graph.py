"""The operators as the nodes of an OpenVINO graph. A stage fills the graph's named inputs for each step."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import openvino as ov
import openvino.opset15 as op
from openvino.utils.node_factory import NodeFactory

from shoal.backends.openvino.experts import routed
from shoal.backends.openvino.nodes import ACTIVATIONS, Node, activated, matrix, reshaped, sliced
from shoal.checkpoints.tensor import Tensor
from shoal.models.experts import Experts
from shoal.models.mixers import Heads
from shoal.models.primitives import Activation, Bounds, Linear, Mlp, Norm, Rope
from shoal.models.spec import ModelSpec

PAGE_TABLES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")


class Graph:
    """`Ops` that add nodes to a graph. Attention is paged, or else SDPA over past keys and values that are inputs.

    `rows` and `past` are static sizes, or -1 for dynamic ones. A `guarded` graph has a second output, `in_range`, which
    is false if a value has reached the end of float16's range.
    """

    def __init__(
        self, spec: ModelSpec, ropes: Sequence[Rope], *, paged: bool, guarded: bool, rows: int = -1, past: int = -1
    ) -> None:
        self._guarded, self._in_range = guarded, list[Node]()
        self._spec, self._ropes, self._paged, self._rows, self._past = spec, ropes, paged, rows, past
        self._inputs: dict[str, Node] = {}
        self._outputs: dict[str, Node] = {}
        self._head_shapes: dict[str, tuple[int, int]] = {}  # (key heads, size), by the name of a layer's cache

    def input(self, name: str, *shape: int, kind: Any = ov.Type.f32) -> Node:
        if name not in self._inputs:
            self._inputs[name] = op.parameter(ov.PartialShape(list(shape)), kind, name)
            self._inputs[name].output(0).set_names({name})
        return self._inputs[name]

    def finish(self, result: Node) -> Any:
        outputs = {"result": self._checked(result)} | self._outputs
        if self._guarded:
            outputs["in_range"] = op.reduce_logical_and(op.concat(self._in_range, 0), np.array([0]))
        model = ov.Model([op.result(node) for node in outputs.values()], list(self._inputs.values()))
        for port, name in zip(model.outputs, outputs, strict=True):
            port.add_names({name})
        model.set_rt_info(json.dumps(self._head_shapes), "heads")
        return model

    def embed(self, table: Tensor, scale: float) -> Node:
        return self.input("x", self._rows, table.columns)

    def positions(self, table: Tensor) -> Node:
        return self.input("positions", self._rows, table.columns)

    def columns(self, x: Node, first: int, count: int) -> Node:
        return sliced(x, 1, first, first + count)

    def add(self, x: Node, y: Node | None) -> Node:
        return x if y is None else op.add(x, y)

    def scale(self, x: Node, factor: float | Tensor) -> Node:
        return op.multiply(x, factor.dense() if isinstance(factor, Tensor) else np.float32(factor))

    def soft_cap(self, x: Node, cap: float) -> Node:
        return self.scale(op.tanh(self.scale(self._checked(x), 1 / cap)), cap)

    def clip(self, x: Node, bounds: Bounds) -> Node:
        return op.minimum(op.maximum(x, bounds.low.dense()), bounds.high.dense())

    def gate(self, x: Node, gate: Node, activation: Activation | None) -> Node:
        return op.multiply(ACTIVATIONS[activation](gate) if activation else gate, x)

    def norm(self, x: Node, norm: Norm | None) -> Node:
        if not norm:
            return x
        x, last, weight = self._checked(x), np.array([-1]), norm.weight.dense()
        if norm.bias:
            return op.add(op.multiply(op.mvn(x, last, True, norm.epsilon, "inside_sqrt"), weight), norm.bias.dense())
        # In the form that OpenVINO fuses, and keeps from overflowing in 16 bits.
        mean = op.reduce_mean(op.power(x, np.float32(2)), last, keep_dims=True)
        inverse = op.power(op.sqrt(op.add(mean, np.float32(norm.epsilon))), np.float32(-1))
        return op.multiply(weight, op.multiply(x, inverse))

    def project(self, x: Node, linears: Sequence[Linear]) -> Sequence[Node]:
        weights = [linear.weight for linear in linears]
        if len({weight.format for weight in weights}) > 1:
            return [self.linear(x, linear, None) for linear in linears]
        stacked = op.matmul(x, matrix(weights), False, True)
        parts = op.variadic_split(stacked, np.int64(1), np.array([weight.rows for weight in weights])).outputs()
        return [_biased(part, linear) for part, linear in zip(parts, linears, strict=True)]

    def linear(self, x: Node, linear: Linear, residual: Node | None) -> Node:
        return self.add(_biased(op.matmul(x, matrix([linear.weight]), False, True), linear), residual)

    def attention(self, query: Node, key: Node, value: Node, heads: Heads, layer: int) -> Node:
        query_rope, key_rope = ropes_of(heads)
        query = self.norm(reshaped(query, 0, heads.count, heads.size), heads.query_norm)
        key = self.norm(reshaped(key, 0, heads.kv_count, heads.size), heads.key_norm)
        value = self.norm(reshaped(value, 0, heads.kv_count, heads.size), heads.value_norm)
        query, key = self._rotated(query, query_rope, heads.size), self._rotated(key, key_rope, heads.size)
        attend = self._paged_attention if self._paged else self._masked_attention
        return reshaped(attend(query, key, value, heads, layer), 0, heads.count * heads.size)

    def mlp(self, x: Node, mlp: Mlp, residual: Node | None) -> Node:
        up, gate = self.linear(x, mlp.up, None), self.linear(x, mlp.gate, None) if mlp.gate else None
        return self.linear(activated(up, gate, mlp), mlp.down, residual)

    def experts(self, x: Node, logits: Node, experts: Experts, residual: Node | None) -> Node:
        return self.add(routed(x, logits, experts), residual)

    def _refused(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("`prepare` refuses a model that needs this operator")

    look_up = concatenate = head_linear = convolve = delta_rule = state_space = _refused

    def read_rows(self, x: Node) -> Node:
        return op.gather(self._checked(x), self.input("read", -1, kind=ov.Type.i32), np.int64(0)) if self._paged else x

    def _checked(self, x: Node) -> Node:
        """For where an overflow could vanish: a norm or a cap makes any value small, and unread rows leave only KV."""
        if self._guarded:
            is_small = op.less(op.abs(x), np.float32(np.finfo(np.float16).max))  # false for NaN too
            self._in_range.append(op.reduce_logical_and(reshaped(is_small, -1), np.array([0]), keep_dims=True))
        return x

    def _rotated(self, x: Node, rope: Rope | None, head_size: int) -> Node:
        if not rope:
            return x
        half, rope_index = len(rope.frequencies), self._ropes.index(rope)
        cos, sin = (self.input(f"{name}.{rope_index}", self._rows, 1, half) for name in ("cos", "sin"))
        sizes = [size for size in (half, half, head_size - 2 * half) if size]
        first, second, *rest = op.variadic_split(x, np.int64(2), np.array(sizes)).outputs()
        rotated_first = op.subtract(op.multiply(first, cos), op.multiply(second, sin))
        return op.concat([rotated_first, op.add(op.multiply(second, cos), op.multiply(first, sin)), *rest], 2)

    def _paged_attention(self, query: Node, key: Node, value: Node, heads: Heads, layer: int) -> Node:
        def unused(kind: type, *shape: int) -> Node:
            return op.constant(np.zeros(shape, kind))

        integer, self._head_shapes[f"key_cache.{layer}"] = np.int32, (heads.kv_count, heads.size)
        inputs = [
            reshaped(query, 0, heads.count * heads.size),
            *(reshaped(x, 0, heads.kv_count * heads.size) for x in (key, value)),
            *(self.input(f"{name}_cache.{layer}", -1, -1, -1, -1, kind=ov.Type.dynamic) for name in ("key", "value")),
            *(self.input(name, -1, kind=ov.Type.i32) for name in PAGE_TABLES),
            op.constant(np.float32(heads.scale)),
            op.constant(integer(heads.window or 0)),
            unused(np.float32, 0),  # ALiBi
            self.input("max_context_len", kind=ov.Type.i32),
            *(unused(integer, 0) for _ in range(3)),  # scores, and the rotation of cached keys
            *(unused(np.float32, 0) for _ in range(2)),  # more for that rotation, and sparse attention
            *(unused(integer) for _ in range(2)),
            _sinks(heads) or unused(np.float32, 0, 0, 0, 0),
            unused(integer),  # eviction
            *(unused(integer, 0) for _ in range(4)),  # more for eviction, and token types
            unused(np.uint8, 0),  # a bias between queries
            unused(integer, 0),
        ]
        return ov.op._PagedAttentionExtension([each.output(0) for each in inputs]).output(0)

    def _masked_attention(self, query: Node, key: Node, value: Node, heads: Heads, layer: int) -> Node:
        length = self._rows
        if self._spec.causal:
            self._outputs |= {f"key.{layer}": key, f"value.{layer}": value}
            shape, length = (self._past, heads.kv_count, heads.size), self._past + self._rows
            key = op.concat([self.input(f"past_key.{layer}", *shape), key], 0)
            value = op.concat([self.input(f"past_value.{layer}", *shape), value], 0)
        if heads.kv_count < heads.count:
            kv_head_of_query = np.arange(heads.count) // (heads.count // heads.kv_count)
            key, value = (op.gather(x, kv_head_of_query, np.int64(1)) for x in (key, value))
        order = np.array([0, 2, 1, 3])
        query, key, value = (op.transpose(op.unsqueeze(x, np.int64(0)), order) for x in (query, key, value))
        # Only static shapes need a mask for padding, and a decoder that isn't paged always has static shapes.
        name = f"mask.{heads.window or 0}"
        mask = self.input(name, self._rows, length) if self._rows > 0 else op.constant(np.float32(0))
        inputs = [query, key, value, mask, op.constant(np.float32(heads.scale)), *filter(None, [_sinks(heads)])]
        attended = NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})
        return op.squeeze(op.transpose(attended, order), np.int64(0))


def ropes_of(heads: Heads) -> tuple[Rope | None, Rope | None]:
    """Of the queries, and of the keys."""
    return heads.rope, heads.rope and replace(heads.rope, growth=None)


def restore_head_shapes(model: Any) -> bool:
    """Tell paged attention the shape of its heads, which a saved graph loses. Returns whether the graph has any."""
    shapes = json.loads(model.get_rt_info("heads").astype(str))
    nodes = [node for node in model.get_ops() if node.get_type_name() == "PagedAttentionExtension"]
    for node in nodes:
        heads, size = shapes[node.input_value(3).any_name]
        for kind in "kv":
            node.get_rt_info()[f"num_{kind}_heads"], node.get_rt_info()[f"{kind}_head_size"] = heads, size
    return bool(nodes)


def _sinks(heads: Heads) -> Node | None:
    return op.constant(heads.sinks.dense().reshape(1, -1, 1, 1)) if heads.sinks else None


def _biased(x: Node, linear: Linear) -> Node:
    return op.add(x, linear.bias.dense()[None]) if linear.bias else x
