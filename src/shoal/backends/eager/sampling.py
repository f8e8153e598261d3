"""Samples and scores on the device, by the rules of `Sampler`. Only a few numbers for each row go to the host.

All of a span's rows are drawn at once, each as if the drafts before it were accepted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shoal.backends.contract import Logprob, SampleReadout, SamplingParams, ScoreReadout, Span
from shoal.backends.eager.framework import Array, Framework
from shoal.backends.sampling.sampler import check_peak, normalised, penalties, quantile_at

_GREEDY = SamplingParams()
_BITS = np.array([1 << bit for bit in range(8)], np.uint8)
_HIGHEST_QUANTILE = 1 - 2**-23  # in float32, its product with a total is still below that total


@dataclass(frozen=True, slots=True)
class RowRequest:
    """What is wanted of one row of logits."""

    scored: Sequence[int] = ()  # tokens
    alternatives: int | None = None  # None if it needs no log probability
    readout: SampleReadout | None = None  # set if a token is drawn
    position: int = 0
    accepted: Sequence[int] = ()


def row_requests(spans: Sequence[Span]) -> Iterator[RowRequest]:
    for span in spans:
        if isinstance(readout := span.readout, ScoreReadout):
            yield from (RowRequest(each, 0) for each in readout.candidates)
        elif isinstance(readout, SampleReadout):
            alternatives, first = readout.params.logprobs, len(span.tokens) - readout.samples + 1
            yield from (RowRequest([target], alternatives or 0) for target in readout.targets)
            for following in range(first, first + readout.samples):
                yield RowRequest((), alternatives, readout, span.start + following, span.tokens[first:following])


@dataclass(frozen=True, slots=True)
class DeviceRow:
    """A `LogitRow` that can answer only its `RowRequest`."""

    peak: float
    edited_peak: float  # after any penalty, bias and mask
    token: int
    normaliser: float
    logits: dict[int, float]  # of the drawn token, the scored ones and the likeliest

    def sample(self, readout: SampleReadout, position: int, accepted: Sequence[int]) -> int:
        check_peak(self.peak)
        check_peak(self.edited_peak)
        return self.token

    def score(self, token: int, alternatives: int) -> Logprob:
        top = sorted(self.logits, key=lambda each: (-self.logits[each], each))[:alternatives]
        own, *others = self.logprobs([token, *top])
        return Logprob(token, own, tuple(zip(top, others, strict=True)))

    def logprobs(self, tokens: Sequence[int], *, with_best: bool = False) -> list[float]:
        check_peak(self.peak)
        return normalised([self.logits[token] for token in tokens] + [self.peak] * with_best, self.normaliser)


def read_logits(framework: Framework, logits: Array, requests: Sequence[RowRequest]) -> list[DeviceRow]:
    """Answer each row's request, with one wait for the device."""
    xp, logits = framework.xp, framework.cast(logits, float32=True)
    peaks, edited = framework.row_maxima(logits), _edited(framework, logits, requests)
    edited_peaks = peaks if edited is logits else framework.row_maxima(edited)
    tokens, values = [_drawn(framework, edited, edited_peaks, requests)], []
    if wanted := [each.alternatives for each in requests if each.alternatives is not None]:
        scored = np.zeros((len(requests), max(len(each.scored) for each in requests) + 1), np.int32)
        for row, each in zip(scored, requests, strict=True):
            row[: len(each.scored)] = each.scored
        if scored.min() < 0 or scored.max() >= logits.shape[1]:
            raise ValueError(f"a scored token lies outside 0 to {logits.shape[1] - 1}")
        tokens.append(framework.to_device(scored))
        tokens += [framework.highest(logits, min(max(wanted), logits.shape[1]))] if max(wanted) else []
        values = [framework.routing.take(logits, each) for each in tokens]
        values.append(xp.log(framework.running_sums(xp.exp(logits - peaks))[:, -1:]))
    columns = [peaks, edited_peaks, *(framework.cast(each, float32=True) for each in tokens), *values]
    table, end = framework.to_host(xp.concatenate(columns, 1)).tolist(), 2 + sum(each.shape[1] for each in tokens)
    return [
        DeviceRow(
            row[0], row[1], int(row[2]), row[0] + row[-1], dict(zip(map(int, row[2:end]), row[end:], strict=False))
        )
        for row in table
    ]


def _edited(framework: Framework, logits: Array, requests: Sequence[RowRequest]) -> Array:
    """The logits after each row's penalties, bias and mask."""
    edits = [(row, each.readout, each.accepted) for row, each in enumerate(requests) if each.readout]
    if not (edits := [edit for edit in edits if edit[1].is_processed]):
        return logits
    xp, to_device, (rows, size) = framework.xp, framework.to_device, logits.shape
    repeated, factors, places, amounts, masks = [], [], [], [], None
    for row, readout, accepted in edits:
        seen, generated, lost = penalties(readout, accepted)
        repeated.append(row * size + np.unique(seen))
        factors.append(np.full(len(repeated[-1]), readout.params.repetition_penalty))
        biases = readout.biases_after(accepted)
        places += [row * size + generated, *(row * size + np.fromiter(bias, np.intp) for bias in biases)]
        amounts += [-lost, *(np.fromiter(bias.values(), np.float64) for bias in biases)]
        if readout.masks:
            masks = np.full((rows, -(-size // 8)), 255, np.uint8) if masks is None else masks
            masks[row].data[:] = readout.masks[len(accepted)][: masks.shape[1]].ljust(masks.shape[1], b"\0")
    flat = logits.reshape(-1) + 0  # a copy, since log probabilities need the original
    if len(indices := np.concatenate(repeated)):
        at, factor = to_device(indices.astype(np.int32)), to_device(np.concatenate(factors), float32=True)
        flat[at] = xp.where((values := flat[at]) > 0, values / factor, values * factor)
    indices, which = np.unique(np.concatenate(places), return_inverse=True)
    if len(indices):
        at = to_device(indices.astype(np.int32))
        flat[at] = flat[at] + to_device(np.bincount(which, np.concatenate(amounts)), float32=True)
    if masks is None:
        return flat.reshape(rows, size)
    is_allowed = (to_device(masks)[:, :, None] & to_device(_BITS)).reshape(rows, -1)[:, :size] != 0
    return xp.where(is_allowed, flat.reshape(rows, size), -np.inf)


def _drawn(framework: Framework, logits: Array, peaks: Array, requests: Sequence[RowRequest]) -> Array:
    """A token for each row, as [rows, 1]: top-k, top-p and min-p, and then the inverse CDF in order of token id."""
    xp, take, size = framework.xp, framework.routing.take, logits.shape[1]
    best, params = (
        xp.argmax(logits, 1)[:, None],
        [each.readout.params if each.readout else _GREEDY for each in requests],
    )
    if not any(each.temperature and each.top_k != 1 for each in params):
        return best
    quantiles = (
        min(quantile_at(each.readout, each.position), _HIGHEST_QUANTILE) if each.readout else 0 for each in requests
    )
    rules = [
        (each.temperature * (each.top_k != 1), each.top_p, each.min_p, 0 < each.top_k < size or each.top_p < 1)
        for each in params
    ]
    settings = np.array([(quantile, *rule) for quantile, rule in zip(quantiles, rules, strict=True)], np.float32)
    quantile, temperature, top_p, cutoff, is_cut = framework.to_device(settings.T[:, :, None], float32=True)
    weights = xp.exp((logits - peaks) / xp.clip(temperature, 1e-30, None))
    if settings[:, -1].any():
        last = framework.to_device(np.array([[each.top_k if 0 < each.top_k < size else size] for each in params]) - 1)
        mass = framework.running_sums(ranked := framework.descending(weights))
        last = xp.minimum(last, (mass < top_p * take(mass, last)).sum(1)[:, None])
        cutoff = xp.maximum(cutoff, take(ranked, last) * is_cut)
    weights = xp.where(weights >= cutoff, weights, 0.0)
    mass = xp.where(weights > 0, framework.running_sums(weights), 0.0)  # rounding must not give a banned token a share
    is_past = xp.where(mass > quantile * framework.row_maxima(mass), 1.0, 0.0)
    return xp.where(temperature == 0, best, xp.argmax(is_past, 1)[:, None])
