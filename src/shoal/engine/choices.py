"""A request's choices, one for each sequence that it runs. Each kind of request has its own kind of choice."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shoal.backends.contract import (
    PoolReadout,
    SampleReadout,
    SamplingParams,
    ScoreReadout,
    Span,
    SpanReadout,
    SpanResult,
)
from shoal.engine.discouraging import BiasRule, biases
from shoal.engine.pictures import PromptPictures
from shoal.engine.request import (
    LineLimits,
)
from shoal.engine.results import Chunk, ScoredTokens, Usage
from shoal.engine.scheduling.prediction import PredictionCursor
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence
from shoal.models import maths
from shoal.text.chat.questions import Label
from shoal.text.chat.reasoning import ReasoningRules, ReasoningTracker
from shoal.text.constraints.matcher import Matcher
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.vocabulary import Vocabulary

_KEPT_BASELINES = 1024


class Choice(ABC):
    """Builds its sequence's span for each step, and turns the span's result into a chunk."""

    is_internal = False  # its chunk doesn't go to the request's reader

    def __init__(self, index: int, sequence: Sequence) -> None:
        self.index, self.sequence = index, sequence
        self.prompt_length = len(sequence.tokens)
        self.began = self.first_token_at = self.last_token_at = 0.0
        self.pictures: PromptPictures | None = None

    @property
    def remaining(self) -> int:
        """Tokens that it may yet generate."""
        return 0

    def fit_within(self, tokens: int) -> bool:
        """Limit the answer to a KV pool of so many tokens. Returns False if the sequence is too long already."""
        return len(self.sequence.tokens) <= tokens

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        return []

    @abstractmethod
    def span(self, scheduled: ScheduledSpan, drafts: list[int], draft_masks: list[bytes]) -> Span: ...

    @abstractmethod
    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        """Take in a span's result. Returns None while there is nothing to tell the reader."""

    def _span(self, scheduled: ScheduledSpan, readout: SpanReadout | None, drafts: Items[int] = ()) -> Span:
        sequence, start = self.sequence, scheduled.start
        tokens = sequence.tokens[start : start + scheduled.count] + array("i", drafts)
        pages = [table[:] for table in sequence.pages]
        group = sequence.group
        added = group.added_embeddings(tokens) if group.added_embeddings else None
        span = Span(start, tokens, pages, readout, state=scheduled.state, adapter=group.adapter, added_embeddings=added)
        return self.pictures.applied_to(span) if self.pictures else span

    def _prompt_usage(self, now: float) -> Usage:
        return Usage(self.prompt_length, self.sequence.cached or 0, 0, now - self.began, 0.0)


@dataclass(frozen=True, slots=True)
class OutputRules:
    """How a request's tokens are chosen, decoded and ended. All its choices share this."""

    params: SamplingParams
    vocabulary: Vocabulary
    stops: Items[str] = ()
    stop_tokens: frozenset[int] = frozenset()
    matcher: Matcher | None = None  # at the start of the grammar; never advanced
    starts_text: bool = False  # a chat's reply, whose leading space is dropped
    line_limits: LineLimits | None = None
    reasoning: ReasoningRules | None = None
    shown_tokens: Collection[int] = ()  # special tokens that stay in the text
    keeps_stop: bool = False  # the stop string or the end token stays in the text
    min_tokens: int = 0
    bias_rules: Items[BiasRule] = ()
    allowed: bytes = b""  # a mask of `allowed_token_ids`
    prediction: str = ""  # the tokens that the answer is expected to have, from `as_characters`


class Generation(Choice):
    """Samples one answer, detokenises it and ends it. `number` counts among its prompt's `n` choices."""

    def __init__(
        self, index: int, sequence: Sequence, rules: OutputRules, *, seed: int, number: int, limit: int
    ) -> None:
        super().__init__(index, sequence)
        self._rules, self._seed, self._number = rules, seed, number
        sequence.most_generated = limit
        self._text = Detokenizer(
            rules.vocabulary,
            rules.stops,
            starts_text=rules.starts_text,
            kept=rules.shown_tokens,
            keeps_stop=rules.keeps_stop,
        )
        self._reasoning = ReasoningTracker(rules.reasoning, rules.vocabulary) if rules.reasoning else None
        self._lines = _LineCutter(rules.line_limits) if rules.line_limits else None
        self._plain = sequence.sampling = SampleReadout(rules.params, seed, number)
        sequence.prediction = PredictionCursor(rules.prediction) if rules.prediction else None
        self._followed: set[int] = set()  # the prediction's positions whose tokens came when they were expected

    @property
    def remaining(self) -> int:
        return self.sequence.most_generated - self.sequence.generated

    def fit_within(self, tokens: int) -> bool:
        if len(self.sequence.tokens) + (self.sequence.most_generated > 0) > tokens:
            return False
        self.sequence.most_generated = min(self.sequence.most_generated, tokens - self.prompt_length)
        return True

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        """Cut the drafts before one that would end the answer or pass the thinking budget."""
        drafts = drafts[: max(0, self.remaining - 1)]
        if self._reasoning and (left := self._reasoning.tokens_left) is not None:
            drafts = drafts[: max(0, left - 1)]
        return drafts[: next((i for i, token in enumerate(drafts) if token in self._rules.stop_tokens), None)]

    def span(self, scheduled: ScheduledSpan, drafts: list[int], draft_masks: list[bytes]) -> Span:
        sequence, rules, end = self.sequence, self._rules, scheduled.start + scheduled.count
        samples = int(end == len(sequence.tokens) and sequence.most_generated > 0)
        masks = self._masks(len(drafts), draft_masks) if samples else ()
        targets: Items[int] = ()
        if sequence.next_unscored is not None:
            targets = sequence.tokens[max(sequence.next_unscored, scheduled.start) + 1 : end + 1]
            # Rows are read from a span's end, so the prompt's last row is read even when nothing is generated.
            samples = int(end == len(sequence.tokens))
        readout: SampleReadout | None = self._plain if samples else None
        added = (
            biases(rules.bias_rules, sequence.tokens, sequence.generated, drafts)
            if samples and rules.bias_rules
            else ()
        )
        if targets or masks or drafts or any(added) or (samples and rules.params.needs_history):
            history = sequence.tokens[:] if samples and rules.params.needs_history else ()
            readout = SampleReadout(
                rules.params,
                self._seed,
                self._number,
                samples + len(drafts),
                targets,
                history,
                self.prompt_length,
                masks,
                biases=added,
            )
        return self._span(scheduled, readout, drafts)

    def _masks(self, drafts: int, draft_masks: list[bytes]) -> Items[bytes]:
        """The tokens that are allowed next, and after each draft. Empty if all are."""
        rules, allowed = self._rules, self._rules.allowed
        if self._reasoning and (forced := self._forced_token(self._reasoning)) is not None:
            return [mask_of([forced], rules.vocabulary.size)]
        if not (matcher := self.sequence.matcher or rules.matcher):
            return [allowed] * (1 + drafts) if allowed else ()
        assert matcher.mask
        masks = [matcher.mask, *draft_masks[:drafts]]
        return [_both(mask, allowed) for mask in masks] if allowed else masks

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        """The chunk has only the tokens up to a stop."""
        sequence, rules = self.sequence, self._rules
        if sequence.next_unscored is not None:
            sequence.scores += result.scores
            sequence.next_unscored += len(result.scores)
        if scheduled.start + scheduled.count < len(sequence.tokens):
            return None
        reason: Literal["stop", "length"] | None = None if sequence.most_generated else "length"
        text, taken, last = "", 0, None
        for token in result.tokens[: sequence.most_generated]:
            taken += 1
            self._text.may_stop = sequence.generated + taken > rules.min_tokens
            if token in rules.stop_tokens:
                reason, last = "stop", token if rules.keeps_stop else None
                break
            piece = self._add_before_answer(self._reasoning, token) if self._reasoning else self._text.add(token)
            text += self._lines.keep(piece, now - (self.first_token_at or now)) if self._lines else piece
            if rules.matcher:
                sequence.matcher = sequence.matcher or rules.matcher.copy()
                sequence.matcher.accept(token)
            if self._text.matched or (sequence.matcher and sequence.matcher.complete):
                reason = "stop"
            elif sequence.generated + taken >= sequence.most_generated or (self._lines and self._lines.has_cut):
                reason = "length"
            if reason:
                break
        self.first_token_at, self.last_token_at = self.first_token_at or now, now
        seconds = self.first_token_at - self.began, now - self.first_token_at
        predicted = self._follow_prediction(result.tokens[:taken], last=bool(reason))
        usage = Usage(self.prompt_length, sequence.cached or 0, sequence.generated + taken, *seconds, *predicted)
        scores, sequence.next_unscored = sequence.scores[:], None
        text += self._split(self._reasoning, "", last=True) if reason and self._reasoning else ""
        text += self._text.finish() if reason and not (self._lines and self._lines.has_cut) else ""
        text += "" if last is None else self._text.decode(last)
        tokens, logprobs = result.tokens[:taken], result.logprobs[:taken]
        return Chunk(self.index, text, tokens, usage, reason, self._text.matched, logprobs, scores)

    def _follow_prediction(self, tokens: Items[int], *, last: bool) -> tuple[int, int]:
        """Returns the prediction's accepted tokens so far, and its rejected ones once the answer has ended."""
        if not (cursor := self.sequence.prediction):
            return 0, 0
        for token in tokens:
            if token == cursor.expected:
                self._followed.add(cursor.position)
            cursor.advance(token)
        return len(self._followed), cursor.size - len(self._followed) if last else 0

    def _add_before_answer(self, reasoning: ReasoningTracker, token: int) -> str:
        """Add a token while the answer has no text yet. A special token outside the reasoning may still be a stop."""
        text = self._split(reasoning, self._text.decode(token))
        return text + self._text.add_hidden(token) if self._text.hides(token) and not reasoning.is_inside else text

    def _split(self, reasoning: ReasoningTracker, text: str, *, last: bool = False) -> str:
        """Return the text that is ready to send. Stop strings apply only to what follows the reasoning."""
        before, answer = reasoning.add(text, last=last)
        self._reasoning = None if reasoning.in_answer else reasoning
        return before + self._text.until_stop(answer)

    def _forced_token(self, reasoning: ReasoningTracker) -> int | None:
        """The token that closes the reasoning once its budget is spent. A partial character is finished first."""
        token = None if self._text.is_inside_character else reasoning.forced_token()
        if token is None:
            return None
        rules, sequence = self._rules, self.sequence
        (bias,) = biases(rules.bias_rules, sequence.tokens, sequence.generated, ())
        is_banned = -np.inf in (rules.params.bias.get(token), bias.get(token))
        return None if is_banned or (rules.allowed and not rules.allowed[token // 8] >> token % 8 & 1) else token


def mask_of(tokens: Items[int], size: int) -> bytes:
    is_allowed = np.zeros(size, np.bool_)
    is_allowed[list(tokens)] = True
    return np.packbits(is_allowed, bitorder="little").tobytes()


def _both(first: bytes, second: bytes) -> bytes:
    size = min(len(first), len(second))
    return (np.frombuffer(first, np.uint8, size) & np.frombuffer(second, np.uint8, size)).tobytes()


class _LineCutter:
    """Applies `LineLimits` to one choice's text, as it comes."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._indent: int | None = None  # of the current line, while it has only whitespace
        self.has_cut = False

    def keep(self, text: str, seconds: float) -> str:
        """The part of `text` that is within the limits. `seconds` have passed since the first token."""
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._limits.min_indent:
                self.has_cut = True
                return text[:at]
            elif character == "\n" and seconds > self._limits.seconds:
                self.has_cut = True
                return text[: at + 1]
            else:
                self._indent = 0 if character == "\n" else None
        return text


class LabelScorer(Choice):
    """Scores several labels after one prompt, which is computed once.

    The sequence is the prompt and one label. The next label takes that one's place, in the same pages.
    The prompt's last row scores every label's first token, and a label's own rows score its other tokens and its end.
    """

    def __init__(self, index: int, sequence: Sequence, labels: Items[Label], baseline: Items[float] = ()) -> None:
        super().__init__(index, sequence)
        self._labels, self._current, self._baseline = labels, 0, baseline
        self._logprobs: list[float] = []  # of each label, as far as it is scored
        self._next_row = self.prompt_length - 1  # the first position whose logits are still needed
        sequence.label_start, sequence.tokens = self.prompt_length, sequence.tokens + array("i", labels[0].tokens)

    def fit_within(self, tokens: int) -> bool:
        return self.prompt_length + max(len(label.tokens) for label in self._labels) <= tokens

    def span(self, scheduled: ScheduledSpan, drafts: list[int], draft_masks: list[bytes]) -> Span:
        rows = range(max(scheduled.start, self._next_row), scheduled.start + scheduled.count)
        return self._span(scheduled, ScoreReadout([self._candidates(row) for row in rows]) if rows else None)

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        """The only chunk comes after the last label."""
        sequence = self.sequence
        for logprobs in result.candidate_logprobs:
            if self._next_row < self.prompt_length:
                self._logprobs = list(logprobs)
            else:
                self._logprobs[self._current] += maths.log_sum_exp(logprobs)
            self._next_row += 1
        if self._next_row < len(sequence.tokens):
            return None
        self._current += 1
        if self._current < len(self._labels):
            sequence.tokens[self.prompt_length :] = array("i", self._labels[self._current].tokens)
            sequence.computed = self._next_row = self.prompt_length
            sequence.failures = 0
            return None
        usage, scores = self._prompt_usage(now), self._logprobs
        return Chunk(self.index, "", (), usage, "stop", _label_logprobs=scores, _baseline_logprobs=self._baseline)

    def _candidates(self, row: int) -> Items[int]:
        if row < self.prompt_length:
            return [label.tokens[0] for label in self._labels]
        return self.sequence.tokens[row + 1 : row + 2] or self._labels[self._current].ends


class BaselineScorer(LabelScorer):
    """Fills in `scores` for the choices that have this baseline, and keeps them in `known` for later requests."""

    is_internal = True

    def __init__(
        self, index: int, sequence: Sequence, labels: Items[Label], known: dict[bytes, list[float]], key: bytes
    ) -> None:
        super().__init__(index, sequence, labels)
        self.scores: list[float] = []
        self._known, self._key = known, key

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        if chunk := super().advance(scheduled, result, now):
            self.scores += chunk._label_logprobs
            self._known[self._key] = self.scores
            if len(self._known) > _KEPT_BASELINES:
                del self._known[next(iter(self._known))]
        return chunk


class ContinuationScorer(Choice):
    """Scores several continuations of one prompt, which is computed once. They take turns after it, as labels do.

    The prompt's last row scores every first token, and no continuation's last token is computed.
    """

    def __init__(self, index: int, sequence: Sequence, continuations: Items[Items[int]], *, with_all: bool) -> None:
        super().__init__(index, sequence)
        self._continuations, self._with_all = continuations, with_all
        self._scored = [ScoredTokens() for _ in continuations]
        self._longer = [number for number, each in enumerate(continuations) if len(each) > 1]  # those that are left
        self._next_row = self.prompt_length - 1
        if self._longer:
            sequence.label_start, sequence.tokens = self.prompt_length, sequence.tokens[:]
            sequence.tokens.extend(continuations[self._longer[0]][:-1])

    def fit_within(self, tokens: int) -> bool:
        return self.prompt_length + max(map(len, self._continuations)) - 1 <= tokens

    def span(self, scheduled: ScheduledSpan, drafts: list[int], draft_masks: list[bytes]) -> Span:
        rows = range(max(scheduled.start, self._next_row), scheduled.start + scheduled.count)
        at = self.prompt_length - 1
        candidates = [[self._continuations[each][row - at] for each in self._scored_at(row)] for row in rows]
        return self._span(
            scheduled, ScoreReadout(candidates, with_best=True, with_all=self._with_all) if rows else None
        )

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        sequence = self.sequence
        for row, (*logprobs, best) in enumerate(result.candidate_logprobs):
            for number, logprob in zip(self._scored_at(self._next_row), logprobs, strict=True):
                own = self._scored[number]
                own.logprobs.append(logprob)
                own.is_greedy &= logprob == best
                own.distributions += result.distributions[row : row + 1]
            self._next_row += 1
        if self._next_row < len(sequence.tokens):
            return None
        del self._longer[:1]
        if not self._longer:
            return Chunk(self.index, "", (), self._prompt_usage(now), "stop", _continuations=self._scored)
        sequence.tokens[self.prompt_length :] = array("i", self._continuations[self._longer[0]][:-1])
        sequence.computed = self._next_row = self.prompt_length
        sequence.failures = 0
        return None

    def _scored_at(self, row: int) -> Items[int]:
        """The continuations that have a token after this position."""
        return range(len(self._continuations)) if row < self.prompt_length else self._longer[:1]


class Pooler(Choice):
    """Reads an embedding, or a reranker's score, from the span that ends the prompt."""

    def __init__(self, index: int, sequence: Sequence, readout: PoolReadout) -> None:
        super().__init__(index, sequence)
        self._readout = readout

    def span(self, scheduled: ScheduledSpan, drafts: list[int], draft_masks: list[bytes]) -> Span:
        return self._span(scheduled, self._readout if self._ends_prompt(scheduled) else None)

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        if not self._ends_prompt(scheduled):
            return None
        return Chunk(self.index, "", (), self._prompt_usage(now), "stop", _embedding=result.embedding)

    def _ends_prompt(self, scheduled: ScheduledSpan) -> bool:
        return scheduled.start + scheduled.count == self.prompt_length
