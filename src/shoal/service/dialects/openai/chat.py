"""/v1/chat/completions"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, model_validator

from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import GenerateRequest
from shoal.engine.results import Chunk
from shoal.options.sampling import MAX_LOGPROBS
from shoal.service.call import Call, ParsedChunk
from shoal.service.dialects.demands import CHAT_PROMPT, CHAT_REPLY, NeutralValues
from shoal.service.dialects.fields import MAX_TOOLS, Body, FailFastList, ReasoningFields
from shoal.service.dialects.logprobs import ContentLogprobs, Entry
from shoal.service.dialects.openai.completions import OpenAiFields, completion_response
from shoal.service.dialects.openai.tools import ChatTool, CustomInput, Toolbox, ToolChoice, custom_arguments
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import ParsedReply, ToolCallStart


class ImageUrl(Body):
    url: str
    detail: str = "auto"  # a hint; only "low" has an effect


class AttachedFile(Body):
    filename: str | None = None
    file_data: str | None = None


class ChatContentPart(Body):
    type: Literal["text", "image_url", "file", "refusal"]
    file: AttachedFile | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class MessageToolCall(Body):
    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, given: Any) -> Any:
        match given:
            case {"custom": {"name": name, "input": str(text)}}:
                return given | {"function": {"name": name, "arguments": custom_arguments(text)}}
        return given


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | FailFastList[ChatContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: FailFastList[MessageToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: CalledFunction | None = None


class ChatFields(ReasoningFields):
    """The fields that determine the prompt."""

    neutral_values: ClassVar[NeutralValues] = CHAT_PROMPT

    model: str | None = None
    messages: FailFastList[Message] = Field(min_length=1)
    tools: FailFastList[ChatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})
    documents: FailFastList[dict[str, Any]] = Field(default=[])  # vLLM's, for a template that shows them
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def conversation(self) -> Conversation:
        conversation = Conversation(
            [message.model_dump() for message in self.messages],
            parallel_calls=self.parallel_tool_calls,
            continues=self.continue_final_message,
            generation_prompt=self.add_generation_prompt,
            think=self.think(),
            thinking_budget=self.thinking_budget(),
            variables=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
        )
        return self.toolbox.offer(conversation, self.tool_choice)


class PredictedPart(Body):
    type: Literal["text"]
    text: str


class PredictedOutput(Body):
    type: Literal["content"] = "content"
    content: str | FailFastList[PredictedPart] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class ChatCompletion(ChatFields, OpenAiFields):
    neutral_values: ClassVar[NeutralValues] = CHAT_REPLY

    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    prediction: PredictedOutput = PredictedOutput()


async def chat(body: ChatCompletion, call: Call) -> Any:
    if call.job_system is not None:
        body.messages.insert(0, Message(role="system", content=call.job_system))

    def build(model: LoadedModel) -> tuple[Conversation, GenerateRequest]:
        conversation = body.conversation()
        base = body.request(model, [], logprobs=body.logprobs, top_logprobs=body.top_logprobs)
        return conversation, replace(base, prediction=body.prediction.text)

    running = await call.start_chat(await call.load_for(body), build)
    writers: dict[int, _DeltaWriter] = {}  # for each choice that has started
    as_ids = body.return_tokens_as_token_ids
    is_whole = as_ids or body.return_token_ids
    logprobs = defaultdict[int, ContentLogprobs](
        lambda: ContentLogprobs(running.model.vocabulary, running.request, as_ids=as_ids, is_whole=is_whole)
    )

    def parse(chunk: Chunk) -> tuple[ParsedChunk, list[Entry] | None]:
        parsed = running.parse(chunk)
        if not body.include_reasoning:
            parsed.events = [e for e in parsed.events if isinstance(e, ToolCallStart) or e.kind != "reasoning"]
        return parsed, logprobs[chunk.index].add(parsed) if body.logprobs or body.top_logprobs else None

    def choice(
        chunk: Chunk, key: str, value: dict[str, Any], reason: str | None = None, entries: list[Entry] | None = None
    ) -> dict[str, Any]:
        scores = None if entries is None else {"content": entries}
        return {"index": chunk.index, key: value, "logprobs": scores, "finish_reason": reason}

    def unstreamed(chunk: Chunk) -> list[dict[str, Any]]:
        parsed, entries = parse(chunk)
        return [choice(chunk, "message", _message(parsed, body.toolbox), _finish_reason(parsed), entries)]

    def streamed(chunk: Chunk) -> list[dict[str, Any]]:
        (parsed, entries), choices = parse(chunk), []
        if chunk.index not in writers:
            writers[chunk.index] = _DeltaWriter(body.toolbox)
            choices.append(choice(chunk, "delta", {"role": "assistant", "content": ""}))
        deltas = list(writers[chunk.index].deltas(parsed))
        for number, delta in enumerate(deltas or ([{}] if entries else [])):
            choices.append(choice(chunk, "delta", delta, entries=entries if number == 0 else None))
        if chunk.finish_reason:
            choices.append(choice(chunk, "delta", {}, _finish_reason(parsed)))
        return choices

    kind, choices = ("chat.completion.chunk", streamed) if body.stream else ("chat.completion", unstreamed)
    return await completion_response(running, body, prefix="chatcmpl-", kind=kind, choices=choices)


def _finish_reason(parsed: ParsedChunk) -> str | None:
    reason = parsed.chunk.finish_reason
    return "tool_calls" if parsed.has_tool_calls and reason == "stop" else reason


def _call(id: str, name: str, arguments: str, toolbox: Toolbox) -> dict[str, Any]:
    if toolbox[name].is_custom:
        return {"id": id, "type": "custom", "custom": {"name": name, "input": CustomInput().feed(arguments, last=True)}}
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(parsed: ParsedChunk, toolbox: Toolbox) -> dict[str, Any]:
    reply = ParsedReply()
    reply.add(parsed.events)
    message: dict[str, Any] = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments, toolbox) for call in reply.calls]
    return message


class _DeltaWriter:
    """One streamed choice's deltas."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._call = 0  # the latest call's index
        self._custom: CustomInput | None = None  # if that call is of a custom tool

    def deltas(self, parsed: ParsedChunk) -> Iterator[dict[str, Any]]:
        for event in parsed.events:
            if isinstance(event, ToolCallStart):
                yield from self._custom_input("", last=True)
                self._call, self._custom = event.index, CustomInput() if self._toolbox[event.name].is_custom else None
                yield {"tool_calls": [{"index": self._call, **_call(event.id, event.name, "", self._toolbox)}]}
            elif event.kind != "arguments":
                yield {"content" if event.kind == "content" else "reasoning_content": event.text}
            elif self._custom:
                yield from self._custom_input(event.text, last=False)
            else:
                yield {"tool_calls": [{"index": self._call, "function": {"arguments": event.text}}]}
        if parsed.chunk.finish_reason:
            yield from self._custom_input("", last=True)

    def _custom_input(self, arguments: str, *, last: bool) -> Iterator[dict[str, Any]]:
        if self._custom and (text := self._custom.feed(arguments, last=last)):
            yield {"tool_calls": [{"index": self._call, "custom": {"input": text}}]}
