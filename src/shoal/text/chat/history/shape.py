"""The names and forms in which a chat template wants the fields of a message."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.text.chat.history.messages import Message, has_pictures, with_content_parts


@dataclass(frozen=True)
class MessageShape:
    parts: bool = False  # content is a list of parts even where it is only text
    short_ids: bool = False  # Mistral's templates refuse any call id but nine letters and digits
    json_arguments: bool = False  # a call's arguments are JSON text
    reasoning_field: str | None = None  # where it reads an answer's reasoning
    always_reasoning: bool = False  # it fails on an answer without that field
    always_tools: bool = False  # it fails unless `tools` is a list
    tools_variable: str | None = None  # where it reads the tools, if not in `tools`

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        return [self._shaped(dict(message)) for message in messages]

    def tool_variables(self, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not tools:
            return {"tools": []} if self.always_tools else {}
        return {self.tools_variable: tools} if self.tools_variable else {}

    def _shaped(self, message: Message) -> Message:
        if message["role"] == "assistant" and self.always_reasoning:
            message.setdefault("reasoning_content", "")
        if self.reasoning_field and "reasoning_content" in message:
            message[self.reasoning_field] = message["reasoning_content"]
        if "tool_calls" in message:
            message["tool_calls"] = [self._shaped_call(call) for call in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = self._id(message.get("tool_call_id", ""))
        return with_content_parts(message) if self.parts or has_pictures(message) else message

    def _shaped_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.json_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return {**call, "id": self._id(call["id"]), "function": function}

    def _id(self, name: object) -> str:
        text = str(name)
        if not self.short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", text):
            return text
        return hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
