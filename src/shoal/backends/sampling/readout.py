"""Turns the last stage's rows into each span's result. Logits are computed `LOGIT_ROWS` rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from shoal.backends.common.step_tables import read_row_adapters
from shoal.backends.contract import (
    LOGIT_ROWS,
    DeviceSampler,
    Logprob,
    PoolReadout,
    SampleReadout,
    ScoreReadout,
    Span,
    SpanResult,
    Stage,
)
from shoal.backends.sampling.pooling import read_pooled
from shoal.backends.sampling.sampler import SampledRow, Sampler, SamplingError, uniform
from shoal.checkpoints.blocks import Floats

_EMPTY_RESULT = SpanResult()

_LogitRow = tuple[Floats, int | None]  # a row's logits, and its token if the stage's threads have drawn it already


def read_out(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> list[SpanResult]:
    """A result for each span, from the `rows` that the last stage's `forward` returned for them."""
    if any(isinstance(span.readout, SampleReadout) and span.readout.hidden_rows for span in spans):
        return _read_with_hidden(stage, sampler, spans, rows)
    pooled = {index: span.readout for index, span in enumerate(spans) if isinstance(span.readout, PoolReadout)}
    if not pooled:
        return _read_tokens(stage, sampler, spans, rows)
    # A decoder's step may also hold unfinished prompts, and sequences that write text.
    counts = [span.readout.rows if span.readout else 0 for span in spans]
    is_pooled = np.repeat([index in pooled for index in range(len(spans))], counts)
    vectors = iter(read_pooled(stage, list(pooled.values()), rows if is_pooled.all() else rows[is_pooled]))
    rest = [span for index, span in enumerate(spans) if index not in pooled]
    others = iter(_read_tokens(stage, sampler, rest, rows[~is_pooled]))
    return [next(vectors if index in pooled else others) for index in range(len(spans))]


def _read_with_hidden(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> list[SpanResult]:
    """Read the spans as if they asked for no hidden states, and then add those to the results."""
    plain, read, hidden, end = list[Span](), list[int](), list[Floats | None](), 0
    for span in spans:
        count = span.readout.hidden_rows if isinstance(span.readout, SampleReadout) else 0
        if own := span.readout:
            end += own.rows
            own = replace(own, hidden_rows=0) if isinstance(own, SampleReadout) else own
            read += range(end - own.rows, end)
            span = replace(span, readout=own if own.rows else None)
        plain.append(span)
        hidden.append(rows[end - count : end] if count else None)
    results = read_out(stage, sampler, plain, rows[read])
    return [replace(result, hidden=each) for result, each in zip(results, hidden, strict=True)]


def _read_tokens(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> list[SpanResult]:
    if not (device := stage.device_sampler):
        return _read_on_host(stage, sampler, spans, rows)
    starts = [0, *accumulate(span.readout.rows if span.readout else 0 for span in spans)]
    drawn = _draw_on_device(device, spans, rows, starts)
    left = np.delete(rows, [starts[index] for index in drawn], axis=0)
    others = iter(_read_on_host(stage, sampler, [span for index, span in enumerate(spans) if index not in drawn], left))
    return [SpanResult([drawn[index]]) if index in drawn else next(others) for index in range(len(spans))]


def _draw_on_device(
    device: DeviceSampler, spans: Sequence[Span], rows: Floats, starts: Sequence[int]
) -> dict[int, int]:
    """The tokens of plain readouts, by the index of their span."""
    plain = [
        (index, span, span.readout)
        for index, span in enumerate(spans)
        if isinstance(span.readout, SampleReadout) and span.readout.is_plain
    ]
    drawn: dict[int, int] = {}
    for first in range(0, len(plain), LOGIT_ROWS):
        part = plain[first : first + LOGIT_ROWS]
        tokens = device.sample(
            rows[[starts[index] for index, _, _ in part]],
            [readout.params for _, _, readout in part],
            [uniform(readout.seed, readout.choice, span.start + len(span.tokens)) for _, span, readout in part],
        )
        drawn |= {index: token for (index, _, _), token in zip(part, tokens, strict=True) if token >= 0}
    return drawn


def _read_on_host(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> list[SpanResult]:
    logits, results = _logit_rows(stage, sampler, spans, rows), []
    for span in spans:
        if span.readout is None:
            results.append(_EMPTY_RESULT)
            continue
        own = islice(logits, span.readout.rows)
        try:
            if isinstance(span.readout, SampleReadout):
                results.append(_sample_span(sampler, span, span.readout, own))
            else:
                assert isinstance(span.readout, ScoreReadout)
                logprobs = [sampler.logprobs(next(own)[0], each) for each in span.readout.candidates]
                results.append(SpanResult(candidate_logprobs=logprobs))
        except SamplingError as error:
            results.append(SpanResult(error=str(error)))
        for _ in own:  # skip the rows after a rejected draft or an error
            pass
    return results


def _logit_rows(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> Iterator[_LogitRow]:
    sampled: list[SampledRow | None] = []
    for span in spans:
        if isinstance(readout := span.readout, SampleReadout):
            end = span.start + len(span.tokens) + 1
            sampled += [None] * len(readout.targets)
            sampled += [None if readout.is_processed else (readout, at) for at in range(end - readout.samples, end)]
        elif readout:
            sampled += [None] * readout.rows
    adapters = read_row_adapters(spans) if any(span.adapter is not None for span in spans) else []
    for start in range(0, len(rows), LOGIT_ROWS):
        part = slice(start, start + LOGIT_ROWS)
        logits, runner = stage.logits(rows[part], adapters[part]), stage.kernel_runner
        drawn = sampler.sample_rows(runner, logits, sampled[part]) if runner else {}
        yield from ((row, drawn.get(index)) for index, row in enumerate(logits))


def _sample_span(sampler: Sampler, span: Span, readout: SampleReadout, logits: Iterator[_LogitRow]) -> SpanResult:
    alternatives = readout.params.logprobs
    scores = [sampler.score(next(logits)[0], target, alternatives or 0) for target in readout.targets]
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    # `following` is the index within the span of the token that each row predicts.
    for following, (row, drawn) in enumerate(logits, len(span.tokens) - readout.samples + 1):
        tokens.append(sampler.sample(row, readout, span.start + following, tokens) if drawn is None else drawn)
        if alternatives is not None:
            logprobs.append(sampler.score(row, tokens[-1], alternatives))
        if following < len(span.tokens) and tokens[-1] != span.tokens[following]:
            break
    return SpanResult(tokens, logprobs, scores)
