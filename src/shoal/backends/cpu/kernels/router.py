"""Chooses each token's experts and their weights from the router's logits."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.activations import activate, exp
from shoal.backends.cpu.kernels.experts import Routing
from shoal.backends.jit.code import F32, I32, I64, Value
from shoal.backends.jit.simd import LANES, Simd
from shoal.models.experts import TopKRouting

T = TypeVar("T")


@dataclass(frozen=True)
class RouterRule:
    """A `TopKRouting` without its tensors, so that all layers share one kernel."""

    experts: int
    active: int
    sigmoid: bool
    normalised: bool
    epsilon: float
    has_bias: bool
    groups: int
    active_groups: int
    scale: float

    @staticmethod
    def of(rule: TopKRouting, experts: int) -> "RouterRule":
        scoring = rule.scoring == "sigmoid", rule.normalised, rule.epsilon, rule.selection_bias is not None
        return RouterRule(experts, rule.active, *scoring, rule.groups, rule.active_groups, rule.scale)

    @property
    def ranks_logits(self) -> bool:
        """Whether it is a plain softmax, which keeps the logits' order and so can wait until after the choice."""
        return not (self.sigmoid or self.has_bias or self.epsilon or self.active_groups < self.groups)


class RouteArguments(NamedTuple, Generic[T]):
    routing: T
    logits: T
    stride: T
    selection_bias: T  # padded to whole vectors
    expert_scales: T  # or 0


def route(v: Simd, address: Value, first: Value, last: Value, *, rule: RouterRule) -> None:
    """A task is a token. Ties go to the lowest expert. A NaN ranks first, so that it reaches the token's output."""
    arguments = v.load_struct(address, RouteArguments)
    routing = v.load_struct(arguments.routing, Routing)
    for token in v.range(first, last):
        chosen, weights = (table + token * (4 * rule.active) for table in (routing.experts, routing.weights))
        logits = arguments.logits + token * arguments.stride
        scores = logits if rule.ranks_logits else _scores(v, rule, logits)
        ranked = _per_expert(v, rule)
        for at in v.range(0, 4 * rule.experts, 4 * LANES):
            x = v.load_f32(scores + at)
            x = x + v.load_f32(arguments.selection_bias + at) if rule.has_bias else x
            v.store(ranked + at, x.where(x.equals(x), math.inf))
        if rule.active_groups < rule.groups:
            ranked = _within_best_groups(v, rule, ranked)
        for at in v.range(0, 4 * rule.active, 4):
            expert, _ = _take_best(v, ranked, rule.experts)
            v.store(chosen + at, expert.to(I32))
            v.store(weights + at, v.load(scores + 4 * expert, F32))
        total = None
        if rule.ranks_logits:
            maximum = v.load(weights, F32)
            total = _exponentiate(v, weights, rule.active, maximum, v.constant(0.0, F32))
            if not rule.normalised:
                total = _exponentiate(v, ranked, rule.experts, maximum, total)  # of those that weren't chosen
        elif rule.normalised:
            total = _sum(v, weights, rule.active, v.constant(0.0, F32)) + rule.epsilon
        for rank in v.range(0, rule.active):
            at = weights + 4 * rank
            v.store(at, (v.load(at, F32) if total is None else v.load(at, F32) / total) * rule.scale)
            with v.when(arguments.expert_scales.differs(0)):
                v.store(at, v.load(at, F32) * v.load(arguments.expert_scales + 4 * v.load_index(chosen, rank), F32))


def _per_expert(v: Simd, rule: RouterRule) -> Value:
    """Scratch for a float for each expert, with room for a last whole vector."""
    return v.scratch(4 * (rule.experts + LANES))


def _scores(v: Simd, rule: RouterRule, logits: Value) -> Value:
    """The address of every expert's sigmoid or softmax score."""
    scores = _per_expert(v, rule)
    for at in v.range(0, 4 * rule.experts, 4 * LANES):
        v.store(scores + at, activate(v, "sigmoid" if rule.sigmoid else None, v.load_f32(logits + at)))
    if not rule.sigmoid:
        total = _exponentiate(v, scores, rule.experts, _best(v, scores, rule.experts)[1], v.constant(0.0, F32))
        for at in v.range(scores, scores + 4 * rule.experts, 4 * LANES):
            v.store(at, v.load_f32(at) / total)
    return scores


def _within_best_groups(v: Simd, rule: RouterRule, ranked: Value) -> Value:
    """The address of a copy of `ranked` that has -inf outside the groups whose two best experts score highest."""
    size, totals, kept = rule.experts // rule.groups, _per_expert(v, rule), _per_expert(v, rule)
    for group in v.range(0, rule.groups):
        members = ranked + group * (4 * size)
        best, highest = _take_best(v, members, size)
        v.store(totals + 4 * group, highest + _best(v, members, size)[1] if size > 1 else highest)
        v.store(members + 4 * best, highest)
    for at in v.range(kept, kept + 4 * rule.experts, 4 * LANES):
        v.store(at, v.constant(-math.inf, F32, LANES))
    for _ in v.range(0, rule.active_groups):
        offset = _take_best(v, totals, rule.groups)[0] * (4 * size)
        for start, lanes in v.slices(size):
            v.store(kept + offset + 4 * start, v.load_f32(ranked + offset + 4 * start, lanes))
    return kept


def _best(v: Simd, values: Value, count: int) -> tuple[Value, Value]:
    """The index and value of the first maximum, not counting NaN. The index is below `count` whatever the values."""
    highest, indices = v.variable(v.constant(-math.inf, F32, LANES)), v.variable(v.constant(0, I32, LANES))
    for start in v.range(0, count, LANES):
        x, numbers = v.load_f32(values + 4 * start), v.lane_numbers() + start.to(I32)
        x = x.where(numbers < count, -math.inf) if count % LANES else x
        indices.set(numbers.where(x > highest.get(), indices.get()))
        highest.set(highest.get().at_least(x))
    maximum = v.reduce(highest.get(), Value.at_least)
    return v.reduce(indices.get().where(highest.get().equals(maximum), count - 1), Value.at_most).to(I64), maximum


def _take_best(v: Simd, values: Value, count: int) -> tuple[Value, Value]:
    """As `_best`, and leaves -inf in its place."""
    index, value = _best(v, values, count)
    v.store(values + 4 * index, v.constant(-math.inf, F32))
    return index, value


def _exponentiate(v: Simd, values: Value, count: int, maximum: Value, total: Value) -> Value:
    """Replace each value x by exp(x - maximum), and add them to `total`."""
    for start, lanes in v.slices(count):
        v.store(values + 4 * start, exp(v, v.load_f32(values + 4 * start, lanes) - maximum))
    return _sum(v, values, count, total)


def _sum(v: Simd, values: Value, count: int, initial: Value) -> Value:
    total = v.variable(initial)
    for at in v.range(values, values + 4 * count, 4):
        total.set(total.get() + v.load(at, F32))
    return total.get()
