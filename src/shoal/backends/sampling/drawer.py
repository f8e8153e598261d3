"""Runs the kernels of `draw.py`, on a stage's threads or on this one."""

import ctypes
import struct
from collections.abc import Callable, Sequence

import numpy as np

from shoal.backends.contract import LOGIT_ROWS, KernelTasks, SamplingParams
from shoal.backends.jit.compiler import Compiler
from shoal.backends.jit.simd import LANES
from shoal.backends.jit.target import host_targets
from shoal.backends.sampling.draw import ROW_PARTS, DrawArguments, draw_tokens, find_maxima, sum_weights
from shoal.backends.sampling.softmax import BUCKET
from shoal.checkpoints.blocks import Floats

Draw = tuple[int, SamplingParams, float]  # the index of a row of logits, how to draw from it, and the quantile

_ROW = struct.Struct("=6q4d")  # a `DrawRow`
_GRAIN_LOGITS = 1024
# This keeps the GIL: a call is far shorter than a wait to get it back.
_Kernel = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)


def _run_here(calls: Sequence[KernelTasks]) -> None:
    for call in calls:
        _Kernel(call.kernel)(call.arguments, 0, call.tasks)


class Drawer:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, buckets = vocabulary, -(-vocabulary // BUCKET)
        self._kernels = list(map(Compiler(host_targets()[0]).address, (find_maxima, sum_weights, draw_tokens)))
        # Pages are committed as they are touched, and most rows have few candidates.
        shapes = [(buckets, np.float64)] * 2 + [(buckets * BUCKET, np.float64), (buckets * BUCKET, np.int32)]
        self._memory = [np.empty((LOGIT_ROWS, count + LANES), kind) for count, kind in shapes]
        self._addresses = [[array[row].ctypes.data for array in self._memory] for row in range(LOGIT_ROWS)]
        self._rows, self._tokens = np.empty(LOGIT_ROWS * _ROW.size, np.uint8), np.empty(LOGIT_ROWS, np.int64)
        self._arguments = np.array(DrawArguments(self._rows.ctypes.data, vocabulary, self._tokens.ctypes.data))
        self._address = self._arguments.ctypes.data

    def draw(
        self, logits: Floats, draws: Sequence[Draw], run: Callable[[Sequence[KernelTasks]], None] = _run_here
    ) -> list[int]:
        """A token for each draw, or `NOT_NUMBERS` or `ALL_BANNED`."""
        if logits.dtype != np.float32 or logits.strides[1] != 4:
            logits = np.ascontiguousarray(logits, np.float32)
        if logits.shape[1] != self._vocabulary or not all(0 <= row < len(logits) for row, _, _ in draws):
            raise ValueError("a draw must name a row of logits, as long as the vocabulary")
        first, stride, table = logits.ctypes.data, logits.strides[0], self._rows.data
        for index, (row, params, quantile) in enumerate(draws):
            top_k = max(0, min(params.top_k, self._vocabulary))
            settings = 0.0 if top_k == 1 else params.temperature, params.top_p, params.min_p, quantile
            _ROW.pack_into(table, index * _ROW.size, first + row * stride, *self._addresses[index], top_k, *settings)
        maxima, sums, tokens = self._kernels
        parts, grain = len(draws) * ROW_PARTS, -(-_GRAIN_LOGITS * ROW_PARTS // self._vocabulary)
        calls = [KernelTasks(maxima, self._address, parts, grain), KernelTasks(tokens, self._address, len(draws), 1)]
        if any(params.temperature and params.top_k <= 0 for _, params, _ in draws):
            calls.insert(1, KernelTasks(sums, self._address, parts, grain))
        run(calls)
        drawn: list[int] = self._tokens[: len(draws)].tolist()
        return drawn
