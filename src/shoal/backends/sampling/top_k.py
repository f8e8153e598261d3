"""Narrows a row of logits to a few candidates that include the top k, to save a sort of the whole row."""

import ctypes
import math

import numpy as np
from numpy.typing import NDArray

from shoal.backends.jit.code import F32, I16, I64, Value
from shoal.backends.jit.compiler import Compiler
from shoal.backends.jit.simd import LANES, Simd
from shoal.backends.jit.target import host_targets
from shoal.checkpoints.blocks import Floats

LOWEST = float(np.finfo(np.float32).min)


def top_k_floor(v: Simd, row: Value, length: Value, groups: Value) -> Value:
    """The least of the maxima of groups x LANES disjoint subsets. That many tokens reach it, or all allowed ones."""
    whole, lowest = length // LANES * LANES, v.variable(v.constant(math.inf, F32, LANES))
    for group in v.range(0, groups):
        highest = v.variable(v.constant(LOWEST, F32, LANES))
        for index in v.range(0, (whole // LANES - group + groups - 1) // groups):
            highest.set(highest.get().at_least(v.load_f32(row + (index * groups + group) * (4 * LANES))))
        lowest.set(lowest.get().at_most(highest.get()))
    return v.reduce(lowest.get(), Value.at_most)


def top_k_candidates(v: Simd, row: Value, length: Value, groups: Value, out: Value) -> None:
    """Writes a count to `out`, then the tokens whose logits reach `top_k_floor`."""
    floor, whole, count = top_k_floor(v, row, length, groups), length // LANES * LANES, v.variable(0)

    def take(first: Value, last: Value) -> None:
        for token in v.range(first, last):
            v.store(out + 8 + count.get() * 8, token)
            count.set(count.get() + (v.load(row + token * 4, F32) >= floor).to(I64, signed=False))

    for first in v.range(0, whole, LANES):
        with v.when((v.load_f32(row + first * 4) >= floor).bitcast(I16).lane(0).differs(0)):
            take(first, first + LANES)
    take(whole, length)
    v.store(out, count.get())


class TopK:
    def __init__(self, vocabulary: int) -> None:
        self._out = np.empty(1 + vocabulary, np.int64)
        self._address = self._out.ctypes.data
        # This keeps the GIL: the call is far shorter than a wait to get it back.
        self._kernel = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(
            Compiler(host_targets()[0]).address(top_k_candidates)
        )

    def find(self, logits: Floats, count: int) -> NDArray[np.int64]:
        """Tokens in order of id: the `count` likeliest, those that tie with them, and some others. None is banned."""
        row = np.ascontiguousarray(logits, np.float32)
        if row.ndim != 1 or len(row) >= len(self._out):
            raise ValueError("the logits must be one row, within the vocabulary")
        self._kernel(row.ctypes.data, len(row), -(-max(1, min(count, len(row))) // LANES), self._address)
        return self._out[1 : 1 + self._out[0]]
