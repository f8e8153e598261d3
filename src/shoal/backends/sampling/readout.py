"""Turns the last stage's rows into each span's result. Logits are computed `LOGIT_ROWS` rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from shoal.backends.common.step_tables import read_row_adapters
from shoal.backends.contract import (
    LOGIT_ROWS,
    Logprob,
    PoolReadout,
    SampleReadout,
    SamplingParams,
    ScoreReadout,
    Span,
    SpanResult,
    Stage,
)
from shoal.backends.sampling.pooling import read_pooled
from shoal.backends.sampling.sampler import SampledRow, Sampler, SamplingError
from shoal.checkpoints.blocks import Floats

_EMPTY_RESULT = SpanResult()


class LogitRow(Protocol):
    """What can be asked of one row of logits. Each method may raise `SamplingError`."""

    def sample(self, readout: SampleReadout, position: int, accepted: Sequence[int]) -> int: ...

    def score(self, token: int, alternatives: int) -> Logprob: ...

    def logprobs(self, tokens: Sequence[int], *, with_best: bool = False) -> list[float]: ...


class _HostRow(NamedTuple):
    sampler: Sampler
    logits: Floats
    drawn: int | None  # its token, if the stage's threads have drawn it already

    def sample(self, readout: SampleReadout, position: int, accepted: Sequence[int]) -> int:
        return self.sampler.sample(self.logits, readout, position, accepted) if self.drawn is None else self.drawn

    def score(self, token: int, alternatives: int) -> Logprob:
        return self.sampler.score(self.logits, token, alternatives)

    def logprobs(self, tokens: Sequence[int], *, with_best: bool = False) -> list[float]:
        return self.sampler.logprobs(self.logits, tokens, with_best=with_best)


def run_step(stage: Stage, sampler: Sampler, spans: Sequence[Span], hidden: Floats | None) -> list[SpanResult]:
    """Run a step on a model's last stage, and give each span's result."""
    if (on_device := stage.device_sampler) and not any(map(_needs_host, spans)):
        return on_device(spans, hidden)
    return read_out(stage, sampler, spans, stage.forward(spans, hidden))


def _needs_host(span: Span) -> bool:
    if isinstance(readout := span.readout, SampleReadout):
        return bool(readout.hidden_rows) or readout.params.needs_host
    return readout.with_all if isinstance(readout, ScoreReadout) else readout is not None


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
    return results_of(spans, _logit_rows(stage, sampler, spans, rows))


def results_of(spans: Sequence[Span], logits: Iterator[LogitRow]) -> list[SpanResult]:
    """Each span's result, from the logits of the rows that its readout reads."""
    results = []
    for span in spans:
        if span.readout is None:
            results.append(_EMPTY_RESULT)
            continue
        own = islice(logits, span.readout.rows)
        try:
            if isinstance(span.readout, SampleReadout):
                results.append(_sample_span(span, span.readout, own))
            else:
                assert isinstance(span.readout, ScoreReadout)
                results.append(_score_span(span.readout, own))
        except SamplingError as error:
            results.append(SpanResult(error=str(error)))
        for _ in own:  # skip the rows after a rejected draft or an error
            pass
    return results


def _logit_rows(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> Iterator[LogitRow]:
    sampled: list[SampledRow | None] = []
    for span in spans:
        if isinstance(readout := span.readout, SampleReadout):
            first = len(span.tokens) - readout.samples + 1
            sampled += [None] * len(readout.targets)
            sampled += [(readout, span.start + at, span.tokens[first:at]) for at in range(first, len(span.tokens) + 1)]
        elif readout:
            sampled += [None] * readout.rows
    adapters = read_row_adapters(spans) if any(span.adapter is not None for span in spans) else []
    for start in range(0, len(rows), LOGIT_ROWS):
        part = slice(start, start + LOGIT_ROWS)
        logits, runner = stage.logits(rows[part], adapters[part]), stage.kernel_runner
        drawn = sampler.sample_rows(runner, logits, sampled[part]) if runner else {}
        yield from (_HostRow(sampler, row, drawn.get(index)) for index, row in enumerate(logits))


def _score_span(readout: ScoreReadout, logits: Iterator[LogitRow]) -> SpanResult:
    logprobs, distributions = [], []
    for tokens, row in zip(readout.candidates, logits, strict=True):
        logprobs.append(row.logprobs(tokens, with_best=readout.with_best))
        if readout.with_all:
            assert isinstance(row, _HostRow)
            distributions.append(row.sampler.distribution(row.logits))
    return SpanResult(candidate_logprobs=logprobs, distributions=distributions)


def _score_target(row: LogitRow, target: int, params: SamplingParams) -> Logprob:
    if params.ranked_targets is None:
        return row.score(target, params.logprobs or 0)
    assert isinstance(row, _HostRow)
    return row.sampler.score(row.logits, target, params.ranked_targets, ranked=True)


def _sample_span(span: Span, readout: SampleReadout, logits: Iterator[LogitRow]) -> SpanResult:
    alternatives = readout.params.logprobs
    scores = [_score_target(next(logits), target, readout.params) for target in readout.targets]
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    # `following` is the index within the span of the token that each row predicts.
    for following, row in enumerate(logits, len(span.tokens) - readout.samples + 1):
        tokens.append(row.sample(readout, span.start + following, tokens))
        if alternatives is not None:
            logprobs.append(row.score(tokens[-1], alternatives))
        if following < len(span.tokens) and tokens[-1] != span.tokens[following]:
            break
    return SpanResult(tokens, logprobs, scores)
