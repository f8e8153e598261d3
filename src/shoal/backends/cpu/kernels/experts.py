"""The kernels of a mixture of experts: `route` chooses experts, `sort_by_expert` groups rows, and `combine` adds up.

An *assignment* is one token with one of its chosen experts, numbered token x active + rank. Sorted by expert, the
assignments are the rows that the ordinary matmul kernels work on. A token's results are added in order of rank, so
they don't depend on the other tokens in the batch.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.activations import activate, exp
from shoal.backends.cpu.kernels.quantise import MAX_GROUP_ROWS, RowLayout
from shoal.backends.packing.formats import BLOCK
from shoal.jit.code import F32, I32, I64, Value
from shoal.jit.simd import LANES, Simd
from shoal.models.parts import TopKRouting

T = TypeVar("T")


class RoutingTables(NamedTuple, Generic[T]):
    """The addresses of a step's routing. The first three are arrays with an entry for each assignment."""

    experts: T  # int32
    weights: T  # float32
    rows: T  # int32: the assignment's row after sorting
    tokens: T  # the address of the step's token count
    row_layout: T  # of the sorted rows


def sort_by_expert(v: Simd, address: Value, first: Value, last: Value, *, experts: int, active: int) -> None:
    """A counting sort of all assignments, which also cuts each expert's rows into groups. It is a single task."""
    routing = v.load_struct(address, RoutingTables)
    layout, count = v.load_struct(routing.row_layout, RowLayout), v.load(routing.tokens) * active
    counts, first_rows, first_groups = (v.scratch(8 * experts) for _ in range(3))
    for expert in v.range(0, experts):
        v.store(counts + expert * 8, v.constant(0))
    for assignment in v.range(0, count):
        at = counts + v.load_index(routing.experts, assignment) * 8
        v.store(at, v.load(at) + 1)
    row, group = v.variable(0), v.variable(0)
    for expert in v.range(0, experts):
        rows = v.load(counts + expert * 8)
        for table, value in ((counts, v.constant(0)), (first_rows, row.get()), (first_groups, group.get())):
            v.store(table + expert * 8, value)
        for start in v.range(0, rows, MAX_GROUP_ROWS):
            for offset, value in enumerate((row.get() + start, (rows - start).at_most(MAX_GROUP_ROWS), expert)):
                v.store(layout.group_table + group.get() * 12 + 4 * offset, value.to(I32))
            group.set(group.get() + 1)
        row.set(row.get() + rows)
    for assignment in v.range(0, count):
        entry = v.load_index(routing.experts, assignment) * 8
        earlier_rows = v.load(counts + entry)
        sorted_row = v.load(first_rows + entry) + earlier_rows
        v.store(counts + entry, earlier_rows + 1)
        v.store(routing.rows + assignment * 4, sorted_row.to(I32))
        v.store(layout.row_table + sorted_row * 8, (assignment // active).to(I32))
        v.store(
            layout.row_table + sorted_row * 8 + 4,
            (v.load(first_groups + entry) + earlier_rows // MAX_GROUP_ROWS).to(I32),
        )
    v.store(routing.row_layout + 8 * RowLayout._fields.index("rows"), count)
    v.store(routing.row_layout + 8 * RowLayout._fields.index("groups"), group.get())


class CombineArguments(NamedTuple, Generic[T]):
    routing: T
    results: T  # a row for each assignment, sorted
    blocks: T
    out: T
    stride: T  # also of the results
    residual: T  # or 0
    residual_stride: T


def combine(v: Simd, address: Value, first: Value, last: Value, *, active: int) -> None:
    """The weighted sum of each token's expert outputs, plus the residual. A task is one block of a token."""
    arguments = v.load_struct(address, CombineArguments)
    routing = v.load_struct(arguments.routing, RoutingTables)
    for task in v.range(first, last):
        token, offset = task // arguments.blocks, task % arguments.blocks * (4 * BLOCK)
        total, at = v.variable(v.zeros(BLOCK)), token * arguments.stride + offset
        for assignment in v.range(token * active, (token + 1) * active):
            result = v.load_f32(
                arguments.results + v.load_index(routing.rows, assignment) * arguments.stride + offset, BLOCK
            )
            total.set(v.fma(result, v.load(routing.weights + assignment * 4, F32), total.get()))
        with v.when(arguments.residual.differs(0)):
            total.set(total.get() + v.load_f32(arguments.residual + token * arguments.residual_stride + offset, BLOCK))
        v.store(arguments.out + at, total.get())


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
        return RouterRule(
            experts=experts,
            active=rule.active,
            sigmoid=rule.scoring == "sigmoid",
            normalised=rule.normalised,
            epsilon=rule.epsilon,
            has_bias=rule.selection_bias is not None,
            groups=rule.groups,
            active_groups=rule.active_groups,
            scale=rule.scale,
        )

    @property
    def ranks_logits(self) -> bool:
        """Whether scoring is a plain softmax. That keeps the logits' order, so it can be computed after the choice."""
        return not (self.sigmoid or self.has_bias or self.epsilon or self.active_groups < self.groups)


class RouteArguments(NamedTuple, Generic[T]):
    routing: T
    logits: T
    stride: T
    selection_bias: T  # padded to whole vectors
    expert_scales: T  # or 0


def route(v: Simd, address: Value, first: Value, last: Value, *, rule: RouterRule) -> None:
    """`common.routing.choose_experts` as a kernel. A task is a token.

    Ties go to the lowest expert. A NaN ranks first, so that it reaches the token's output.
    """
    arguments = v.load_struct(address, RouteArguments)
    routing = v.load_struct(arguments.routing, RoutingTables)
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
                total = _exponentiate(v, ranked, rule.experts, maximum, total)  # adds the experts that weren't chosen
        elif rule.normalised:
            total = _sum(v, weights, rule.active, v.constant(0.0, F32)) + rule.epsilon
        for rank in v.range(0, rule.active):
            at = weights + 4 * rank
            v.store(at, (v.load(at, F32) if total is None else v.load(at, F32) / total) * rule.scale)
            with v.when(arguments.expert_scales.differs(0)):
                v.store(at, v.load(at, F32) * v.load(arguments.expert_scales + 4 * v.load_index(chosen, rank), F32))


def _per_expert(v: Simd, rule: RouterRule) -> Value:
    """Scratch memory for one float for each expert, padded so that the last vector is whole."""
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
    """Like `_best`, but also overwrites the maximum with -inf."""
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
