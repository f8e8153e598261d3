"""A request's choices, one for each sequence that it runs. Each kind of request has its own kind of choice."""

import hashlib
import math
import secrets
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

import numpy as np

from shoal._errors import ContextError, RequestError
from shoal.backends.contract import (
    PoolReadout,
    SampleReadout,
    SamplingParams,
    ScoreReadout,
    Span,
    SpanReadout,
    SpanResult,
)
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.pictures import PromptPictures
from shoal.engine.request import (
    Baseline,
    GenerateRequest,
    LineLimits,
    PoolRequest,
    Request,
    ScoreRequest,
    check_count,
    check_purpose,
    prediction_tokens,
    sampling_constraint,
    sampling_value,
)
from shoal.engine.results import Chunk, Usage
from shoal.engine.scheduling.prediction import PredictionCursor, as_characters
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence, SequenceGroup
from shoal.models import maths
from shoal.models.spec import ModelSpec, Sample
from shoal.options import SAMPLING_DEFAULTS
from shoal.text.chat.questions import Label
from shoal.text.chat.reasoning import ReasoningRules, ReasoningTracker
from shoal.text.constraints.matcher import Matcher
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.vocabulary import Vocabulary, check_tokens

# A template may open the reply with a few tokens, such as <think>, that it leaves out once the reply is history.
_GENERATION_PROMPT_TOKENS = 8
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
        span = Span(start, tokens, pages, readout, state=scheduled.state, adapter=sequence.group.adapter)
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
    marker_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text, for a reply's parser
    prediction: str = ""  # the tokens that the answer is expected to have, from `as_characters`


class Generation(Choice):
    """Samples one answer, detokenises it and ends it. `number` counts among its prompt's `n` choices."""

    def __init__(
        self, index: int, sequence: Sequence, rules: OutputRules, *, seed: int, number: int, limit: int
    ) -> None:
        super().__init__(index, sequence)
        self._rules, self._seed, self._number = rules, seed, number
        sequence.most_generated = limit
        self._text = Detokenizer(rules.vocabulary, rules.stops, starts_text=rules.starts_text, kept=rules.marker_tokens)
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
        masks: Items[bytes] = ()
        if samples and (matcher := sequence.matcher or rules.matcher):
            assert matcher.mask
            masks = [matcher.mask, *draft_masks[: len(drafts)]]
        if samples and self._reasoning and (forced := self._forced_token(self._reasoning)) is not None:
            masks = [(1 << forced).to_bytes(rules.vocabulary.size // 8 + 1, "little")]
        targets: Items[int] = ()
        if sequence.next_unscored is not None:
            targets = sequence.tokens[max(sequence.next_unscored, scheduled.start) + 1 : end + 1]
            # Rows are read from a span's end, so the prompt's last row is read even when nothing is generated.
            samples = int(end == len(sequence.tokens))
        readout: SampleReadout | None = self._plain if samples else None
        if targets or masks or drafts or (samples and rules.params.needs_history):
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
            )
        return self._span(scheduled, readout, drafts)

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        """The chunk has only the tokens up to a stop."""
        sequence, rules = self.sequence, self._rules
        if sequence.next_unscored is not None:
            sequence.scores += result.scores
            sequence.next_unscored += len(result.scores)
        if scheduled.start + scheduled.count < len(sequence.tokens):
            return None
        reason: Literal["stop", "length"] | None = None if sequence.most_generated else "length"
        text, taken = "", 0
        for token in result.tokens[: sequence.most_generated]:
            taken += 1
            if token in rules.stop_tokens:
                reason = "stop"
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
        is_banned = token is not None and self._rules.params.bias.get(token) == -np.inf
        return None if is_banned else token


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


class _BaselineScorer(LabelScorer):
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


def make_choices(request: Request, model: LoadedModel) -> tuple[SequenceGroup, list[Choice]]:
    """Check a request against a model, and make its choices. It may compile a grammar, so call it off the step loop."""
    spec = model.card.spec
    check_purpose(model, request.purpose if isinstance(request, PoolRequest) else "generate")
    check_count(len(request.prompts), request.n)
    needs_room = isinstance(request, GenerateRequest) and request.sampling.max_tokens != 0
    for prompt in request.prompts:
        if not prompt:
            raise RequestError("prompt is empty, and this model adds no start token; give it some text", "prompt")
        if len(prompt) + needs_room > model.ctx_size:
            raise ContextError(len(prompt), model.ctx_size)
        check_tokens(prompt, spec.vocabulary, "prompt")

    group = SequenceGroup(request.priority, request.sender, request.uses_cache, spec.causal)
    group.adapter, adapter_digest = model.find_adapter(request.adapter)
    group.salt = _cache_salt(request, adapter_digest)
    prompts = [array("i", prompt) for prompt in request.prompts]
    choices: list[Choice]
    if isinstance(request, GenerateRequest):
        choices = list(_generations(request, model, group, prompts))
    elif isinstance(request, ScoreRequest):
        choices = list(_label_scorers(request, model, group, prompts))
    else:
        assert isinstance(request, PoolRequest)
        choices = list(_poolers(request, spec, group, prompts))

    for index, tokens in enumerate(prompts):
        branches = _likely_branches(tokens, model.vocabulary.end_tokens)
        pictures = request.pictures[index] if request.pictures else ()
        placed = PromptPictures(pictures, tokens, spec.pictures) if pictures and spec.pictures else None
        for choice in choices[index * request.n : (index + 1) * request.n]:
            choice.sequence.likely_branches, choice.pictures = branches, placed
            if placed:
                placed.attach(choice.sequence, keep_whole=spec.unsplit_tokens > 0)
    return group, choices


def _cache_salt(request: Request, adapter_digest: bytes) -> bytes:
    if not request.uses_cache:
        return secrets.token_bytes(32)
    return hashlib.sha256(
        repr((adapter_digest, request.sender.cache_owner, request.sender.cache_salt)).encode()
    ).digest()


def _generations(
    request: GenerateRequest, model: LoadedModel, group: SequenceGroup, prompts: "list[array[int]]"
) -> Iterator[Generation]:
    sampling, rules = request.sampling, _output_rules(request, model)
    max_tokens = sampling_value("max_tokens", sampling, model)
    for index, tokens in enumerate(prompts):
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        available = model.ctx_size - len(tokens)
        limit = available if max_tokens is None else min(available, max_tokens)
        for number in range(sampling.n):
            sequence = Sequence(group, tokens, next_unscored=0 if sampling.prompt_logprobs else None)
            yield Generation(index * sampling.n + number, sequence, rules, seed=seed, number=number, limit=limit)


def _output_rules(request: GenerateRequest, model: LoadedModel) -> OutputRules:
    sampling, vocabulary, size = request.sampling, model.vocabulary, model.card.spec.vocabulary
    check_tokens(sampling.logit_bias, size, "logit_bias")
    check_tokens(sampling.stop_token_ids, size, "stop_token_ids")
    banned = {token: -math.inf for token in vocabulary.config.suppressed if 0 <= token < size}
    params = SamplingParams(
        bias=banned | dict(sampling.logit_bias),
        repetition_window=sampling.repetition_window,
        logprobs=sampling.top_logprobs if sampling.logprobs or sampling.top_logprobs else None,
        **{name: sampling_value(name, sampling, model) for name in SAMPLING_DEFAULTS},
    )
    constraint = request.constraint or sampling_constraint(sampling)
    # Under a constraint an end token means that the output is complete, so it always ends the answer.
    end_tokens = vocabulary.end_tokens if constraint or not sampling.ignore_eos else frozenset()
    stops = sampling.stop or (() if constraint or sampling.ignore_eos else vocabulary.config.preset.stops)
    reasoning = request.reply.reasoning_rules
    tracks_reasoning = reasoning and (stops or reasoning.budget is not None)
    return OutputRules(
        params=params,
        vocabulary=vocabulary,
        stops=stops,
        stop_tokens=end_tokens | frozenset(sampling.stop_token_ids),
        matcher=model.grammars.compile(constraint) if constraint else None,
        starts_text=request.starts_text and not constraint,
        line_limits=request.line_limits,
        reasoning=reasoning if tracks_reasoning else None,
        marker_tokens=request.reply.marker_tokens,
        prediction=as_characters(prediction_tokens(request.prediction, model)),
    )


def _label_scorers(
    request: ScoreRequest, model: LoadedModel, group: SequenceGroup, prompts: "list[array[int]]"
) -> list[LabelScorer]:
    """One for each prompt, and then one for each baseline whose scores aren't known."""
    internal: list[LabelScorer] = []
    scores: dict[Baseline | None, Items[float]] = {None: ()}
    for baseline in dict.fromkeys(filter(None, request.baselines)):
        key = hashlib.sha256(group.salt + baseline.prompt.tobytes() + repr(baseline.labels).encode()).digest()
        if (known := model.baselines.get(key)) is None:
            sequence, index = Sequence(group, baseline.prompt), len(prompts) + len(internal)
            internal.append(scorer := _BaselineScorer(index, sequence, baseline.labels, model.baselines, key))
            known = scorer.scores
        scores[baseline] = known
    given = zip_longest(prompts, request.labels, request.baselines)
    own = [
        LabelScorer(i, Sequence(group, tokens), labels, scores[each]) for i, (tokens, labels, each) in enumerate(given)
    ]
    return own + internal


def _poolers(
    request: PoolRequest, spec: ModelSpec, group: SequenceGroup, prompts: "list[array[int]]"
) -> Iterator[Pooler]:
    assert not isinstance(spec.readout, Sample)
    for index, tokens in enumerate(prompts):
        rows = len(tokens) if spec.outputs_every_row else 1
        second_text = request.second_texts[index] if request.second_texts else 0
        yield Pooler(index, Sequence(group, tokens), PoolReadout(spec.readout, rows, second_text))


def _likely_branches(prompt: "array[int]", end_tokens: frozenset[int]) -> tuple[int, ...]:
    """Where later prompts may diverge from this one: after its first message, and before its generation prompt."""
    first_end = min((prompt.index(token) + 1 for token in end_tokens if token in prompt), default=0)
    return first_end, max(0, len(prompt) - _GENERATION_PROMPT_TOKENS)
