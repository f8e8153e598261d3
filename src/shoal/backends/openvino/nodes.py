"""Nodes that several operators are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray
from openvino.utils.node_factory import NodeFactory

from shoal.backends.common import affine
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Activation, Mlp

Node = Any
Rows = slice | NDArray[np.intp]

_AS_STORED = slice(None)

ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "sigmoid": lambda x: op.sigmoid(x),
    "relu2": lambda x: op.power(op.relu(x), np.float32(2)),
    "silu": lambda x: NodeFactory("opset4").create(
        "Swish", [x]
    ),  # `op.swish` adds a beta, which keeps experts from fusing
    "quick_gelu": lambda x: op.swish(x, np.float32(1.702)),
    "gelu": lambda x: op.gelu(x, "ERF"),
    "gelu_tanh": lambda x: op.gelu(x, "TANH"),
}


def activated(up: Node, gate: Node | None, mlp: Mlp) -> Node:
    """What an MLP's down projection takes."""
    activation = ACTIVATIONS[mlp.activation]
    if gate is None:
        return activation(up)
    if not mlp.clamp:
        return op.multiply(activation(gate), up)
    up = op.add(op.clamp(up, -mlp.clamp, mlp.clamp), np.float32(1))
    return op.multiply(up, activation(op.minimum(gate, np.float32(mlp.clamp))))


def reshaped(x: Node, *shape: int) -> Node:
    return op.reshape(x, np.array(shape), special_zero=True)


def sliced(x: Node, axis: int, first: int, stop: int, step: int = 1) -> Node:
    return op.slice(x, *(np.array([each]) for each in (first, stop, step, axis)))


def matrix(weights: Sequence[Tensor], experts: int | None = None, order: Rows = _AS_STORED) -> Node:
    """Stored weights and their decompression, in the pattern that devices fuse into the matmul.

    Their rows are stacked, put in `order`, and with `experts` divided among so many matrices.
    """
    rows, columns, format = sum(weight.rows for weight in weights), weights[0].columns, weights[0].format
    lines = (experts, rows // experts) if experts else (rows,)
    if format in FLOAT_FORMATS:
        stored = np.concatenate([weight.read_all() for weight in weights])[order]
        return op.convert(_constant(stored, getattr(ov.Type, format.lower()), *lines, columns), ov.Type.f32)
    stacked = affine.stacked([affine.representable(weight) for weight in weights])
    kind, groups, scales = ov.Type.u4 if stacked.bits == 4 else ov.Type.u8, columns // affine.GROUP, stacked.scales
    if stacked.zero is None:
        # scale x (code - zero) can't give a bias alone, so a group with no scale gets one, and codes of 0.
        stacked.codes.reshape(rows, groups, -1)[scales == 0] = 0
        scales = np.where(scales == 0, np.float32(1), scales)
        zeros = op.constant((-stacked.biases / scales)[order].reshape(*lines, groups, 1))
    else:
        zeros = op.convert(ov.op.Constant(kind, ov.Shape([]), [stacked.zero]), ov.Type.f32)
    codes = op.convert(_constant(stacked.codes[order], kind, *lines, groups, affine.GROUP), ov.Type.f32)
    values = op.multiply(op.subtract(codes, zeros), op.constant(scales[order].reshape(*lines, groups, 1)))
    return reshaped(values, *lines, columns)


def _constant(data: Any, kind: Any, *shape: int) -> Node:
    tensor = ov.Tensor(kind, ov.Shape(list(shape)))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return ov.op.Constant(tensor, shared_memory=False)
