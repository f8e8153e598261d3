"""Turns the last stage's rows into each span's result. Logits exist only a slice at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice

from shoal.backends.contract import LOGIT_ROWS, Logprob, Readout, Span, SpanResult, Stage
from shoal.backends.sampling import Sampler, SamplingError
from shoal.checkpoints.blocks import Floats

_NOTHING = SpanResult()


def read_out(stage: Stage, sampler: Sampler, spans: Sequence[Span], rows: Floats) -> list[SpanResult]:
    logits = (
        row for start in range(0, len(rows), LOGIT_ROWS) for row in stage.logits(rows[start : start + LOGIT_ROWS])
    )
    results = []
    for span in spans:
        if span.readout is None:
            results.append(_NOTHING)
            continue
        own = islice(logits, span.readout.rows)
        try:
            results.append(_read_span(sampler, span, span.readout, own))
        except SamplingError as error:
            results.append(SpanResult(error=str(error)))
        for _ in own:  # the rows after a rejected draft or an error
            pass
    return results


def _read_span(sampler: Sampler, span: Span, readout: Readout, logits: Iterator[Floats]) -> SpanResult:
    alternatives = readout.policy.logprobs
    scores = [sampler.score(next(logits), target, alternatives or 0) for target in readout.targets]
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    # `following` is the index within the span of the token that each row predicts.
    for following, row in enumerate(logits, len(span.tokens) - readout.samples + 1):
        tokens.append(sampler.sample(row, readout, span.start + following, tokens))
        if alternatives is not None:
            logprobs.append(sampler.score(row, tokens[-1], alternatives))
        if following < len(span.tokens) and tokens[-1] != span.tokens[following]:
            break
    return SpanResult(tokens, logprobs, scores)
