"""/v1/chat/completions"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from shoal.api.dialects.fields import MAX_TOOLS, Body, FailFastList, FunctionTool
from shoal.api.dialects.logprobs import as_entries
from shoal.api.dialects.openai.envelope import OpenAiFields, respond
from shoal.api.service import ParsedChunk, ServiceDep, new_router
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import MAX_LOGPROBS
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Chunk
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import Reply, ReplyEvent, ToolCallStart

router = new_router()


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(Body):
    url: str
    detail: Detail = "auto"


class ChatContentPart(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[ChatContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: str | None = None


class NamedChoice(Body):
    type: Literal["function"]
    function: CalledFunction


class ChatFields(Body):
    """The fields that determine the prompt."""

    model: str | None = None
    messages: FailFastList[Message] = Field(min_length=1)
    tools: FailFastList[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            [message.model_dump() for message in self.messages],
            [tool.function.tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            continues=self.continue_final_message,
            generation_prompt=self.add_generation_prompt,
            think=False if self.reasoning_effort == "none" else self.reasoning_effort,
            think_field="reasoning_effort",
            variables=self.chat_template_kwargs,
        )


class ChatCompletion(ChatFields, OpenAiFields):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        **OpenAiFields.unsupported,
        **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
        **dict.fromkeys(("store", "echo"), (False,)),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "best_of": (1,),
    }

    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)


@router.post("/v1/chat/completions")
@router.post("/chat/completions", include_in_schema=False)
async def chat(body: ChatCompletion, service: ServiceDep) -> Response:
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens

    def build(model: LoadedModel) -> tuple[Conversation, Request]:
        return body.conversation(), body.request(model, [], logprobs=body.logprobs, top_logprobs=body.top_logprobs)

    generation = await service.chat(await service.load(body.model), build)
    calls: dict[int, int] = {}  # the latest call's index, for each choice that has started

    def choice(chunk: Chunk, key: str, value: dict[str, Any], reason: str | None, *, scored: bool) -> dict[str, Any]:
        logprobs = None
        if scored and (body.logprobs or body.top_logprobs):
            logprobs = {"content": as_entries(generation.model.vocabulary, chunk.logprobs)}
        return {"index": chunk.index, key: value, "logprobs": logprobs, "finish_reason": reason}

    def unstreamed(chunk: Chunk) -> list[dict[str, Any]]:
        parsed = generation.parse(chunk)
        return [choice(chunk, "message", _message(parsed), _finish_reason(parsed), scored=True)]

    def streamed(chunk: Chunk) -> list[dict[str, Any]]:
        parsed, choices = generation.parse(chunk), []
        if chunk.index not in calls:
            calls[chunk.index] = 0
            choices.append(choice(chunk, "delta", {"role": "assistant", "content": ""}, None, scored=False))
        deltas = []
        for event in parsed.events:
            if isinstance(event, ToolCallStart):
                calls[chunk.index] = event.index
            deltas.append(_delta(event, calls[chunk.index]))
        for number, delta in enumerate(deltas or [{}] * bool(chunk.logprobs)):
            choices.append(choice(chunk, "delta", delta, None, scored=number == 0))
        if chunk.finish_reason:
            choices.append(choice(chunk, "delta", {}, _finish_reason(parsed), scored=False))
        return choices

    kind, choices = ("chat.completion.chunk", streamed) if body.stream else ("chat.completion", unstreamed)
    return await respond(service, generation, body, prefix="chatcmpl-", kind=kind, choices=choices)


def _finish_reason(parsed: ParsedChunk) -> str | None:
    reason = parsed.chunk.finish_reason
    return "tool_calls" if parsed.has_tool_calls and reason == "stop" else reason


def _call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(parsed: ParsedChunk) -> dict[str, Any]:
    reply = Reply()
    reply.add(parsed.events)
    message: dict[str, Any] = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.calls]
    return message


def _delta(event: ReplyEvent, call: int) -> dict[str, Any]:
    if isinstance(event, ToolCallStart):
        return {"tool_calls": [{"index": call, **_call(event.id, event.name, "")}]}
    if event.kind == "arguments":
        return {"tool_calls": [{"index": call, "function": {"arguments": event.text}}]}
    return {"content" if event.kind == "content" else "reasoning_content": event.text}
