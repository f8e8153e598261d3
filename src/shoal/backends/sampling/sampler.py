"""Samples and scores tokens.

The order is: penalties, biases, mask, top-n-sigma, temperature, top-k, typical-p, top-p, min-p, XTC.
"""

import ctypes
import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.backends.contract import LOGIT_ROWS, KernelRunner, KernelTasks, Logprob, SampleReadout, SamplingParams
from shoal.backends.sampling import kernels
from shoal.backends.sampling.kernels import ALL_BANNED, BUCKET, NOT_NUMBERS, ROW_PARTS, DrawArguments
from shoal.checkpoints.blocks import Floats
from shoal.jit.compiler import Compiler, Kernel
from shoal.jit.simd import LANES
from shoal.jit.target import host_targets
from shoal.models import maths

Tokens = NDArray[np.intp]
SampledRow = tuple[SampleReadout, int, Sequence[int]]  # with the token's position, and the drafts before it

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

_ERRORS = {
    ALL_BANNED: "the request's bans, `allowed_token_ids`, `min_tokens` and constraint allow no token; relax one",
    NOT_NUMBERS: "the model gave logits that are not numbers; its weights may be damaged",
}

_ROW = struct.Struct("=6q8d")  # a `DrawRow`
_XTC_STREAM = 1 << 40  # added to a position, for a second random number
_GRAIN_LOGITS = 1024  # the fewest that are worth giving to a thread


class Draw(NamedTuple):
    logits: Floats  # one row
    params: SamplingParams
    quantile: float
    excludes_top: bool = False  # XTC applies this time


class SamplingError(Exception):
    """A row has no token to choose. Only its own request fails."""


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends only on its arguments, so no batch, preemption or draft can change a sample."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class Sampler:
    def __init__(self, vocabulary: int) -> None:
        self._drawer, self._softmax, self._top_k = Drawer(vocabulary), _Softmax(vocabulary), TopK(vocabulary)
        self._editor = _LogitEditor(vocabulary)

    def sample(self, logits: Floats, readout: SampleReadout, position: int, accepted: Sequence[int]) -> int:
        """The token at `position`, which follows the readout's history and then `accepted`."""
        (token,) = self._drawer.draw([self._draw_of(logits, LOGIT_ROWS, (readout, position, accepted))])
        if token < 0:
            raise SamplingError(_ERRORS[token])
        return token

    def sample_rows(self, runner: KernelRunner, logits: Floats, rows: Sequence[SampledRow | None]) -> dict[int, int]:
        """`sample` for many rows, on a stage's threads. The result omits rows that are None or that would raise."""
        draws = {index: self._draw_of(logits[index], index, row) for index, row in enumerate(rows) if row}
        tokens = self._drawer.draw(list(draws.values()), runner) if draws else []
        return {index: token for index, token in zip(draws, tokens, strict=True) if token >= 0}

    def _draw_of(self, logits: Floats, slot: int, row: SampledRow) -> Draw:
        readout, position, accepted = row
        logits = self._editor.edited(logits, slot, readout, accepted) if readout.is_processed else logits
        chance = readout.params.xtc_probability
        excludes_top = chance > 0 and quantile_at(readout, position + _XTC_STREAM) < chance
        return Draw(logits, readout.params, quantile_at(readout, position), excludes_top)

    def score(self, logits: Floats, token: int, alternatives: int, *, ranked: bool = False) -> Logprob:
        normaliser = self._normaliser(logits)
        top: list[int] = []
        if alternatives:
            candidates = self._top_k.find(logits, alternatives)
            top = candidates[np.argsort(-logits[candidates], kind="stable")[:alternatives]].tolist()
        logprobs = _logprobs(logits, [token, *top], normaliser)
        rank = 1 + int(np.count_nonzero(logits > logits[token])) if ranked else None
        return Logprob(token, logprobs[0], tuple(zip(top, logprobs[1:], strict=True)), rank)

    def logprobs(self, logits: Floats, tokens: Sequence[int], *, with_best: bool = False) -> list[float]:
        return _logprobs(logits, [*tokens, _argmax(logits)] if with_best else tokens, self._normaliser(logits))

    def distribution(self, logits: Floats) -> Floats:
        logprobs: Floats = np.maximum(logits - np.float32(self._normaliser(logits)), np.float32(_LOWEST_LOGPROB))
        return logprobs

    def _normaliser(self, logits: Floats) -> float:
        peak = float(logits[_argmax(logits)])
        return peak + maths.log(self._softmax.total(logits, peak))


def _logprobs(logits: Floats, tokens: Sequence[int], normaliser: float) -> list[float]:
    return normalised(logits[list(tokens)].tolist(), normaliser)


def normalised(logits: Iterable[float], normaliser: float) -> list[float]:
    return [max(logit - normaliser, _LOWEST_LOGPROB) for logit in logits]


def quantile_at(readout: SampleReadout, position: int) -> float:
    return uniform(readout.seed, readout.choice, position + readout.position_offset)


def _argmax(logits: Floats) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    check_peak(logits[best])
    return best


def check_peak(peak: float) -> None:
    """Raise unless a row's highest logit is finite."""
    if not math.isfinite(peak):
        raise SamplingError(_ERRORS[ALL_BANNED if peak == -np.inf else NOT_NUMBERS])


class _LogitEditor:
    """Applies a readout's penalties, biases and mask to a copy of a row, which lasts until its slot is used again."""

    def __init__(self, vocabulary: int) -> None:
        self._vectors = -(-vocabulary // LANES)
        self._rows = np.zeros((LOGIT_ROWS + 1, self._vectors * LANES), np.float32)[:, :vocabulary]
        self._mask = np.empty(self._vectors * LANES // 8, np.uint8)
        self._addresses = self._rows.ctypes.data, self._mask.ctypes.data
        self._kernel = _callable(_address(kernels.apply_mask), 3)

    def edited(self, logits: Floats, slot: int, readout: SampleReadout, accepted: Sequence[int]) -> Floats:
        row: Floats = self._rows[slot]
        row[:] = logits
        if readout.params.needs_history:
            _penalise(row, readout, accepted)
        for bias in readout.biases_after(accepted):
            row[list(bias)] += np.fromiter(bias.values(), np.float32)
        if readout.masks:
            size, (rows_address, mask_address) = len(self._mask), self._addresses
            self._mask.data[:] = readout.masks[len(accepted)][:size].ljust(size, b"\0")
            self._kernel(rows_address + slot * self._rows.strides[0], self._vectors, mask_address)
        return row


def _penalise(logits: Floats, readout: SampleReadout, accepted: Sequence[int]) -> None:
    seen, generated, amounts = penalties(readout, accepted)
    values, factor = logits[seen], readout.params.repetition_penalty
    logits[seen] = np.where(values > 0, values / factor, values * factor)
    logits[generated] -= amounts


def penalties(readout: SampleReadout, accepted: Sequence[int]) -> tuple[Tokens, Tokens, NDArray[np.float64]]:
    """The tokens that get the repetition penalty, those that get the other two, and what each of the latter loses."""
    params = readout.params
    history = np.concatenate([np.asarray(readout.history, np.intp), np.asarray(accepted, np.intp)])
    seen = generated = counts = history[:0]
    if params.repetition_penalty != 1 and params.repetition_window != 0:
        seen = history[-(params.repetition_window or 0) :]
    if params.presence_penalty or params.frequency_penalty:
        generated, counts = np.unique(history[readout.prompt_length :], return_counts=True)
    return seen, generated, np.asarray(params.presence_penalty + params.frequency_penalty * counts, np.float64)


class Drawer:
    """Runs the kernels that draw tokens, and owns their working memory."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, buckets = vocabulary, -(-vocabulary // BUCKET)
        steps = kernels.find_maxima, kernels.find_lowest, kernels.sum_weights, kernels.draw_tokens
        self._kernels = list(map(_address, steps))
        # Pages are committed as they are touched, and most rows have few candidates.
        shapes = [(buckets, np.float64)] * 2 + [(buckets * BUCKET, np.float64), (buckets * BUCKET, np.int32)]
        self._memory = [np.empty((LOGIT_ROWS, count + LANES), kind) for count, kind in shapes]
        self._addresses = [[array[row].ctypes.data for array in self._memory] for row in range(LOGIT_ROWS)]
        self._rows, self._tokens = np.empty(LOGIT_ROWS * _ROW.size, np.uint8), np.empty(LOGIT_ROWS, np.int64)
        self._arguments = np.array(DrawArguments(self._rows.ctypes.data, vocabulary, self._tokens.ctypes.data))
        self._address = self._arguments.ctypes.data

    def draw(self, draws: Sequence[Draw], runner: KernelRunner | None = None) -> list[int]:
        """A token for each draw, or `NOT_NUMBERS` or `ALL_BANNED`. With no `runner`, it runs on this thread."""
        rows, table = [np.ascontiguousarray(each.logits, np.float32) for each in draws], self._rows.data
        for index, (row, (_, params, quantile, excludes_top)) in enumerate(zip(rows, draws, strict=True)):
            if row.shape != (self._vocabulary,):
                raise ValueError("a draw needs a row of logits, as long as the vocabulary")
            top_k = max(0, min(params.top_k, self._vocabulary))
            settings = 0.0 if top_k == 1 else params.temperature, params.top_p, params.min_p, quantile
            filters = params.typical_p, params.xtc_threshold if excludes_top else 1.0, params.top_n_sigma, -math.inf
            fields = row.ctypes.data, *self._addresses[index], top_k, *settings, *filters
            _ROW.pack_into(table, index * _ROW.size, *fields)
        maxima, lowest, sums, tokens = self._kernels
        parts, grain = len(draws) * ROW_PARTS, -(-_GRAIN_LOGITS * ROW_PARTS // self._vocabulary)
        calls = [KernelTasks(maxima, self._address, parts, grain)]
        if any(each.params.top_n_sigma > 0 for each in draws):
            calls.append(KernelTasks(lowest, self._address, len(draws), 1))
        if any(each.params.temperature and each.params.top_k <= 0 for each in draws):
            calls.append(KernelTasks(sums, self._address, parts, grain))
        calls.append(KernelTasks(tokens, self._address, len(draws), 1))
        if runner:
            runner.run_kernels(calls)
        else:
            for call in calls:
                _callable(call.kernel, 3)(call.arguments, 0, call.tasks)
        drawn: list[int] = self._tokens[: len(draws)].tolist()
        return drawn


class _Softmax:
    """The denominator of a row's softmax. NumPy's `exp` alone would cost a tenth of a small model's step."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._sums = vocabulary, np.empty(-(-vocabulary // BUCKET), np.float32)
        self._address = self._sums.ctypes.data
        self._kernel = _callable(_address(kernels.softmax_sums), 4)

    def total(self, logits: Floats, peak: float) -> float:
        """The sum of exp(logits - peak)."""
        row = np.ascontiguousarray(logits, np.float32)
        if row.shape != (self._vocabulary,):
            raise ValueError("the logits must be one row, as long as the vocabulary")
        self._kernel(row.ctypes.data, len(row), int(np.float32(peak).view(np.int32)), self._address)
        return float(self._sums.sum(dtype=np.float64))


class TopK:
    """Narrows a row of logits to a few candidates that include the top k, which saves sorting the whole row."""

    def __init__(self, vocabulary: int) -> None:
        self._out = np.empty(1 + vocabulary, np.int64)
        self._address = self._out.ctypes.data
        self._kernel = _callable(_address(kernels.top_k_candidates), 4)

    def find(self, logits: Floats, count: int) -> NDArray[np.int64]:
        """Tokens in order of id: the `count` likeliest, those that tie with them, and some others. None is banned."""
        row = np.ascontiguousarray(logits, np.float32)
        if row.ndim != 1 or len(row) >= len(self._out):
            raise ValueError("the logits must be one row, within the vocabulary")
        self._kernel(row.ctypes.data, len(row), -(-max(1, min(count, len(row))) // LANES), self._address)
        return self._out[1 : 1 + self._out[0]]


def _address(kernel: Kernel) -> int:
    return Compiler(host_targets()[0]).address(kernel)


@cache
def _callable(address: int, arguments: int) -> Callable[..., None]:
    """A compiled kernel as a function that keeps the GIL. A call is far shorter than a wait to get the GIL back."""
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * arguments)(address)
