"""The one request type that every front end makes, and its checked form on the way to a model's thread."""

import math
import secrets
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shoal._errors import ContextError, RequestError
from shoal.backends.contract import SamplingParams
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.choice import Choice, OutputRules
from shoal.engine.requests.label_scorer import LabelScorer
from shoal.engine.requests.line_limits import LineLimits
from shoal.engine.requests.mailbox import Mailbox
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.prompt_pictures import PromptPictures
from shoal.engine.scheduling.replicas import Replica
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup
from shoal.engine.stats import Trace
from shoal.models.readouts import Classify, Pool, Sample
from shoal.text.chat.labels import Label
from shoal.text.chat.replies import ReplyFormat
from shoal.text.constraints.grammar import Constraint
from shoal.text.pictures.picture import Picture
from shoal.text.tokenizers.vocabulary import check_tokens

MAX_SEQUENCES = 16384  # prompts x n
# A template may open the reply with a few tokens, such as <think>, that it leaves out once the reply is history.
_GENERATION_PROMPT_TOKENS = 8

Purpose = Literal["generate", "embed", "rerank"]

DEFAULTS: dict[str, Any] = {"temperature": 0.8, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
DEFAULTS |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class Request:
    prompts: Items[Items[int]]
    sampling: Sampling
    streamed: bool = True
    priority: int = 0
    reuses_prefixes: bool = True
    starts_text: bool = False  # a chat's reply, not a continuation of the prompt's text
    constraint: Constraint | None = None  # in place of any in `sampling`
    pictures: Items[Items[Picture]] = ()  # of each prompt, if any has some
    purpose: Purpose = "generate"
    second_texts: Items[int] = ()  # where the document starts in each of a cross-encoder's prompts
    reports_progress: bool = False  # a streamed request gets `PrefillProgress` chunks before its first token
    line_limits: LineLimits | None = None
    reply: ReplyFormat | None = None  # of a chat
    adapter: str | None = None
    labels: Items[Items[Label]] = ()  # of each prompt, to score in place of generating a reply

    def stopping_at(self, tokens: Items[int]) -> "Request":
        """With more end tokens, which `ignore_eos` switches off too."""
        more = () if self.sampling.ignore_eos else tokens
        return replace(self, sampling=replace(self.sampling, stop_token_ids=[*self.sampling.stop_token_ids, *more]))


@dataclass(eq=False)
class RequestHandle:
    """A submitted request. The reader uses `mailbox` and `cancel`; all else belongs to the model's thread."""

    group: SequenceGroup  # its settings are copied to the groups in `replicas`
    choices: list[Choice]
    mailbox: Mailbox
    cancel: Callable[[], None]
    trace: Trace
    unfinished: int = 0
    reported: dict[int, int] | None = None  # if it reports progress: the latest `processed` of each choice
    replicas: dict[SequenceGroup, Replica] = field(default_factory=dict)  # its choices, in a group for each replica

    @property
    def has_ended(self) -> bool:
        return not self.choices

    def set_paused(self, paused: bool) -> None:
        for group in (self.group, *self.replicas):
            group.paused = paused


def check_count(prompts: int, n: int) -> None:
    if not 0 < prompts * n <= MAX_SEQUENCES:
        raise RequestError(
            f"the request has {prompts * n:,} choices (prompts x n); send 1 to {MAX_SEQUENCES:,}", "prompt"
        )


def check_purpose(model: LoadedModel, purpose: Purpose) -> None:
    spec = model.card.spec
    embeds, reranks = isinstance(spec.readout, Pool), isinstance(spec.readout, Classify)
    does = "gives embeddings" if embeds else "reranks" if reranks else "writes text"
    if purpose == "embed" and not embeds:
        raise RequestError(f"this model {does} and gives no embeddings; name one such as all-MiniLM-L6-v2", "model")
    if purpose == "rerank" and not reranks:
        raise RequestError(f"this model {does} and is no reranker; name one such as ms-marco-MiniLM-L6-v2", "model")
    if purpose == "generate" and not spec.generates:
        routes = "/v1/embeddings or /api/embed" if embeds else "/v1/rerank"
        raise RequestError(f"this model {does} and writes no text; call {routes}", "model")


def prepare(request: Request, model: LoadedModel) -> tuple[SequenceGroup, list[Choice]]:
    """Check a request against a model. This may compile a grammar, so it runs on the caller's thread."""
    sampling, spec, size = request.sampling, model.card.spec, model.card.spec.vocabulary
    check_purpose(model, request.purpose)
    check_count(len(request.prompts), sampling.n)
    check_tokens(sampling.logit_bias, size, "logit_bias")
    check_tokens(sampling.stop_token_ids, size, "stop_token_ids")
    for prompt in request.prompts:
        if not prompt:
            raise RequestError("prompt is empty, and this model adds no start token; give it some text", "prompt")
        if len(prompt) + (sampling.max_tokens != 0) > model.ctx_size:
            raise ContextError(len(prompt), model.ctx_size)
        check_tokens(prompt, size, "prompt")
    constraint = request.constraint or sampling_constraint(sampling)
    # Under a constraint an end token means that the output is complete, so it always ends the answer.
    ends = model.vocabulary.end_tokens if constraint or not sampling.ignore_eos else frozenset()
    reply = request.reply or ReplyFormat()
    stops = sampling.stop or (() if constraint or sampling.ignore_eos else model.vocabulary.config.preset.stops)
    is_followed = reply.reasoning_rules and (stops or reply.reasoning_rules.budget is not None)
    rules = OutputRules(
        params=_sampling_params(sampling, model),
        vocabulary=model.vocabulary,
        stops=stops,
        stop_tokens=ends | frozenset(sampling.stop_token_ids),
        matcher=model.grammars.compile(constraint) if constraint else None,
        pooling=None if request.purpose == "generate" or isinstance(spec.readout, Sample) else spec.readout,
        pools_last_row=spec.causal,
        line_limits=request.line_limits,
        starts_text=request.starts_text and not constraint,
        reasoning=reply.reasoning_rules if is_followed else None,
        marker_tokens=reply.marker_tokens,
    )
    max_tokens = setting("max_tokens", sampling, model)
    group, choices = SequenceGroup(request.priority, request.reuses_prefixes and spec.causal), list[Choice]()
    group.adapter, group.salt = model.find_adapter(request.adapter)
    for index, prompt in enumerate(request.prompts):
        pictures = request.pictures[index] if request.pictures else ()
        tokens, available = array("i", prompt), model.ctx_size - len(prompt)
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        limit = available if max_tokens is None else min(available, max_tokens)
        branches = _likely_branches(tokens, model.vocabulary.end_tokens)
        placed = PromptPictures(pictures, tokens, spec.pictures) if pictures and spec.pictures else None
        unsplit = tuple(run for each in placed.placed for run in each.runs) if placed and spec.unsplit_tokens else ()
        for number in range(sampling.n):
            sequence = Sequence(group, tokens, next_unscored=0 if sampling.prompt_logprobs else None)
            sequence.likely_branches, sequence.unsplit = branches, unsplit
            if request.labels:
                choices.append(LabelScorer(len(choices), sequence, rules, request.labels[index]))
            else:
                choices.append(Choice(len(choices), sequence, rules, seed=seed, number=number, limit=limit))
            if placed:
                choices[-1].set_pictures(placed)
    for choice, start in zip(choices, request.second_texts, strict=False):
        choice.second_text = start
    return group, choices


def _likely_branches(prompt: "array[int]", end_tokens: frozenset[int]) -> tuple[int, ...]:
    """The end of a chat's first message, which other chats may share, and the end of what its next turn will."""
    first_end = min((prompt.index(token) + 1 for token in end_tokens if token in prompt), default=0)
    return first_end, max(0, len(prompt) - _GENERATION_PROMPT_TOKENS)


def sampling_constraint(sampling: Sampling) -> Constraint | None:
    if sampling.json_schema is not None:
        return Constraint.from_schema(sampling.json_schema, "json_schema")
    if sampling.regex is not None:
        return Constraint.from_regex(sampling.regex, "regex")
    return None if sampling.grammar is None else Constraint.from_gbnf(sampling.grammar, "grammar")


def setting(name: str, sampling: Sampling, model: LoadedModel) -> Any:
    """A field of the request's, or else the model's default, or else Shoal's."""
    value = getattr(sampling, name)
    return model.sampling_defaults.get(name, DEFAULTS.get(name)) if value is None else value


def _sampling_params(sampling: Sampling, model: LoadedModel) -> SamplingParams:
    size = model.card.spec.vocabulary
    banned = {token: -math.inf for token in model.vocabulary.config.suppressed if 0 <= token < size}
    return SamplingParams(
        bias=banned | dict(sampling.logit_bias),
        repetition_window=sampling.repetition_window,
        logprobs=sampling.top_logprobs if sampling.logprobs or sampling.top_logprobs else None,
        **{name: setting(name, sampling, model) for name in DEFAULTS},
    )
