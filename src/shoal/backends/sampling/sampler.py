"""Chooses and scores tokens. The order is: penalties, bias, mask, temperature, top-k, top-p, min-p."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np

from shoal.backends.contract import Logprob, Readout, ThreadedStage
from shoal.backends.sampling.draw import ALL_BANNED, NOT_NUMBERS
from shoal.backends.sampling.drawer import Drawer
from shoal.backends.sampling.softmax import Softmax
from shoal.backends.sampling.top_k import TopK
from shoal.checkpoints.blocks import Floats
from shoal.models import maths

SampledRow = tuple[Readout, int]  # a readout that is not processed, and the position of the token to draw

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

_ERRORS = {
    ALL_BANNED: "logit_bias, ignore_eos and the output's constraint together allow no token; relax one",
    NOT_NUMBERS: "the model gave logits that are not numbers; its weights may be damaged",
}


class SamplingError(Exception):
    """A row has no token to choose. Only its own request fails."""


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so no batch, preemption or draft can change a sample."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class Sampler:
    def __init__(self, vocabulary: int) -> None:
        self._drawer, self._softmax, self._top_k = Drawer(vocabulary), Softmax(vocabulary), TopK(vocabulary)

    def sample(self, logits: Floats, readout: Readout, position: int, accepted: Sequence[int]) -> int:
        """The token at `position`, which follows the readout's history and then `accepted`."""
        if readout.is_processed:
            _argmax(logits)  # a mask must not hide broken logits
            logits = _processed_logits(logits, readout, accepted)
        (token,) = self._drawer.draw(logits[None], [(0, readout.params, _quantile(readout, position))])
        if token < 0:
            raise SamplingError(_ERRORS[token])
        return token

    def sample_rows(self, stage: ThreadedStage, logits: Floats, rows: Sequence[SampledRow | None]) -> dict[int, int]:
        """What `sample` would give, by row, on the stage's threads. Rows that are None or would raise are left out."""
        draws = [(index, row[0].params, _quantile(*row)) for index, row in enumerate(rows) if row]
        tokens = self._drawer.draw(logits, draws, stage.run_kernels) if draws else []
        return {draw[0]: token for draw, token in zip(draws, tokens, strict=True) if token >= 0}

    def score(self, logits: Floats, token: int, alternatives: int) -> Logprob:
        normaliser = self._normaliser(logits)
        top: list[int] = []
        if alternatives:
            candidates = self._top_k.find(logits, alternatives)
            top = candidates[np.argsort(-logits[candidates], kind="stable")[:alternatives]].tolist()
        logprobs = _logprobs(logits, [token, *top], normaliser)
        return Logprob(token, logprobs[0], tuple(zip(top, logprobs[1:], strict=True)))

    def logprobs(self, logits: Floats, tokens: Sequence[int]) -> list[float]:
        return _logprobs(logits, tokens, self._normaliser(logits))

    def _normaliser(self, logits: Floats) -> float:
        peak = float(logits[_argmax(logits)])
        self._softmax.compute(logits, peak, 1.0)
        return peak + maths.log(float(self._softmax.bucket_sums.sum(dtype=np.float64)))


def _logprobs(logits: Floats, tokens: Sequence[int], normaliser: float) -> list[float]:
    return [max(logit - normaliser, _LOWEST_LOGPROB) for logit in logits[list(tokens)].tolist()]


def _quantile(readout: Readout, position: int) -> float:
    return uniform(readout.seed, readout.choice, position + readout.position_offset)


def _argmax(logits: Floats) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise SamplingError(_ERRORS[ALL_BANNED if logits[best] == -np.inf else NOT_NUMBERS])
    return best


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
