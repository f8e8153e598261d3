"""Request fields that several dialects share, and their translation to the engine's request."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictBool, WithJsonSchema, model_validator

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import GenerateRequest, Purpose, check_count, packed
from shoal.options.sampling import MAX_CHOICES, MAX_STOPS, Sampling
from shoal.service.dialects.demands import GENERATION, NeutralValues
from shoal.text.chat.tools import Tool
from shoal.text.constraints.constraint import Constraint
from shoal.text.tokenizers.vocabulary import Vocabulary, check_tokens

T = TypeVar("T")
FailFastList = Annotated[list[T], Field(fail_fast=True)]
Schema = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/ -]{1,128}$")]
_ID_OR_TEXT = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
_ONE_PROMPT = [{"type": "string"}, {"type": "array", "items": _ID_OR_TEXT}]
# Checked by `tokenise`: a union of lists would report an error for each of a million items.
Prompts = Annotated[Any, WithJsonSchema({"anyOf": [*_ONE_PROMPT, {"type": "array", "items": {"anyOf": _ONE_PROMPT}}]})]
# OpenAI's limits on what it stores with a response or a batch.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]
MAX_TOOLS = 512
_MAX_BIAS_CHARACTERS = 1 << 18
ANY_OBJECT: Schema = {"type": "object"}
# By llama.cpp's letter: the sampler's names, and the settings of `Sampling` that switch it off.
_SAMPLERS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "e": (("penalties",), {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}),
    "t": (("temperature", "temp"), {"temperature": 1.0}),
    "k": (("topk",), {"top_k": 0}),
    "p": (("topp", "nucleus"), {"top_p": 1.0}),
    "m": (("minp",), {"min_p": 0.0}),
    "y": (("typp", "typicalp", "typical", "typ"), {"typical_p": 1.0}),
    "s": (("topnsigma",), {"top_n_sigma": 0.0}),
    "x": (("xtc",), {"xtc_probability": 0.0}),
    "d": (("dry",), {"dry_multiplier": 0.0}),
}


def _whole_as_int(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 40 as 40.0."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) <= 2**53 else value


class Body(BaseModel):
    """A request's JSON. `null` means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)

    # Demands, each with the values that have no effect. Any other value is refused, unless the class has that field.
    neutral_values: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_reject_unsupported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        values = {name: _whole_as_int(value) for name, value in given.items() if value is not None}
        for name in values:
            if name in cls.neutral_values and values[name] not in cls.neutral_values[name] and name not in taken(cls):
                raise RequestError(f"{name} is not supported with that value on this route; leave it out", name)
        return values


@cache
def taken(body: type[Body]) -> frozenset[str]:
    """The names under which a body takes its fields."""
    aliases = (each.validation_alias or name for name, each in body.model_fields.items())
    return frozenset(
        str(name) for each in aliases for name in (each.choices if isinstance(each, AliasChoices) else [each])
    )


class SchedulingFields(Body):
    """What every request that runs on a model takes. `Call.load_for` applies them."""

    purpose: ClassVar[Purpose] = "generate"  # picks the model, if the request names none

    model: str | None = None
    priority: int = 0
    cache_prompt: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    # Who sent it, where several people share a key. These are hints, so any value is accepted.
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None  # Anthropic's has `user_id`

    @property
    def user_name(self) -> str:
        names = self.safety_identifier, self.user, isinstance(self.metadata, dict) and self.metadata.get("user_id")
        return str(next((name for name in names if name and isinstance(name, str | int)), ""))[:256]


class NamedSchema(Body):
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema")

    def constraint(self, field: str) -> Constraint | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise RequestError(f"{field} has the type json_schema but no schema; add one", field)
        return None if self.type == "text" else Constraint.from_schema(ANY_OBJECT if schema is None else schema, field)


class PlainSamplerFields(Body):
    """The fields that go to `Sampling` as they are, which also has their defaults and their ranges."""

    typical_p: float | None = Field(default=None, validation_alias=AliasChoices("typical_p", "typ_p"))
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: FailFastList[str] | None = None
    bad_words: FailFastList[str] | None = None
    allowed_token_ids: FailFastList[int] | None = None
    min_tokens: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


_PLAIN_FIELDS = tuple(PlainSamplerFields.model_fields)


class SamplerFields(PlainSamplerFields):
    """What every route that generates takes, under the names that any of the dialects give it."""

    neutral_values: ClassVar[NeutralValues] = GENERATION

    temperature: float | None = None
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None  # -1 is random
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = Field(default=None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(default=None, ge=-1)
    samplers: str | FailFastList[str] | None = None
    logit_bias: (
        dict[str, StrictBool | float] | FailFastList[Annotated[list[Any], Field(min_length=2, max_length=2)]]
    ) = []
    # The first of these that is set limits the answer. A negative one is no limit.
    n_predict: int | None = Field(default=None, ge=-2)
    num_predict: int | None = None
    max_output_tokens: int | None = Field(default=None, ge=0)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=-1)
    stop: str | FailFastList[str] = []
    stop_sequences: FailFastList[str] = Field(default=[], max_length=MAX_STOPS)
    stop_token_ids: FailFastList[int] = []
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None
    structured_outputs: Schema | None = None

    def token_limit(self, default: int | None = None) -> int | None:
        limits = self.n_predict, self.num_predict, self.max_output_tokens, self.max_completion_tokens, self.max_tokens
        limit = next((limit for limit in limits if limit is not None), default)
        return None if limit is None or limit < 0 else limit

    def generation(
        self,
        model: LoadedModel,
        prompts: Sequence[Sequence[int]],
        *,
        streamed: bool,
        constraint: Constraint | None = None,
        max_tokens: int | None = None,
        **more: Any,
    ) -> GenerateRequest:
        """`constraint` is from the dialect's own field, `max_tokens` is a default, and `more` goes to `Sampling`."""
        window = 64 if self.repeat_last_n is None and self.repeat_penalty is not None else self.repeat_last_n
        sampling = Sampling(
            max_tokens=self.token_limit(max_tokens),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repeat_penalty or self.repetition_penalty,
            repetition_window=None if window == -1 else window,
            logit_bias=self._bias(model.vocabulary),
            stop=[*self.stop_sequences, *([self.stop] if isinstance(self.stop, str) else self.stop)],
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            **{name: value for name in _PLAIN_FIELDS if (value := getattr(self, name)) is not None},
            **more,
        )
        if self.samplers is not None:
            sampling = replace(sampling, **unlisted_samplers_off(self.samplers))
        return GenerateRequest(prompts, sampling, streamed=streamed, constraint=self._constraint(constraint))

    def _bias(self, vocabulary: Vocabulary) -> dict[int, float]:
        """A key that is not a token id is text, whose tokens all get the bias. `false` bans the token."""
        bias, characters = {}, 0
        for key, value in self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias:
            if isinstance(self.logit_bias, dict) and key.removeprefix("-").isdecimal() and len(key) < 20:
                key = int(key)
            if type(key) not in (int, str) or not (value is False or type(value) in (int, float)):
                raise RequestError("logit_bias takes token ids or text, each with a number or false", "logit_bias")
            if isinstance(key, str) and (characters := characters + len(key)) > _MAX_BIAS_CHARACTERS:
                raise RequestError(
                    f"logit_bias has over {_MAX_BIAS_CHARACTERS:,} characters of text; use token ids", "logit_bias"
                )
            for token in vocabulary.encode(key, add_special=False) if isinstance(key, str) else [key]:
                bias[token] = -math.inf if value is False else value
        return bias

    def _constraint(self, own: Constraint | None) -> Constraint | None:
        candidates = (
            own,
            self.response_format and self.response_format.constraint("response_format"),
            self.json_schema is not None and Constraint.from_schema(self.json_schema, "json_schema"),
            self.regex is not None and Constraint.from_regex(self.regex, "regex"),
            self.grammar and Constraint.from_gbnf(self.grammar, "grammar"),
            self.structured_outputs is not None and Constraint.from_structured_outputs(self.structured_outputs),
        )
        given = [candidate for candidate in candidates if isinstance(candidate, Constraint)]
        if len(given) > 1:
            raise RequestError(
                f"{given[0].field} and {given[1].field} can't be used together; keep one", given[1].field
            )
        return given[0] if given else None


class CompletionFields(SamplerFields, SchedulingFields):
    """What OpenAI's and llama.cpp's generating routes share."""

    stream: bool = False
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n_cmpl", "n"))
    return_progress: bool = False
    timings_per_token: bool = False

    def request(self, model: LoadedModel, prompts: Sequence[Sequence[int]], **more: Any) -> GenerateRequest:
        request = self.generation(model, prompts, streamed=self.stream, n=self.n, **more)
        return replace(request, reports_progress=self.return_progress)


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str | None, detail: str = "auto") -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def split_prompts(prompt: Any) -> list[Any]:
    """A list with a bare id in it is one prompt; any other list is many."""
    is_many = isinstance(prompt, list) and bool(prompt) and all(isinstance(item, str | list | dict) for item in prompt)
    return prompt if is_many else [prompt]


def unwrap_prompt(prompt: Any) -> Any:
    """llama.cpp also takes a prompt's text as `{"prompt_string": ...}`."""
    if not isinstance(prompt, dict) or "prompt_string" not in prompt:
        return prompt
    if prompt.get("multimodal_data"):
        raise RequestError("multimodal_data is not supported; send pictures in a chat's messages", "multimodal_data")
    return prompt["prompt_string"]


def tokenise(
    model: LoadedModel, prompts: Sequence[Any], n: int, field: str = "prompt", *, add_special: bool = True
) -> Sequence[Sequence[int]]:
    """Each prompt is text, or ids and texts mixed. BOS is added only before text."""
    check_count(len(prompts), n)
    return packed((_tokens(model, unwrap_prompt(prompt), field, add_special) for prompt in prompts), field, n)


def _tokens(model: LoadedModel, prompt: Any, field: str, add_special: bool) -> list[int]:
    if not isinstance(prompt, str | list):
        raise RequestError(f"{field} must be text, a list of token ids, or a list of either", field)
    tokens: list[int] = []
    parts, context = [prompt] if isinstance(prompt, str) else prompt, model.ctx_size
    for index, part in enumerate(parts):
        if not isinstance(part, str):
            tokens.append(part)
        elif len(tokens) > context:
            raise ContextError(len(tokens) * len(parts) // index, context, is_estimate=True)
        elif add_special and index == 0:
            tokens += model.vocabulary.encode_prompt(part, context)
        else:
            tokens += model.vocabulary.encode_within(part, context, add_special=False)
    if len(tokens) > context:
        raise ContextError(len(tokens), context)
    check_tokens(tokens, model.card.spec.vocabulary, field)
    return tokens


def unlisted_samplers_off(samplers: str | Sequence[str]) -> dict[str, Any]:
    """The settings that switch off each sampler that llama.cpp's `samplers` leaves out. The order stays Shoal's.

    `samplers` is names, or a string of letters. It may list one that Shoal lacks, since only its own field turns it on.
    """
    listed = set(samplers) if isinstance(samplers, str) else {re.sub("[-_]", "", name.lower()) for name in samplers}
    unlisted = [off for letter, (names, off) in _SAMPLERS.items() if listed.isdisjoint((letter, *names))]
    return {name: value for off in unlisted for name, value in off.items()}


class Thinking(Body):
    """Anthropic's form of a request for reasoning."""

    type: str = "adaptive"
    budget_tokens: int | None = None

    def think(self, effort: str | None) -> bool | str | None:
        """`Conversation.think`, given the effort that the request has beside this."""
        if self.type == "disabled" or effort == "none":
            return False
        return effort or (True if self.type == "enabled" else None)


class Reasoning(Body):
    """OpenAI's form, with OpenRouter's `enabled` and `max_tokens`."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class ReasoningFields(Body):
    """Every way to ask for more or less reasoning. All are hints, so any value is accepted."""

    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking: Thinking = Thinking()
    reasoning_budget_tokens: int | None = None  # llama.cpp's, as is the next
    thinking_budget_tokens: int | None = None
    thinking_token_budget: int | None = None  # vLLM's

    def think(self) -> bool | str | None:
        think = self.thinking.think(self.reasoning_effort or self.reasoning.effort)
        return self.reasoning.enabled if think is None or self.reasoning.enabled is False else think

    def thinking_budget(self) -> int | None:
        return first_budget(
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self.thinking.budget_tokens,
            self.reasoning.max_tokens,
        )


def first_budget(*budgets: int | None) -> int | None:
    """A negative budget means no limit."""
    return next((budget for budget in budgets if budget is not None and budget >= 0), None)
