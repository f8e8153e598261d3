"""Chooses and scores tokens. The order is: penalties, bias, mask, temperature, top-k, top-p, min-p."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.backends.contract import Logprob, Readout, SamplingParams
from shoal.backends.sampling.softmax import BUCKET, Softmax
from shoal.backends.sampling.top_k import TopK
from shoal.checkpoints.blocks import Floats

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

_Tokens = NDArray[np.int64]
_Weights = Floats | NDArray[np.float64]


class SamplingError(Exception):
    """A row has no token to choose. Only its own request fails."""


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so no batch, preemption or draft can change a sample."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class Sampler:
    def __init__(self, vocabulary: int) -> None:
        self._softmax, self._top_k = Softmax(vocabulary), TopK(vocabulary)

    def sample(self, logits: Floats, readout: Readout, position: int, accepted: Sequence[int]) -> int:
        """The token at `position`, which follows the readout's history and then `accepted`."""
        params = readout.params
        if params.needs_history or params.bias or readout.masks:
            _argmax(logits)  # a mask must not hide broken logits
            logits = _processed_logits(logits, readout, accepted)
        best = _argmax(logits)
        if params.temperature == 0 or params.top_k == 1:
            return best
        quantile = uniform(readout.seed, readout.choice, position + readout.position_offset)
        if params.top_k:
            tokens = self._top_k.find(logits, params.top_k)
            gaps = np.subtract(logits[tokens], logits[best], dtype=np.float64)
            return _draw_truncated(params, quantile, tokens, np.exp(gaps * min(1 / params.temperature, 1e30)), None)
        self._softmax.compute(logits, logits[best], params.temperature)
        if params.top_p < 1 or params.min_p > 0:
            return _draw_truncated(params, quantile, *self._nucleus_candidates(params))
        bucket, quantile = _draw(self._softmax.bucket_sums, quantile)
        return bucket * BUCKET + _draw(self._softmax.weights[bucket * BUCKET : (bucket + 1) * BUCKET], quantile)[0]

    def score(self, logits: Floats, token: int, alternatives: int) -> Logprob:
        peak = float(logits[_argmax(logits)])
        self._softmax.compute(logits, peak, 1.0)
        normaliser = peak + math.log(self._softmax.bucket_sums.sum(dtype=np.float64))
        top: list[int] = []
        if alternatives:
            candidates = self._top_k.find(logits, alternatives)
            top = candidates[np.argsort(-logits[candidates], kind="stable")[:alternatives]].tolist()
        logprobs = [max(logit - normaliser, _LOWEST_LOGPROB) for logit in logits[[token, *top]].tolist()]
        return Logprob(token, logprobs[0], tuple(zip(top, logprobs[1:], strict=True)))

    def _nucleus_candidates(self, params: SamplingParams) -> tuple[_Tokens, Floats, float]:
        """Tokens that include all that top-p and min-p keep, their weights, and the weight of the whole row."""
        every = self._softmax.weights
        total = float(self._softmax.bucket_sums.sum(dtype=np.float64))
        floors = [max(floor, params.min_p) for floor in (1e-3, 1e-5, 0.0)] if params.top_p < 1 else [params.min_p]
        for floor in floors:
            tokens = (every >= floor).nonzero()[0]
            weights = every[tokens]
            if floor == floors[-1] or weights.sum(dtype=np.float64) >= params.top_p * total:
                break
        return tokens, weights, total


def _draw_truncated(
    params: SamplingParams, quantile: float, tokens: _Tokens, weights: _Weights, total: float | None
) -> int:
    """Top-p is a share of `total`, or of what top-k keeps. A token that ties with a survivor survives."""
    cutoff = params.min_p
    if params.top_k or params.top_p < 1:
        ranked = np.sort(weights)[::-1][: params.top_k or None]
        mass = ranked.cumsum(dtype=np.float64)
        last = int(mass.searchsorted(params.top_p * (total or mass[-1])))
        cutoff = max(cutoff, float(ranked[min(last, len(ranked) - 1)]))
    return int(tokens[_draw(weights * (weights >= cutoff), quantile)[0]])


def _argmax(logits: Floats) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if logits[best] == -np.inf:
        raise SamplingError("logit_bias, ignore_eos and the output's constraint together allow no token; relax one")
    if not math.isfinite(logits[best]):
        raise SamplingError("the model gave logits that are not numbers; its weights may be damaged")
    return best


def _draw(weights: _Weights, quantile: float) -> tuple[int, float]:
    """An index chosen in proportion to `weights`, and the quantile within that index's share. A 0 is never chosen."""
    mass = weights.cumsum(dtype=np.float64)
    point = min(quantile, 1 - 1e-12) * float(mass[-1])
    index = int(mass.searchsorted(point, side="right"))
    return index, max(0.0, 1 - (float(mass[index]) - point) / float(weights[index]))


def _processed_logits(logits: Floats, readout: Readout, accepted: Sequence[int]) -> Floats:
    params, logits = readout.params, logits.copy()
    if params.needs_history:
        history = np.concatenate([np.asarray(readout.history, np.intp), np.asarray(accepted, np.intp)])
        if params.repetition_penalty != 1 and params.repetition_window != 0:
            seen = history[-(params.repetition_window or 0) :]
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
        if params.presence_penalty or params.frequency_penalty:
            generated, counts = np.unique(history[readout.prompt_length :], return_counts=True)
            logits[generated] -= params.presence_penalty + params.frequency_penalty * counts
    if params.bias:
        logits[list(params.bias)] += np.fromiter(params.bias.values(), np.float32)
    if readout.masks:
        allowed = np.unpackbits(
            np.frombuffer(readout.masks[len(accepted)], np.uint8), count=len(logits), bitorder="little"
        )
        np.putmask(logits, allowed == 0, -np.inf)
    return logits
