"""Samples and scores tokens. The order is: penalties, bias, mask, temperature, top-k, top-p, min-p."""

import ctypes
import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache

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
SampledRow = tuple[SampleReadout, int]  # a readout that isn't `is_processed`, and the position of the token to draw
Draw = tuple[int, SamplingParams, float]  # the index of a row of logits, how to draw from it, and the quantile

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

_ERRORS = {
    ALL_BANNED: "`logit_bias`, `ignore_eos` and the output's constraint together allow no token; relax one",
    NOT_NUMBERS: "the model gave logits that are not numbers; its weights may be damaged",
}

_ROW = struct.Struct("=6q4d")  # a `DrawRow`
_GRAIN_LOGITS = 1024  # the fewest that are worth giving to a thread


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
        if readout.is_processed:
            _argmax(logits)  # a mask must not hide broken logits
            logits = self._editor.edited(logits, readout, accepted)
        (token,) = self._drawer.draw(logits[None], [(0, readout.params, quantile_at(readout, position))])
        if token < 0:
            raise SamplingError(_ERRORS[token])
        return token

    def sample_rows(self, runner: KernelRunner, logits: Floats, rows: Sequence[SampledRow | None]) -> dict[int, int]:
        """`sample` for many rows, on a stage's threads. The result omits rows that are None or that would raise."""
        draws = [(index, row[0].params, quantile_at(*row)) for index, row in enumerate(rows) if row]
        tokens = self._drawer.draw(logits, draws, runner) if draws else []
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
    """Applies a readout's penalties, bias and mask to a copy of a row, which lasts until the next call."""

    def __init__(self, vocabulary: int) -> None:
        self._vectors = -(-vocabulary // LANES)
        self._row = np.zeros(self._vectors * LANES, np.float32)[:vocabulary]
        self._mask = np.empty(self._vectors * LANES // 8, np.uint8)
        self._addresses = self._row.ctypes.data, self._mask.ctypes.data
        self._kernel = _callable(_address(kernels.apply_mask), 3)

    def edited(self, logits: Floats, readout: SampleReadout, accepted: Sequence[int]) -> Floats:
        params, row = readout.params, self._row
        row[:] = logits
        if params.needs_history:
            _penalise(row, readout, accepted)
        if params.bias:
            row[list(params.bias)] += np.fromiter(params.bias.values(), np.float32)
        if readout.masks:
            size, (row_address, mask_address) = len(self._mask), self._addresses
            self._mask.data[:] = readout.masks[len(accepted)][:size].ljust(size, b"\0")
            self._kernel(row_address, self._vectors, mask_address)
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
        self._kernels = [_address(each) for each in (kernels.find_maxima, kernels.sum_weights, kernels.draw_tokens)]
        # Pages are committed as they are touched, and most rows have few candidates.
        shapes = [(buckets, np.float64)] * 2 + [(buckets * BUCKET, np.float64), (buckets * BUCKET, np.int32)]
        self._memory = [np.empty((LOGIT_ROWS, count + LANES), kind) for count, kind in shapes]
        self._addresses = [[array[row].ctypes.data for array in self._memory] for row in range(LOGIT_ROWS)]
        self._rows, self._tokens = np.empty(LOGIT_ROWS * _ROW.size, np.uint8), np.empty(LOGIT_ROWS, np.int64)
        self._arguments = np.array(DrawArguments(self._rows.ctypes.data, vocabulary, self._tokens.ctypes.data))
        self._address = self._arguments.ctypes.data

    def draw(self, logits: Floats, draws: Sequence[Draw], runner: KernelRunner | None = None) -> list[int]:
        """A token for each draw, or `NOT_NUMBERS` or `ALL_BANNED`. With no `runner`, it runs on this thread."""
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
