"""The causal depthwise convolution. Weights lie as [block][tap][column], and a state as [block][tap - 1][column]."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK
from shoal.backends.cpu.kernels.activations import activate
from shoal.backends.cpu.kernels.recurrent.spans import NO_SLOT, SpanEntry, StatePool
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd
from shoal.models.primitives import Activation

T = TypeVar("T")

_BLOCK_BYTES = 4 * BLOCK
_PREFETCH_ROWS = 4  # a task reads down a column, which the processor's own prefetcher doesn't follow


class ConvolutionArguments(NamedTuple, Generic[T]):
    pool: T  # a `StatePool`
    blocks: T
    weights: T
    bias: T  # padded to whole blocks
    source: T
    source_stride: T
    out: T
    out_stride: T


def convolve(
    v: Simd, address: Value, first: Value, last: Value, *, taps: int, biased: bool, activation: Activation | None
) -> None:
    """A task is one block of columns of one span."""
    arguments = v.load_struct(address, ConvolutionArguments)
    pool = v.load_struct(arguments.pool, StatePool)
    for task in v.range(first, last):
        span, block = SpanEntry(v, pool, task // arguments.blocks), task % arguments.blocks
        column, state = block * _BLOCK_BYTES, block * ((taps - 1) * _BLOCK_BYTES)
        weights = [v.load_f32(arguments.weights + column * taps + tap * _BLOCK_BYTES, BLOCK) for tap in range(taps)]
        bias = v.load_f32(arguments.bias + column, BLOCK) if biased else v.zeros(BLOCK)
        earlier = [v.variable(v.zeros(BLOCK)) for _ in range(taps - 1)]
        with v.when(span.source.differs(NO_SLOT)):
            for tap, each in enumerate(earlier):
                each.set(v.load_f32(span.state_at(span.source, state + tap * _BLOCK_BYTES), BLOCK))
        for start, end, slot in span.runs():
            for row in v.range(start, end):
                source = arguments.source + row * arguments.source_stride + column
                for line in (0, 64):
                    v.prefetch(source + arguments.source_stride * _PREFETCH_ROWS + line)
                inputs, total = [*(each.get() for each in earlier), v.load_f32(source, BLOCK)], bias
                for x, weight in zip(inputs, weights, strict=True):
                    total = v.fma(x, weight, total)
                out = arguments.out + row * arguments.out_stride + column
                v.store(out, activate(v, activation, total))
                for each, x in zip(earlier, inputs[1:], strict=True):
                    each.set(x)
            with v.when(slot.differs(NO_SLOT)):
                for tap, each in enumerate(earlier):
                    v.store(span.state_at(slot, state + tap * _BLOCK_BYTES), each.get())
