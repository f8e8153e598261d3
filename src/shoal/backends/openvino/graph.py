"""The operators as the nodes of an OpenVINO graph. A stage fills the graph's named inputs for each step."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray
from openvino.utils.node_factory import NodeFactory

from shoal.backends.common.routing import RoutingOps, choose_experts
from shoal.backends.common.step_tables import key_rope
from shoal.backends.common.weight_formats import GROUP, stack_affine
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation, Bounds, Experts, Heads, Linear, Mlp, Norm, Rope
from shoal.models.spec import ModelSpec

PAGE_TABLES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")

Node = Any
Rows = slice | NDArray[np.intp]

_LAST = np.int64(-1)  # as an axis
_AS_STORED = slice(None)

_ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "sigmoid": lambda x: op.sigmoid(x),
    "relu2": lambda x: op.power(op.relu(x), np.float32(2)),
    # `op.swish` would add a beta, which keeps experts from fusing.
    "silu": lambda x: NodeFactory("opset4").create("Swish", [x]),
    "quick_gelu": lambda x: op.swish(x, np.float32(1.702)),
    "softplus": lambda x: op.softplus(x),
    "gelu": lambda x: op.gelu(x, "ERF"),
    "gelu_tanh": lambda x: op.gelu(x, "TANH"),
}


class Graph:
    """`Ops` that add nodes to a graph. Attention is paged, or else SDPA over past keys and values that are inputs.

    `rows` and `past` are static sizes, or -1 for dynamic ones. A `guarded` graph has a second output, `in_range`, which
    is false if a value has reached the end of float16's range.
    """

    attends_read_rows = False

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
        return _sliced(x, 1, first, first + count)

    def add(self, x: Node, y: Node | None) -> Node:
        return x if y is None else op.add(x, y)

    def scale(self, x: Node, factor: float | Tensor) -> Node:
        return op.multiply(x, factor.dense() if isinstance(factor, Tensor) else np.float32(factor))

    def soft_cap(self, x: Node, cap: float) -> Node:
        return self.scale(op.tanh(self.scale(self._checked(x), 1 / cap)), cap)

    def clip(self, x: Node, bounds: Bounds) -> Node:
        return op.minimum(op.maximum(x, bounds.low.dense()), bounds.high.dense())

    def activate(self, x: Node, activation: Activation) -> Node:
        return _ACTIVATIONS[activation](x)

    def gate(self, x: Node, gate: Node, activation: Activation | None) -> Node:
        return op.multiply(_ACTIVATIONS[activation](gate) if activation else gate, x)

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
        stacked = op.matmul(x, _matrix(weights), False, True)
        parts = op.variadic_split(stacked, np.int64(1), np.array([weight.rows for weight in weights])).outputs()
        return [_biased(part, linear) for part, linear in zip(parts, linears, strict=True)]

    def linear(self, x: Node, linear: Linear, residual: Node | None) -> Node:
        return self.add(_biased(op.matmul(x, _matrix([linear.weight]), False, True), linear), residual)

    def attention(self, query: Node, key: Node, value: Node, heads: Heads, layer: int) -> Node:
        query = self.norm(_reshaped(query, 0, heads.count, heads.size), heads.query_norm)
        key = self.norm(_reshaped(key, 0, heads.kv_count, heads.size), heads.key_norm)
        value = self.norm(_reshaped(value, 0, heads.kv_count, heads.size), heads.value_norm)
        query, key = self._rotated(query, heads.rope, heads.size), self._rotated(key, key_rope(heads), heads.size)
        attend = self._paged_attention if self._paged else self._masked_attention
        return _reshaped(attend(query, key, value, heads, layer), 0, heads.count * heads.size)

    def mlp(self, x: Node, mlp: Mlp, residual: Node | None) -> Node:
        up, gate = self.linear(x, mlp.up, None), self.linear(x, mlp.gate, None) if mlp.gate else None
        return self.linear(_activated(up, gate, mlp), mlp.down, residual)

    def experts(self, x: Node, logits: Node, experts: Experts, residual: Node | None) -> Node:
        return self.add(_routed(x, logits, experts), residual)

    def _refused(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("`requirements` refuses a model that needs this operator")

    look_up = add_picture_rows = grown = concatenate = head_linear = convolve = delta_rule = state_space = _refused

    def read_rows(self, x: Node) -> Node:
        return op.gather(self._checked(x), self.input("read", -1, kind=ov.Type.i32), np.int64(0)) if self._paged else x

    def _checked(self, x: Node) -> Node:
        """Check `x` for overflow before the evidence is lost: norms and caps hide it, and unread rows are dropped."""
        if self._guarded:
            is_small = op.less(op.abs(x), np.float32(np.finfo(np.float16).max))  # false for NaN too
            self._in_range.append(op.reduce_logical_and(_reshaped(is_small, -1), np.array([0]), keep_dims=True))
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
            _reshaped(query, 0, heads.count * heads.size),
            *(_reshaped(x, 0, heads.kv_count * heads.size) for x in (key, value)),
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


def _routed(x: Node, logits: Node, experts: Experts) -> Node:
    """A mixture of experts, written as if every expert took every token and those not chosen had a weight of 0.

    OpenVINO recognises this pattern, node for node, and replaces it with matmuls that read only the chosen experts.
    """
    count, mlp = len(experts.experts), experts.experts[0]
    width, inner = mlp.up.weight.columns, mlp.up.weight.rows

    def project(x: Node, *names: str) -> Node:
        """Apply each expert's named projections. With several names, their outputs alternate."""
        linears: list[Linear] = [getattr(each, name) for each in experts.experts for name in names]
        order = np.arange(len(linears) * linears[0].weight.rows).reshape(count, len(names), -1).swapaxes(1, 2).ravel()
        result = op.matmul(x, _matrix([linear.weight for linear in linears], count, order), False, True)
        biases = [linear.bias.dense().ravel() for linear in linears if linear.bias]
        return op.add(result, np.concatenate(biases)[order].reshape(count, 1, -1)) if biases else result

    # The pattern must start with a reshape, but OpenVINO drops one that does nothing. So this one undoes a gather.
    halves = op.gather(x, np.arange(width).reshape(2, -1), np.int64(1))
    copies = _reshaped(op.tile(_reshaped(halves, -1, width), np.array([count, 1])), count, -1, width)
    if mlp.gate and mlp.clamp and mlp.gate.weight.format == mlp.up.weight.format:
        both = project(copies, "up", "gate")
        up, gate = _sliced(both, 2, 0, 2 * inner, 2), _sliced(both, 2, 1, 2 * inner, 2)
    else:
        up, gate = project(copies, "up"), project(copies, "gate") if mlp.gate else None
    results = _reshaped(project(_activated(up, gate, mlp), "down"), count, 1, -1, width)
    chosen, weights = choose_experts(
        _ROUTING, logits, experts.routing, count, lambda tensor: op.constant(tensor.dense())
    )
    every = op.scatter_elements_update(op.broadcast(np.float32(0), op.shape_of(logits)), chosen, weights, np.int64(1))
    shares = op.unsqueeze(_reshaped(op.transpose(every, np.array([1, 0])), count, 1, -1), _LAST)
    return _reshaped(op.reduce_sum(op.multiply(results, shares), np.array([0])), -1, width)


def _keep_groups(x: Node, kept: Node, groups: int) -> Node:
    penalties = op.one_hot(kept, groups, np.float32(0), np.float32(-1e4), -1)  # they must fit in float16
    return op.add(x, op.unsqueeze(op.reduce_max(penalties, np.int64(1)), _LAST))


_ROUTING = RoutingOps(
    scalar=lambda value: op.constant(np.float32(value)),
    sigmoid=op.sigmoid,
    softmax=lambda x: op.softmax(x, 1),
    top=lambda x, count: op.topk(x, np.int64(count), -1, "max", "value", "i32", stable=True).output(1),
    take=lambda x, indices: op.gather_elements(x, indices, -1),
    look_up=lambda values, indices: op.gather(values, indices, np.int64(0)),
    sum=lambda x: op.reduce_sum(x, _LAST, True),
    reshape=lambda x, shape: _reshaped(x, 0, *shape),
    keep_groups=_keep_groups,
)


def _activated(up: Node, gate: Node | None, mlp: Mlp) -> Node:
    """The input of an MLP's down projection."""
    activation = _ACTIVATIONS[mlp.activation]
    if gate is None:
        return activation(up)
    if not mlp.clamp:
        return op.multiply(activation(gate), up)
    up = op.add(op.clamp(up, -mlp.clamp, mlp.clamp), np.float32(1))
    return op.multiply(up, activation(op.minimum(gate, np.float32(mlp.clamp))))


def _reshaped(x: Node, *shape: int) -> Node:
    return op.reshape(x, np.array(shape), special_zero=True)


def _sliced(x: Node, axis: int, first: int, stop: int, step: int = 1) -> Node:
    return op.slice(x, *(np.array([each]) for each in (first, stop, step, axis)))


def _matrix(weights: Sequence[Tensor], experts: int | None = None, order: Rows = _AS_STORED) -> Node:
    """Stored weights and their decompression, in the pattern that devices fuse into the matmul.

    The rows are stacked and put in `order`. With `experts`, they are then divided into that many matrices.
    """
    rows, columns, format = sum(weight.rows for weight in weights), weights[0].columns, weights[0].format
    lines = (experts, rows // experts) if experts else (rows,)
    if format in FLOAT_FORMATS:
        stored = np.concatenate([weight.read_all() for weight in weights])[order]
        return op.convert(_constant(stored, getattr(ov.Type, format.lower()), *lines, columns), ov.Type.f32)
    stacked = stack_affine(weights)
    kind, groups, scales = ov.Type.u4 if stacked.kind.bits == 4 else ov.Type.u8, columns // GROUP, stacked.scales
    if stacked.kind.zero is None:
        # scale x (code - zero) can't express a bias with a scale of 0. Such a group gets a scale of 1 and codes of 0.
        stacked.codes.reshape(rows, groups, -1)[scales == 0] = 0
        scales = np.where(scales == 0, np.float32(1), scales)
        zeros = op.constant((-stacked.biases / scales)[order].reshape(*lines, groups, 1))
    else:
        zeros = op.convert(ov.op.Constant(kind, ov.Shape([]), [stacked.kind.zero]), ov.Type.f32)
    codes = op.convert(_constant(stacked.codes[order], kind, *lines, groups, GROUP), ov.Type.f32)
    values = op.multiply(op.subtract(codes, zeros), op.constant(scales[order].reshape(*lines, groups, 1)))
    return _reshaped(values, *lines, columns)


def _constant(data: Any, kind: Any, *shape: int) -> Node:
    tensor = ov.Tensor(kind, ov.Shape(list(shape)))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return ov.op.Constant(tensor, shared_memory=False)
