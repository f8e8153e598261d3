"""Turns each span's rows into an embedding or a relevance score."""

import math
from collections.abc import Sequence

import numpy as np

from shoal.backends.contract import LOGIT_ROWS, PoolReadout, SpanResult, Stage
from shoal.checkpoints.blocks import Floats
from shoal.models import maths
from shoal.models.spec import Classify, PooledEmbedding, PoolingMode


def read_pooled(stage: Stage, readouts: Sequence[PoolReadout], rows: Floats) -> list[SpanResult]:
    """A result for each readout. `rows` has each readout's rows in turn. All readouts must pool the same way."""
    pooling = readouts[0].pooling
    ends = np.cumsum([readout.rows for readout in readouts])
    vectors = np.array([_pooled(own, pooling.mode) for own in np.split(rows, ends[:-1])], np.float32)
    results: list[SpanResult] = []
    for first in range(0, len(vectors), LOGIT_ROWS):
        part = vectors[first : first + LOGIT_ROWS]
        has_head = isinstance(pooling, Classify) or pooling.has_head
        results += [_result(vector, pooling) for vector in (stage.logits(part) if has_head else part)]
    return results


def _pooled(rows: Floats, mode: PoolingMode) -> Floats:
    if mode in ("cls", "lasttoken"):
        return np.asarray(rows[0 if mode == "cls" else -1])
    return np.asarray(rows.mean(axis=0, dtype=np.float64) if mode == "mean" else rows.max(axis=0))


def _result(vector: Floats, pooling: PooledEmbedding | Classify) -> SpanResult:
    if not np.isfinite(vector).all():
        return SpanResult(error="the model gave an embedding that is not numbers; its weights may be damaged")
    if isinstance(pooling, Classify):
        logit = vector[pooling.relevant] - (0 if pooling.irrelevant is None else vector[pooling.irrelevant])
        vector = np.array([1 / (1 + maths.exp(-logit))])
    elif pooling.normalised:
        vector = unit_length(vector)
    return SpanResult(embedding=vector.astype("<f4").tobytes())


def unit_length(vector: Floats) -> Floats:
    return vector / max(math.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12)
