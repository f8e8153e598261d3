"""A mixture of experts as OpenVINO's nodes.

The graph says that every expert takes every token, and that those not chosen have a weight of 0. That is the form
which OpenVINO recognises, node for node, and replaces with products that read only the chosen experts.
"""

import numpy as np
import openvino.opset15 as op

from shoal.backends.openvino.nodes import Node, activated, matrix, reshaped, sliced
from shoal.models.experts import Experts, TopKRouting
from shoal.models.primitives import Linear

_LAST = np.int64(-1)


def routed(x: Node, logits: Node, experts: Experts) -> Node:
    count, mlp = len(experts.experts), experts.experts[0]
    width, inner = mlp.up.weight.columns, mlp.up.weight.rows

    def project(x: Node, *names: str) -> Node:
        """Several projections' outputs alternate."""
        linears: list[Linear] = [getattr(each, name) for each in experts.experts for name in names]
        order = np.arange(len(linears) * linears[0].weight.rows).reshape(count, len(names), -1).swapaxes(1, 2).ravel()
        result = op.matmul(x, matrix([linear.weight for linear in linears], count, order), False, True)
        biases = [linear.bias.dense().ravel() for linear in linears if linear.bias]
        return op.add(result, np.concatenate(biases)[order].reshape(count, 1, -1)) if biases else result

    # The form starts with a reshape, and OpenVINO first drops any that does nothing. This one undoes a gather.
    halves = op.gather(x, np.arange(width).reshape(2, -1), np.int64(1))
    copies = reshaped(op.tile(reshaped(halves, -1, width), np.array([count, 1])), count, -1, width)
    if mlp.gate and mlp.clamp and mlp.gate.weight.format == mlp.up.weight.format:
        both = project(copies, "up", "gate")
        up, gate = sliced(both, 2, 0, 2 * inner, 2), sliced(both, 2, 1, 2 * inner, 2)
    else:
        up, gate = project(copies, "up"), project(copies, "gate") if mlp.gate else None
    results = reshaped(project(activated(up, gate, mlp), "down"), count, 1, -1, width)
    chosen, weights = _choice(logits, experts.routing, count)
    every = op.scatter_elements_update(op.broadcast(np.float32(0), op.shape_of(logits)), chosen, weights, np.int64(1))
    shares = op.unsqueeze(reshaped(op.transpose(every, np.array([1, 0])), count, 1, -1), _LAST)
    return reshaped(op.reduce_sum(op.multiply(results, shares), np.array([0])), -1, width)


def _choice(logits: Node, routing: TopKRouting, count: int) -> tuple[Node, Node]:
    """The experts of each token and their weights, both [tokens, active]."""
    scores = op.sigmoid(logits) if routing.scoring == "sigmoid" else op.softmax(logits, 1)
    ranked = op.add(scores, routing.selection_bias.dense()) if routing.selection_bias else scores
    if routing.active_groups < routing.groups:
        by_group = reshaped(ranked, 0, routing.groups, count // routing.groups)
        totals = op.reduce_sum(_top(by_group, 2).output(0), _LAST)
        penalties = op.one_hot(
            _top(totals, routing.active_groups).output(1), routing.groups, np.float32(0), np.float32(-1e4), -1
        )
        ranked = reshaped(op.add(by_group, op.unsqueeze(op.reduce_max(penalties, np.int64(1)), _LAST)), 0, count)
    chosen = _top(ranked, routing.active).output(1)
    weights = op.gather_elements(scores, chosen, 1)
    if routing.normalised:
        weights = op.divide(weights, op.add(op.reduce_sum(weights, _LAST, True), np.float32(routing.epsilon)))
    if routing.expert_scales:
        weights = op.multiply(weights, op.gather(routing.expert_scales.dense(), chosen, np.int64(0)))
    return chosen, op.multiply(weights, np.float32(routing.scale))


def _top(x: Node, count: int) -> Node:
    return op.topk(x, np.int64(count), -1, "max", "value", "i32", stable=True)
