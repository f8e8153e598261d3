"""What a model can be asked: generate text, score labels or continuations, and pool an embedding or a score."""

import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from shoal._errors import RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.scheduling.fairness import Sender
from shoal.models.spec import Classify, ModelSpec, PooledEmbedding
from shoal.options.sampling import SAMPLING_DEFAULTS, Sampling
from shoal.text.chat.questions import Label
from shoal.text.chat.replies import ReplyFormat
from shoal.text.constraints.constraint import Constraint
from shoal.text.picture import Picture
from shoal.text.tokenizers.vocabulary import Vocabulary

MAX_SEQUENCES = 16384  # prompts x n
MAX_REQUEST_TOKENS = 1 << 23
MAX_PREDICTION_CHARACTERS = 1 << 18

Purpose = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, slots=True)
class LineLimits:
    """Ends a code completion at a line, as editors ask with llama.cpp's `n_indent` and `t_max_predict_ms`."""

    min_indent: int = 0  # spaces or tabs, on each line after the first; an empty line has none
    seconds: float = math.inf  # from the first token; the line that is being written then is the last


@dataclass(frozen=True)
class Request:
    """What all kinds have in common."""

    prompts: Sequence[Sequence[int]]
    _: KW_ONLY
    pictures: Sequence[Sequence[Picture]] = ()  # of each prompt, if any has some
    priority: int = 0  # lower goes first
    adapter: str | None = None
    sender: Sender = field(default_factory=Sender)
    uses_cache: bool = True  # if not, it reads nothing from the prefix cache, and leaves nothing there for others

    @property
    def n(self) -> int:
        """The number of choices for each prompt."""
        return 1

    @property
    def counts(self) -> Sequence[int]:
        """The number of choices for each prompt in turn."""
        return [self.n] * len(self.prompts)


@dataclass(frozen=True)
class GenerateRequest(Request):
    sampling: Sampling
    _: KW_ONLY
    streamed: bool = True
    reports_progress: bool = False  # a streamed request gets `PrefillProgress` chunks before its first token
    constraint: Constraint | None = None  # in place of any in `sampling`
    line_limits: LineLimits | None = None
    starts_text: bool = False  # the output is a chat's reply, and not a continuation of the prompt's text
    reply: ReplyFormat = field(default_factory=ReplyFormat)  # how a chat's reply marks reasoning and tool calls
    prediction: str = ""  # text that the answer is expected to be much like, to draft from
    ranked_prompt: int | None = None  # if set, the prompt's log probabilities have ranks, and this many alternatives
    samplings: Sequence[Sampling] = ()  # of each prompt, in place of `sampling`

    @property
    def n(self) -> int:
        return self.sampling.n

    @property
    def counts(self) -> Sequence[int]:
        return [each.n for each in self.samplings] or super().counts

    def shown_tokens(self, vocabulary: Vocabulary) -> Collection[int]:
        """The special tokens that stay in the text: all, or those that a reply's parser needs."""
        return self.reply.marker_tokens if self.sampling.skip_special_tokens else vocabulary.hidden

    def stopping_at(self, tokens: Sequence[int]) -> "GenerateRequest":
        """Add end tokens, which `ignore_eos` switches off as it does the model's own."""
        more = () if self.sampling.ignore_eos else tokens
        return replace(self, sampling=replace(self.sampling, stop_token_ids=[*self.sampling.stop_token_ids, *more]))


@dataclass(frozen=True, eq=False)
class Baseline:
    """A question's prompt with its input hidden. Its scores are kept, so that a job's rows compute them once."""

    prompt: "array[int]"
    labels: Sequence[Label]


@dataclass(frozen=True)
class ScoreRequest(Request):
    """Scores each label as the whole reply to its prompt."""

    labels: Sequence[Sequence[Label]]  # for each prompt
    _: KW_ONLY
    baselines: Sequence[Baseline | None] = ()  # of each prompt, if any has one


@dataclass(frozen=True)
class ContinuationRequest(Request):
    """Scores each token of each continuation of a prompt."""

    continuations: Sequence[Sequence[Sequence[int]]]  # for each prompt
    _: KW_ONLY
    with_distributions: bool = False


@dataclass(frozen=True)
class PoolRequest(Request):
    """Gives each prompt's embedding, or from a reranker its relevance score."""

    purpose: Literal["embed", "rerank"]
    second_texts: Sequence[int] = ()  # where the document starts in each of a cross-encoder's prompts


def check_count(prompts: int, n: int) -> None:
    if not 0 < prompts * n <= MAX_SEQUENCES:
        raise RequestError(
            f"the request has {prompts * n:,} choices (prompts x n); send 1 to {MAX_SEQUENCES:,}", "prompt"
        )


def purpose_of(spec: ModelSpec) -> Purpose:
    embeds, reranks = isinstance(spec.readout, PooledEmbedding), isinstance(spec.readout, Classify)
    return "embed" if embeds else "rerank" if reranks else "generate"


def check_purpose(model: LoadedModel, purpose: Purpose) -> None:
    spec = model.card.spec
    embeds, reranks = isinstance(spec.readout, PooledEmbedding), isinstance(spec.readout, Classify)
    does = "gives embeddings" if embeds else "reranks" if reranks else "writes text"
    if purpose == "embed" and not embeds:
        raise RequestError(f"this model {does} and gives no embeddings; name one such as all-MiniLM-L6-v2", "model")
    if purpose == "rerank" and not reranks:
        raise RequestError(f"this model {does} and is no reranker; name one such as ms-marco-MiniLM-L6-v2", "model")
    if purpose == "generate" and not spec.generates:
        routes = "/v1/embeddings or /api/embed" if embeds else "/v1/rerank"
        raise RequestError(f"this model {does} and writes no text; call {routes}", "model")


def packed(prompts: Iterable[Sequence[int]], field: str, n: int = 1) -> "list[array[int]]":
    """Pack a request's prompts at 4 bytes a token. Pass a generator, so that too many tokens are refused early."""
    arrays: list[array[int]] = []
    total = 0
    for prompt in prompts:
        if arrays and total + len(prompt) * n > MAX_REQUEST_TOKENS:
            raise RequestError(
                f"the request's prompts have over {MAX_REQUEST_TOKENS:,} tokens in all; split the request", field
            )
        total += len(prompt) * n
        arrays.append(array("i", prompt))
    return arrays


def prediction_tokens(prediction: str, model: LoadedModel) -> list[int]:
    if not isinstance(prediction, str):
        raise RequestError("prediction must be text", "prediction")
    if len(prediction) > MAX_PREDICTION_CHARACTERS:
        raise RequestError(
            f"prediction has {len(prediction):,} characters; send at most {MAX_PREDICTION_CHARACTERS:,}", "prediction"
        )
    try:
        return model.vocabulary.encode(prediction, add_special=False, parse_special=False) if prediction else []
    except RequestError as error:
        raise RequestError(f"prediction can't be read: {error}", "prediction") from None


def sampling_constraint(sampling: Sampling) -> Constraint | None:
    if sampling.json_schema is not None:
        return Constraint.from_schema(sampling.json_schema, "json_schema")
    if sampling.regex is not None:
        return Constraint.from_regex(sampling.regex, "regex")
    if sampling.structured_outputs is not None:
        return Constraint.from_structured_outputs(sampling.structured_outputs)
    return None if sampling.grammar is None else Constraint.from_gbnf(sampling.grammar, "grammar")


def sampling_value(name: str, sampling: Sampling, model: LoadedModel) -> Any:
    """The request's value for a sampling field, or else the model's default, or else Shoal's."""
    value = getattr(sampling, name)
    return model.sampling_defaults.get(name, SAMPLING_DEFAULTS.get(name)) if value is None else value
