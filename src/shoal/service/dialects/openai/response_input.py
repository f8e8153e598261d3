"""The body of a request to /v1/responses: its input items, and the conversation that they make."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    TypeAdapter,
    model_validator,
)

from shoal._errors import RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import count_tokens, prompt_room, truncated
from shoal.engine.request import GenerateRequest
from shoal.options import JobOptions
from shoal.service.bodies import MAX_BODY_BYTES, validated
from shoal.service.call import Call, new_id
from shoal.service.dialects.demands import CHAT_REPLY, NeutralValues
from shoal.service.dialects.fields import (
    MAX_TOOLS,
    Body,
    FailFastList,
    Metadata,
    Reasoning,
    ReasoningFields,
    ResponseFormat,
    SamplerFields,
    SchedulingFields,
    image_part,
    text_part,
)
from shoal.service.dialects.hosted_tools import HOSTED_ITEMS, plain_items
from shoal.service.dialects.openai.response_store import ResponseStore
from shoal.service.dialects.openai.tools import (
    TOOL_SEARCH,
    FlatTool,
    Toolbox,
    ToolChoice,
    custom_arguments,
    qualified_name,
)
from shoal.text.chat.conversation import Conversation
from shoal.text.documents import file_part

ID_PREFIXES = {
    "message": "msg_",
    "reasoning": "rs_",
    "function_call": "fc_",
    "custom_tool_call": "ctc_",
    "tool_search_call": "tsc_",
}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class InputContentPart(Body):
    neutral_values: ClassVar[NeutralValues] = {"file_id": (), "file_url": ()}

    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_file"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: str = "auto"
    filename: str = ""
    file_data: str = ""

    def part(self) -> dict[str, Any]:
        if self.type == "input_file":
            return file_part(self.filename, self.file_data)
        return image_part(self.image_url, self.detail) if self.type == "input_image" else text_part(self.text)


class InputItem(Body):
    neutral_values: ClassVar[NeutralValues] = {"text": ()}  # of a configuration_update

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "item_reference",
        "additional_tools",
        "configuration_update",
    ] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | FailFastList[InputContentPart] = ""
    summary: FailFastList[InputContentPart] = Field(default=[])
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | FailFastList[InputContentPart] = ""
    tools: FailFastList[FlatTool] = Field(default=[])
    reasoning: Reasoning = Reasoning()

    @model_validator(mode="after")
    def _bare_id_is_a_reference(self) -> "InputItem":
        if self.model_fields_set == {"id"}:
            self.type = "item_reference"
        return self

    def listed(self) -> dict[str, Any]:
        """The item as it is stored, which is how /input_items lists it."""
        item = self.model_dump(exclude_unset=True)
        item |= {"type": self.type, "id": self.id or new_id(ID_PREFIXES.get(self.type, "item_")), "status": "completed"}
        if self.type == "message":
            parts = [{"type": "input_text", "text": self.content}] if isinstance(self.content, str) else item["content"]
            if self.role == "assistant":
                parts = [{"type": "output_text", "text": _text(self.content), "annotations": []}]
            item |= {"role": self.role, "content": parts}
        return item


class HostedItem(Body):
    """What one of OpenAI's own tools or features left in a history. It is stored as it was sent."""

    model_config = ConfigDict(extra="allow")

    type: str
    id: str = ""
    _plain: list[InputItem] = PrivateAttr()

    @model_validator(mode="after")
    def _translate(self) -> "HostedItem":
        self._plain = [validated(each, InputItem) for each in plain_items(self.model_dump())]
        return self

    @property
    def plain(self) -> list[InputItem]:
        return self._plain

    def listed(self) -> dict[str, Any]:
        return self.model_dump() | {"id": self.id or new_id("item_")}


def _item_class(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    return "HostedItem" if kind in HOSTED_ITEMS else "InputItem"


AnyItem = Annotated[
    Annotated[InputItem, Tag("InputItem")] | Annotated[HostedItem, Tag("HostedItem")], Discriminator(_item_class)
]
_read_item = TypeAdapter[InputItem | HostedItem](AnyItem).validate_python


def as_messages(items: Iterable[InputItem]) -> list[dict[str, Any]]:
    """An assistant's turn comes as several items, and a template wants it as one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if item.type in _OUTPUTS:
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": as_content(item.output)})
        elif item.type == "tool_search_output":  # its tools join the request's
            found = ", ".join(each.tool.name for tool in item.tools for each in tool.offered()) or "none"
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": as_content(item.content)})
        elif item.type in ("message", *_CALLS) or (item.type == "reasoning" and (item.content or item.summary)):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            _add_to_turn(messages[-1], item)
    return messages


def _add_to_turn(turn: dict[str, Any], item: InputItem) -> None:
    if item.type in _CALLS:
        arguments = custom_arguments(item.input) if item.type == "custom_tool_call" else item.arguments
        name = TOOL_SEARCH if item.type == "tool_search_call" else qualified_name(item.name, item.namespace)
        function = {"name": name, "arguments": arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    else:
        key = "reasoning_content" if item.type == "reasoning" else "content"
        turn[key] = "\n".join(filter(None, (turn.get(key), _text(item.content or item.summary))))


def as_content(content: str | list[InputContentPart]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [each.part() for each in content]


def _text(content: str | list[InputContentPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class ResponsesRequest(SamplerFields, ReasoningFields, SchedulingFields):
    neutral_values: ClassVar[NeutralValues] = {
        **CHAT_REPLY,
        **dict.fromkeys(("conversation", "prompt", "previous_input_messages"), ()),
        **dict.fromkeys(("background", "enable_response_messages"), (False,)),
    }

    input: str | FailFastList[AnyItem] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None  # on by default, except for a batch job's rows
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    tools: FailFastList[FlatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: FailFastList[str] = Field(default=[])
    metadata: Metadata = Field(default={})
    chat_template_kwargs: dict[str, Any] = Field(default={})
    return_progress: bool = False
    timings_per_token: bool = False

    _as_sent: dict[str, Any] = PrivateAttr(default={})
    _earlier_items: list[InputItem | HostedItem] = PrivateAttr(default=[])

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

    def adopt(self, options: JobOptions) -> None:
        """Take on a job's options, where the prompt or the response that repeats them depends on them."""
        self.instructions = "\n\n".join(filter(None, (options.system, self.instructions))) or self.instructions
        self.max_output_tokens = options.sampling.get("max_tokens", self.max_output_tokens)
        self.temperature = options.sampling.get("temperature", self.temperature)
        self.top_p = options.sampling.get("top_p", self.top_p)
        self.store = bool(self.store)

    def echoed(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        names |= {"previous_response_id", "truncation"}
        return self.model_dump(include=names) | {"tools": [], "tool_choice": "auto"} | self._as_sent

    def _read_stored(self, store: ResponseStore) -> None:
        """Replace each reference in the input by its item, and fetch the conversation that the input continues."""
        ids = [item.id for item in self.new_items if item.type == "item_reference"]
        found = map(_read_item, store.referenced(ids, MAX_BODY_BYTES) if ids else ())
        self.input = [next(found) if item.type == "item_reference" else item for item in self.new_items]
        if self.previous_response_id:
            earlier = store.history(self.previous_response_id, MAX_BODY_BYTES)
            self._earlier_items = list(map(_read_item, earlier))

    @property
    def new_items(self) -> list[InputItem | HostedItem]:
        return [InputItem(content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def all_items(self) -> list[InputItem]:
        items = [*self._earlier_items, *self.new_items]
        return [each for item in items for each in (item.plain if isinstance(item, HostedItem) else [item])]

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([*self.tools, *(tool for item in self.all_items for tool in item.tools)])

    def conversation(self, model: LoadedModel, call: Call) -> Conversation:
        """It may read the store, so call it on a worker thread."""
        self._read_stored(ResponseStore(call.caller))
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
        count = partial(count_tokens, model, image_hosts=call.image_hosts)
        return truncated(conversation, prompt_room(model, self.token_limit()), count)

    def request(self, model: LoadedModel) -> GenerateRequest:
        request = self.generation(
            model, [], streamed=self.stream, constraint=self.text.format.constraint("text.format")
        )
        return replace(request, reports_progress=self.stream)
