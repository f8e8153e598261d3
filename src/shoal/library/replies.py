"""What an `Engine` returns: streams, replies, objects and decisions."""

import json
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shoal._errors import ShoalError
from shoal.engine.loop import RequestHandle
from shoal.engine.results import Chunk, Result, join
from shoal.engine.runner import Runner
from shoal.text.chat import replies

Parsed = TypeVar("Parsed", bound=BaseModel)
_PROGRESS_SECONDS = 0.25


class Stream:
    """Chunks as they are generated, for `for` or `async for`. Leaving the loop, or dropping the stream, cancels it."""

    def __init__(self, handle: RequestHandle, runner: Runner, owner: object) -> None:
        self._runner = runner
        self._owner = owner  # keeps the engine alive, since it closes when it is garbage-collected
        self._mailbox = handle.mailbox
        self._pending: deque[Chunk] = deque()
        self._cancel = weakref.finalize(self, handle.cancel)

    def close(self) -> None:
        """Cancel the request. Safe from any thread."""
        self._cancel()

    def _results(self, advance: Callable[[int], object] | None = None) -> list[Result]:
        """Wait for an unstreamed request to end. `advance` is told of its choices as they do."""
        with closing(self):
            told = 0
            while advance and not self._mailbox.wait(_PROGRESS_SECONDS):
                ended = self._mailbox.finished_choices
                advance(ended - told)
                told = ended
            results = join(self)
        if advance:
            advance(len(results) - told)
        return results

    def __next__(self) -> Chunk:
        if not self._pending:
            self._runner.check_process()
            self._pending.extend(self._mailbox.take())
        if not self._pending:
            raise StopIteration
        return self._pending.popleft()

    async def __anext__(self) -> Chunk:
        if not self._pending:
            self._runner.check_process()
            self._pending.extend(await self._mailbox.take_async())
        if not self._pending:
            raise StopAsyncIteration
        return self._pending.popleft()

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while chunk := next(self, None):
                yield chunk
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            while chunk := await anext(self, None):
                yield chunk
        finally:
            self.close()


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Reply(Result):
    """The assistant's turn. Its `text` has neither the calls nor the reasoning."""

    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to add to the conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in self.tool_calls
        ]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in others.items() if value}


@dataclass(frozen=True, slots=True)
class Decision:
    choice: str  # the likeliest
    confidence: float  # its probability
    probabilities: Mapping[str, float]  # in the choices' order, and summing to 1

    def __str__(self) -> str:
        return self.choice


def to_decision(choices: Sequence[str], probabilities: Sequence[float]) -> Decision:
    by_choice = dict(zip(choices, probabilities, strict=True))
    best = max(by_choice, key=by_choice.__getitem__)
    return Decision(best, by_choice[best], by_choice)


def to_reply(result: Result, format: replies.ReplyFormat) -> Reply:
    """Split a result into reasoning, text and tool calls. A call that is cut off or malformed stays in the text."""
    values = {each.name: getattr(result, each.name) for each in fields(result)}
    parts, calls = replies.ParsedReply(), []
    parts.add(replies.ReplyParser(format).feed(result.text, last=True))
    for call in parts.calls:
        if (arguments := call.parsed()) is None:
            parts.content += call.as_text()
        else:
            calls.append(ToolCall(call.id, call.name, arguments))
    return replace(Reply(**values), text=parts.content, reasoning=parts.reasoning, tool_calls=calls)


def to_object(reply: Reply, schema: type[Parsed]) -> Parsed | ShoalError:
    try:
        return schema.model_validate_json(reply.text)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "json_invalid":
            cause = "raise max_tokens, or bound the strings" if reply.finish_reason == "length" else "leave out stop"
            failure = ShoalError(f"the answer was cut off before its JSON was complete; {cause}")
        else:
            place = ".".join(map(str, (schema.__name__, *problem["loc"])))
            failure = ShoalError(f"{place} refused the answer {reply.text!r:.200}: {problem['msg']}")
        failure.__cause__ = error
        return failure
