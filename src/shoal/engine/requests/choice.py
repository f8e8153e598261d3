"""One of a request's `n` answers. It builds each step's span, and turns the span's result into a chunk."""

from array import array
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shoal.backends.contract import Logprob, Readout, SamplingParams, Span, SpanResult
from shoal.engine.requests.line_limits import LineCutter, LineLimits
from shoal.engine.requests.prompt_pictures import PromptPictures
from shoal.engine.requests.results import Chunk, Usage
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence
from shoal.models.readouts import Classify, Pool
from shoal.text.chat.reasoning import ReasoningRules, ReasoningTracker
from shoal.text.constraints.matcher import Matcher
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class OutputRules:
    """How a request's tokens are chosen, decoded and ended. All its choices share this."""

    params: SamplingParams
    vocabulary: Vocabulary
    stops: Items[str]
    stop_tokens: frozenset[int]
    matcher: Matcher | None  # at the start of the grammar; never advanced
    pooling: Pool | Classify | None  # the answer is an embedding or a score
    starts_text: bool  # a chat's reply, whose leading space is dropped, and not a continuation
    pools_last_row: bool = False  # a decoder's prompt is chunked and cached, and only its last row is read
    line_limits: LineLimits | None = None
    reasoning: ReasoningRules | None = None
    marker_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text, for a reply's parser


class Choice:
    def __init__(
        self, index: int, sequence: Sequence, rules: OutputRules, *, seed: int, number: int, limit: int
    ) -> None:
        self.index, self.sequence = index, sequence
        self.prompt_length = len(sequence.tokens)
        self.began = self.first_token_at = self.last_token_at = 0.0
        self._rules, self._seed, self._number = rules, seed, number
        self._limit = limit  # tokens to generate
        self._text = Detokenizer(rules.vocabulary, rules.stops, starts_text=rules.starts_text, kept=rules.marker_tokens)
        self._reasoning = ReasoningTracker(rules.reasoning, rules.vocabulary) if rules.reasoning else None
        self._matcher: Matcher | None = None
        self._lines = LineCutter(rules.line_limits) if rules.line_limits else None
        self._scores: list[Logprob] = []
        self.pictures: PromptPictures | None = None
        self.second_text = 0  # as in `Readout`
        self._plain = sequence.sampling = Readout(rules.params, seed, number)

    @property
    def remaining(self) -> int:
        """Tokens that it may yet generate."""
        return self._limit - self.sequence.generated

    def set_pictures(self, pictures: PromptPictures) -> None:
        self.pictures = pictures
        self.sequence.pictures, self.sequence.unencoded_end = pictures.digests, pictures.unencoded_end

    def fit_within(self, tokens: int) -> bool:
        """Limit the answer to a KV pool of so many tokens. False if the sequence is too long for that already."""
        if len(self.sequence.tokens) + (self._limit > 0) > tokens:
            return False
        self._limit = min(self._limit, tokens - self.prompt_length)
        return True

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        """The first drafts, up to one that would end the answer, pass the thinking budget or break the grammar."""
        drafts = drafts[: max(0, self.remaining - 1)]
        if self._reasoning and (left := self._reasoning.tokens_left) is not None:
            drafts = drafts[: max(0, left - 1)]
        drafts = drafts[: next((i for i, token in enumerate(drafts) if token in self._rules.stop_tokens), None)]
        matcher = self._grammar()
        return drafts[: matcher.count_valid(drafts)] if matcher and drafts else drafts

    def span(self, scheduled: ScheduledSpan, drafts: list[int]) -> Span:
        sequence, rules, end = self.sequence, self._rules, scheduled.start + scheduled.count
        pages = [table[:] for table in sequence.pages]
        if rules.pooling:
            rows = 1 if rules.pools_last_row else end
            pooled = Readout(rules.params, samples=rows, pooling=rules.pooling, second_text=self.second_text)
            own, is_whole = sequence.tokens[scheduled.start : end], end == len(sequence.tokens)
            return Span(scheduled.start, own, pages, pooled if is_whole else None, state=scheduled.state)
        samples = int(end == len(sequence.tokens) and self._limit > 0)
        masks: Items[bytes] = ()
        if samples and (matcher := self._grammar()):
            masks = matcher.masks(drafts)
            drafts = drafts[: len(masks) - 1]
        if samples and self._reasoning and (forced := self._forced_token(self._reasoning)) is not None:
            masks = [(1 << forced).to_bytes(rules.vocabulary.size // 8 + 1, "little")]
        targets: Items[int] = ()
        if sequence.next_unscored is not None:
            targets = sequence.tokens[max(sequence.next_unscored, scheduled.start) + 1 : end + 1]
            # Rows are read from a span's end, so the prompt's last row is read even when nothing is generated.
            samples = int(end == len(sequence.tokens))
        readout: Readout | None = self._plain if samples else None
        if targets or masks or drafts or (samples and rules.params.needs_history):
            history = sequence.tokens[:] if samples and rules.params.needs_history else ()
            readout = Readout(
                rules.params,
                self._seed,
                self._number,
                samples + len(drafts),
                targets,
                history,
                self.prompt_length,
                masks,
            )
        tokens = sequence.tokens[scheduled.start : end] + array("i", drafts)
        span = Span(scheduled.start, tokens, pages, readout, state=scheduled.state, adapter=sequence.group.adapter)
        return self.pictures.applied_to(span) if self.pictures else span

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        """Take in a span's result. The chunk has only the tokens up to a stop; None while the prompt is unfinished."""
        sequence, rules = self.sequence, self._rules
        if sequence.next_unscored is not None:
            self._scores += result.scores
            sequence.next_unscored += len(result.scores)
        if scheduled.start + scheduled.count < len(sequence.tokens):
            return None
        reason: Literal["stop", "length"] | None = None if self._limit else "length"
        text, taken = "", 0
        for token in result.tokens[: self._limit]:
            taken += 1
            if token in rules.stop_tokens:
                reason = "stop"
                break
            piece = self._split(self._reasoning, self._text.decode(token)) if self._reasoning else self._text.add(token)
            text += self._lines.keep(piece, now - (self.first_token_at or now)) if self._lines else piece
            if self._matcher:
                self._matcher.accept(token)
            if self._text.matched or (self._matcher and self._matcher.complete):
                reason = "stop"
            elif sequence.generated + taken >= self._limit or (self._lines and self._lines.has_cut):
                reason = "length"
            if reason:
                break
        self.first_token_at, self.last_token_at = self.first_token_at or now, now
        seconds = self.first_token_at - self.began, now - self.first_token_at
        usage = Usage(self.prompt_length, sequence.cached or 0, sequence.generated + taken, *seconds)
        scores, self._scores, sequence.next_unscored = self._scores, [], None
        text += self._split(self._reasoning, "", last=True) if reason and self._reasoning else ""
        text += self._text.finish() if reason and not (self._lines and self._lines.has_cut) else ""
        tokens, logprobs = result.tokens[:taken], result.logprobs[:taken]
        return Chunk(self.index, text, tokens, usage, reason, self._text.matched, logprobs, scores, result.embedding)

    def _split(self, reasoning: ReasoningTracker, text: str, *, last: bool = False) -> str:
        """The text to give out. Stop strings apply only to what follows the reasoning."""
        before, answer = reasoning.add(text, last=last)
        self._reasoning = None if reasoning.in_answer else reasoning
        return before + self._text.until_stop(answer)

    def _forced_token(self, reasoning: ReasoningTracker) -> int | None:
        """What closes the reasoning at its budget. A character that was begun is finished first."""
        token = None if self._text.is_inside_character else reasoning.forced_token()
        is_banned = token is not None and self._rules.params.bias.get(token) == -np.inf
        return None if is_banned else token

    def _grammar(self) -> Matcher | None:
        if self._rules.matcher and not self._matcher:
            self._matcher = self._rules.matcher.copy()
        return self._matcher
