"""The body of a request for a response."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from shoal._errors import RequestError
from shoal.api.dialects.fields import MAX_TOOLS, Body, FailFastList, ResponseFormat, SamplerFields
from shoal.api.dialects.openai.responses import store
from shoal.api.dialects.openai.responses.items import InputItem, as_messages
from shoal.api.dialects.openai.tools import FlatTool, Toolbox, ToolChoice
from shoal.api.dialects.prompt_length import count_tokens, truncated
from shoal.api.dialects.reasoning import ReasoningFields
from shoal.api.middleware import MAX_BODY_BYTES
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.request import Request
from shoal.text.chat.conversation import Conversation


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class ResponsesRequest(SamplerFields, ReasoningFields):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        **SamplerFields.unsupported,
        **dict.fromkeys(("conversation", "prompt", "moderation"), ()),
        "background": (False,),
        "top_logprobs": (0,),
    }

    model: str | None = None
    input: str | FailFastList[InputItem] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None  # on by default, except for a batch job's rows
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = Field(default=None, ge=0)
    stream: bool = False
    tools: FailFastList[FlatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: FailFastList[str] = Field(default=[])
    metadata: dict[str, str] = Field(default={})
    chat_template_kwargs: dict[str, Any] = Field(default={})
    priority: int = 0
    return_progress: bool = False
    timings_per_token: bool = False

    _as_sent: dict[str, Any] = PrivateAttr(default={})

    @model_validator(mode="wrap")
    @classmethod
    def _check_and_keep(cls, given: Any, validate: ModelWrapValidatorHandler["ResponsesRequest"]) -> "ResponsesRequest":
        body = validate(given)
        if not body.model_fields_set & {"input", "previous_response_id"}:
            raise RequestError("input is required, unless previous_response_id is given", "input")
        if "message.output_text.logprobs" in body.include:
            raise RequestError("include asks for logprobs, which only /v1/chat/completions gives", "include")
        if isinstance(given, dict):
            names = ("tools", "tool_choice", "text", "reasoning")
            body._as_sent = {name: given[name] for name in names if given.get(name) is not None}
        return body

    def echoed(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        names |= {"previous_response_id", "truncation"}
        return self.model_dump(include=names) | {"tools": [], "tool_choice": "auto"} | self._as_sent

    # These may read the store, so their first use is on a worker thread.
    @cached_property
    def new_items(self) -> list[InputItem]:
        """The input, with each reference replaced by its item."""
        items = [InputItem(content=self.input)] if isinstance(self.input, str) else self.input
        ids = [item.id for item in items if item.type == "item_reference"]
        found = iter(store.referenced(ids, MAX_BODY_BYTES) if ids else ())
        return [InputItem.model_validate(next(found)) if item.type == "item_reference" else item for item in items]

    @cached_property
    def all_items(self) -> list[InputItem]:
        earlier = store.history(self.previous_response_id, MAX_BODY_BYTES) if self.previous_response_id else []
        return [*map(InputItem.model_validate, earlier), *self.new_items]

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([*self.tools, *(tool for item in self.all_items for tool in item.tools)])

    def conversation(self, model: LoadedModel, image_hosts: Collection[str]) -> Conversation:
        if not (messages := as_messages(self.all_items)) and not self.instructions:
            raise RequestError("input is empty; send text or a message", "input")
        for item in self.all_items:  # a configuration_update holds until the next
            self.reasoning_effort = item.reasoning.effort or self.reasoning_effort
        conversation = Conversation(
            [{"role": "system", "content": self.instructions}, *messages] if self.instructions else messages,
            parallel_calls=self.parallel_tool_calls,
            think=self.think(),
            thinking_budget=self.thinking_budget(),
            variables=self.chat_template_kwargs,
        )
        conversation = self.toolbox.offer(conversation, self.tool_choice)
        if self.truncation == "disabled":
            return conversation
        answer = min(self.max_output_tokens or model.ctx_size // 8, model.ctx_size // 2)
        return truncated(conversation, model.ctx_size - answer, partial(count_tokens, model, image_hosts=image_hosts))

    def request(self) -> Request:
        sampling = self.sampling(max_tokens=self.max_output_tokens)
        constraint = self.text.format.constraint("text.format")
        return Request([], sampling, self.stream, self.priority, constraint=constraint, reports_progress=self.stream)
