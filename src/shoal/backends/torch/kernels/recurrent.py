"""The convolution and the scan of a recurrent layer, each as one kernel for all of a step's spans.

Both read `StepTables.state_runs`, and treat each token alike in prefill and in decode. `states` is [slots, values].
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from shoal.backends.torch.kernels import UNFUSED
from shoal.backends.torch.kernels.pointwise import activated, padded, softplus, strided
from shoal.models.parts import Convolution, DeltaRule, StateSpace

_COLUMNS = 128  # in a convolution's tile
_VALUES = 16  # in a scan's


def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    states: torch.Tensor,
    runs: torch.Tensor,
    convolution: Convolution,
) -> torch.Tensor:
    result, (width, taps) = x.new_empty(x.shape), (convolution.weight.rows, convolution.weight.columns)
    shape = width, taps, triton.next_power_of_2(taps), convolution.activation, _COLUMNS
    arrays = *strided(x), weight, bias, result, *strided(states), *strided(runs)
    convolve_spans[len(runs), -(-width // _COLUMNS)](*arrays, *shape, **UNFUSED)
    return result


@dataclass(frozen=True)
class ScanLayout:
    """The delta rule or Mamba-2's scan as one recurrence, with the columns at which its inputs start."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    query_start: int
    key_start: int
    value_start: int
    tiled: bool = False
    epsilon: float = 0.0
    least_step: float = 0.0
    most_step: float = 0.0

    @staticmethod
    def of(scan: DeltaRule | StateSpace) -> "ScanLayout":
        if isinstance(scan, DeltaRule):
            keys = scan.key_heads * scan.key_size
            sizes = scan.value_heads, scan.key_heads, scan.key_size, scan.value_size
            return ScanLayout(
                *sizes, query_start=0, key_start=keys, value_start=2 * keys, tiled=scan.tiled, epsilon=scan.epsilon
            )
        inner, (least, most) = scan.heads * scan.head_size, scan.step_limits
        sizes, query = (
            (scan.heads, scan.groups, scan.state_width, scan.head_size),
            inner + scan.groups * scan.state_width,
        )
        return ScanLayout(
            *sizes, query_start=query, key_start=inner, value_start=0, least_step=least, most_step=min(most, 1e30)
        )


def scan(
    inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    vectors: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    states: torch.Tensor,
    runs: torch.Tensor,
    layout: ScanLayout,
) -> torch.Tensor:
    """`inputs` are x, the steps and any beta. `vectors` are the decay rates, the steps' biases and any skip."""
    result = inputs[0].new_empty(len(inputs[0]), layout.heads * layout.value_size)
    arrays = [part for each in (*inputs, states, runs) for part in strided(each)]
    grid = len(runs), layout.heads, -(-layout.value_size // _VALUES)
    scan_spans[grid](*arrays, *vectors, result, layout, padded(layout.key_size), _VALUES, **UNFUSED)
    return result


@triton.jit
def convolve_spans(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    runs: tl.tensor,
    entry_length: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    KEPT: tl.constexpr = TAPS - 1
    entry, column = runs + tl.program_id(0) * entry_length, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, source, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    end, is_column = tl.load(entry + 1 + 2 * count, count > 0, 0), column < WIDTH
    earlier, has_state = states + source.to(tl.int64) * slot_stride + column, is_column & (source >= 0)
    for start in range(first, end, 8):
        row, total = start + tl.arange(0, 8)[:, None], tl.zeros([8, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            at = row - KEPT + tap
            own = tl.load(x + at * x_stride + column, is_column & (at >= first) & (row < end), 0.0).to(tl.float32)
            own += tl.load(earlier + (at - first + KEPT) * WIDTH, has_state & (at < first), 0.0)
            total = tl.fma(
                own, tl.broadcast_to(tl.load(weight + column * TAPS + tap, is_column, 0.0), own.shape), total
            )
        if bias is not None:
            total += tl.load(bias + column, is_column, 0.0)
        tl.store(result + row * WIDTH + column, activated(total, ACTIVATION), is_column & (row < end))
    kept = tl.arange(0, PADDED_TAPS)[:, None]
    old = tl.load(earlier + kept * WIDTH, has_state & (kept < KEPT), 0.0)
    tl.debug_barrier()  # a save may overwrite the source
    for run in range(count):
        at, slot = tl.load(entry + 3 + 2 * run) - KEPT + kept, tl.load(entry + 4 + 2 * run)
        is_saved = is_column & (kept < KEPT) & (slot >= 0)
        saved = tl.load(x + at * x_stride + column, is_saved & (at >= first), 0.0).to(tl.float32)
        for each in tl.static_range(1, KEPT):
            saved = tl.where(at - first + KEPT == each, tl.sum(tl.where(kept == each, old, 0.0), 0)[None, :], saved)
        tl.store(states + slot.to(tl.int64) * slot_stride + kept * WIDTH + column, saved, is_saved)


@triton.jit
def scan_spans(
    x: tl.tensor,
    x_stride: tl.tensor,
    steps: tl.tensor,
    step_stride: tl.tensor,
    betas: tl.tensor,
    beta_stride: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    runs: tl.tensor,
    entry_length: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    result: tl.tensor,
    L: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A thread block keeps some of one head's state, as [values, keys], in its registers for a whole span."""
    entry, head = runs + tl.program_id(0) * entry_length, tl.program_id(1)
    key_head = head % L.key_heads if L.tiled else head // (L.heads // L.key_heads)
    across, down = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value, column = across < L.key_size, down < L.value_size, head * L.value_size + down
    states, is_state = states + column[:, None] * L.key_size + across[None, :], is_value[:, None] & is_key[None, :]
    start, source, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    state = tl.load(states + source.to(tl.int64) * slot_stride, is_state & (source >= 0) & (count > 0), 0.0)
    decay_rate, step_bias = tl.load(decay_rates + head), tl.load(step_biases + head)
    for run in range(count):
        end, slot = tl.load(entry + 3 + 2 * run), tl.load(entry + 4 + 2 * run)
        for row in range(start, end):
            keys = x + row * x_stride + key_head * L.key_size + across
            query, key = (
                tl.load(keys + L.query_start, is_key, 0.0).to(tl.float32),
                tl.load(keys + L.key_start, is_key, 0.0).to(tl.float32),
            )
            value = tl.load(x + row * x_stride + L.value_start + column, is_value, 0.0).to(tl.float32)
            step = softplus(tl.load(steps + row * step_stride + head).to(tl.float32) + step_bias)
            if betas is None:
                step = tl.where(step < L.least_step, L.least_step, tl.where(step > L.most_step, L.most_step, step))
            state *= tl.exp(decay_rate * step)
            if betas is None:
                update = step * value
            else:
                query *= tl.rsqrt((tl.sum(query * query) + L.epsilon) * L.key_size)
                key *= tl.rsqrt(tl.sum(key * key) + L.epsilon)
                beta = tl.sigmoid(tl.load(betas + row * beta_stride + head).to(tl.float32))
                update = beta * (value - tl.sum(state * key[None, :], 1))
            state += update[:, None] * key[None, :]
            output = tl.sum(state * query[None, :], 1)
            if skips is not None:
                output += tl.load(skips + head) * value
            tl.store(result + row * (L.heads * L.value_size) + column, output, is_value)
        tl.store(states + slot.to(tl.int64) * slot_stride, state, is_state & (slot >= 0))
        start = end
