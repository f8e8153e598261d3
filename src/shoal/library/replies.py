"""What `chat`, `parse` and `choose` make of the model's results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

from shoal._errors import ShoalError
from shoal.engine.requests.results import Result
from shoal.text.chat import replies

if TYPE_CHECKING:
    from pydantic import BaseModel

Parsed = TypeVar("Parsed", bound="BaseModel")


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Reply(Result):
    """The assistant's turn. Where tools were offered, `text` has neither the calls nor the reasoning."""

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


def to_reply(result: Result, format: replies.ReplyFormat | None = None) -> Reply:
    """With no format, the text stays whole. So does a call that is cut off or malformed, as text."""
    values = {each.name: getattr(result, each.name) for each in fields(result)}
    if format is None:
        return Reply(**values)
    parts, calls = replies.Reply(), []
    parts.add(replies.ReplyParser(format).feed(result.text, last=True))
    for call in parts.calls:
        if (arguments := call.parsed()) is None:
            parts.content += call.as_text()
        else:
            calls.append(ToolCall(call.id, call.name, arguments))
    return replace(Reply(**values), text=parts.content, reasoning=parts.reasoning, tool_calls=calls)


def to_object(reply: Reply, schema: type[Parsed]) -> Parsed | ShoalError:
    from pydantic import ValidationError  # slow to import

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
