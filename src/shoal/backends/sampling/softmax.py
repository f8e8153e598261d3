"""Unnormalised probabilities of one row of logits. NumPy's `exp` alone would cost a tenth of a small model's step."""

import ctypes

import numpy as np

from shoal.backends.jit.code import F32, I32, Value
from shoal.backends.jit.compiler import Compiler
from shoal.backends.jit.simd import LANES, Simd
from shoal.backends.jit.target import host_targets
from shoal.checkpoints.blocks import Floats
from shoal.models import maths

BUCKET = 256  # tokens

_NEGLIGIBLE = -100.0  # weights under 2**this are 0


def softmax_weights(v: Simd, logits: Value, peak: Value, scale: Value) -> Value:
    exponent = (logits - peak) * scale
    return v.exp2(exponent).where(exponent > _NEGLIGIBLE, 0.0)


def softmax(v: Simd, row: Value, buckets: Value, peak_bits: Value, scale_bits: Value, sums: Value) -> None:
    """row = 2**((row - peak) x scale), with each bucket's sum."""
    peak, scale = (bits.to(I32).bitcast(F32) for bits in (peak_bits, scale_bits))
    for bucket in v.range(0, buckets):
        total = v.variable(v.zeros())
        first = row + bucket * (4 * BUCKET)
        for place in v.range(first, first + 4 * BUCKET, 4 * LANES):
            weights = softmax_weights(v, v.load_f32(place), peak, scale)
            v.store(place, weights)
            total.set(total.get() + weights)
        v.store(sums + bucket * 4, v.reduce(total.get(), Value.__add__))


class Softmax:
    """After `compute`, `weights` is exp((logits - peak) / temperature), padded with zeros to whole buckets."""

    def __init__(self, vocabulary: int) -> None:
        buckets = -(-vocabulary // BUCKET)
        self.weights: Floats = np.empty(buckets * BUCKET, np.float32)
        self.bucket_sums: Floats = np.empty(buckets, np.float32)
        self._scalars = np.empty(2, np.float32)
        self._scalar_bits = self._scalars.view(np.int32)
        self._addresses = [array.ctypes.data for array in (self.weights, self.bucket_sums)]
        # This keeps the GIL: the call is far shorter than a wait to get it back.
        self._kernel = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 5)(Compiler(host_targets()[0]).address(softmax))

    def compute(self, logits: Floats, peak: float, temperature: float) -> None:
        self.weights[: len(logits)] = logits
        self.weights[len(logits) :] = -np.inf
        self._scalars[:] = peak, min(maths.LOG2_E / temperature, 1e30)
        weights, sums = self._addresses
        self._kernel(weights, len(self.bucket_sums), *self._scalar_bits.tolist(), sums)
