"""Validates a request's messages, and normalises them to the one form that the rest of this package uses."""

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from shoal._errors import RequestError
from shoal.text.documents import file_as_parts
from shoal.text.picture_source import PictureSource
from shoal.text.tokenizers.escaping import ControlTokens

Message = dict[str, Any]  # a role and text for content; perhaps tool_calls, tool_call_id, name and reasoning_content

_ROLES = ("system", "user", "assistant", "tool")
_PICTURE_PLACEHOLDER = "\udc00"  # an unpaired surrogate, so no valid text contains it
_FILE_NOTE = "[A file was here, which this model can't read.]"
_PICTURE_NOTE = "[A picture was here, which this model can't see.]"


def normalise_message(message: Any, index: int, pictures: dict[str, PictureSource] | None) -> Message:
    """The message as templates expect it: text for content, and objects for the arguments of calls.

    Its pictures are added to `pictures`. If that is None, each becomes a note that a picture was there.
    """
    location = f"messages[{index}]"
    if not isinstance(message, Mapping):
        raise RequestError(f"{location} must be an object with a role and content", location)
    message = _in_current_form(message)
    role = message.get("role")
    if role not in _ROLES:
        raise RequestError(f"{location}.role is {role!r:.40}; use one of {', '.join(_ROLES)}", f"{location}.role")
    content = message.get("content")
    if isinstance(content, list):
        parts = [_part_text(part, f"{location}.content[{number}]", pictures) for number, part in enumerate(content)]
        content = _joined_parts(parts)
    if not isinstance(content, str) and (content is not None or role not in ("assistant", "tool")):
        raise RequestError(
            f"{location}.content must be text, or a list of text and image_url parts", f"{location}.content"
        )
    fields = {key: value for key, value in message.items() if value is not None and value != []}
    if "tool_calls" in fields:
        fields["tool_calls"] = [
            _normalised_call(call, f"{location}.tool_calls", f"call_{index}_{number}")
            for number, call in enumerate(fields["tool_calls"])
        ]
    if role == "tool" and not fields.get("tool_call_id"):  # some templates show only one result for each id
        fields["tool_call_id"] = f"result_{index}"
    return fields | {"role": role, "content": content or ""}


def with_files_read(message: Any, index: int, *, with_pictures: bool, is_old: bool) -> Any:
    """The message with each file as text and pictures. In an old turn, one that can't be read becomes a note."""
    if not (isinstance(message, Mapping) and isinstance(content := message.get("content"), list)):
        return message
    parts = []
    for number, part in enumerate(content):
        if not is_file(part):
            parts.append(part)
            continue
        try:
            parts += file_as_parts(part, f"messages[{index}].content[{number}]", with_pictures=with_pictures)
        except RequestError:
            if not is_old:
                raise
            parts.append({"type": "text", "text": _FILE_NOTE})
    return {**message, "content": parts}


def is_file(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "file"


def escape_message(message: Message, controls: ControlTokens) -> Message:
    """Escape the control tokens in a message, so that they are tokenised as plain text.

    A system prompt or a past answer may contain the model's markers for reasoning and calls. In those two, markers
    that are not special tokens are left unescaped.
    """
    allowed = {"system": controls.markers, "assistant": controls.markers | {"<think>", "</think>"}}
    others = escape_value({key: value for key, value in message.items() if key != "content"}, controls)
    return {**others, "content": controls.escape(message["content"], allowed.get(message["role"], ()))}


def escape_value(value: Any, controls: ControlTokens) -> Any:
    if isinstance(value, Mapping):
        return {escape_value(key, controls): escape_value(item, controls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_value(item, controls) for item in value]
    return controls.escape(value) if isinstance(value, str) else value


def has_pictures(message: Message) -> bool:
    return _PICTURE_PLACEHOLDER in message["content"]


def without_pictures(message: Message) -> tuple[Message, str]:
    """Split a message into one with only its text, and a content string with only its pictures."""
    count = message["content"].count(_PICTURE_PLACEHOLDER)
    return message | {"content": message["content"].replace(_PICTURE_PLACEHOLDER, "")}, _PICTURE_PLACEHOLDER * count


def with_picture_markers(message: Message, marker: str) -> Message:
    """Write `marker` for each picture, for a template that takes only text, like those in LLaVA's GGUF files."""
    return message | {"content": message["content"].replace(_PICTURE_PLACEHOLDER, marker + "\n")}


def with_content_parts(message: Message) -> Message:
    """The message with its content as a list of parts, as the templates of vision models expect."""
    pieces = [piece for piece in re.split(f"({_PICTURE_PLACEHOLDER})", message["content"]) if piece] or [""]
    return message | {
        "content": [{"type": "image"} if p == _PICTURE_PLACEHOLDER else {"type": "text", "text": p} for p in pieces]
    }


def _in_current_form(message: Mapping[str, Any]) -> Message:
    """Rewrite OpenAI's other ways to say the same: two more roles, a refusal, and a call in the older form."""
    fields = dict(message)
    refusal, call = fields.pop("refusal", None), fields.pop("function_call", None)
    if fields.get("role") in ("developer", "function"):
        fields["role"] = "system" if fields["role"] == "developer" else "tool"
    if refusal and not fields.get("content"):
        fields["content"] = refusal
    if call and not fields.get("tool_calls"):
        fields["tool_calls"] = [{"function": call}]
    return fields


def _joined_parts(parts: list[str]) -> str:
    """A line break separates two texts, but not a text and a picture."""
    pieces = parts[:1]
    for before, part in pairwise(parts):
        pieces.append(part if _PICTURE_PLACEHOLDER in (before, part) else f"\n{part}")
    return "".join(pieces)


def _part_text(part: Any, location: str, pictures: dict[str, PictureSource] | None) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("text", "refusal") and isinstance(part.get(kind), str):
        return str(part[kind])
    image = part.get("image_url") if kind == "image_url" else None
    image = image if isinstance(image, Mapping) else {"url": image}
    if not isinstance(image.get("url"), str):
        raise RequestError(f"{location} must be a text part with its text, or an image_url part with a url", location)
    if pictures is None:
        return _PICTURE_NOTE
    pictures[location] = PictureSource(image["url"], image.get("detail") == "low")
    return _PICTURE_PLACEHOLDER


def _normalised_call(call: Any, location: str, default_id: str) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
    except (KeyError, TypeError, AttributeError):
        raise RequestError(f"each of {location} needs function.name and function.arguments", location) from None
    except (ValueError, RecursionError):
        pass
    if not isinstance(arguments, Mapping):  # a call that a model wrote badly is still part of the conversation
        arguments = {"arguments": arguments}
    return {
        "id": call.get("id") or default_id,
        "type": "function",
        "function": {"name": str(name), "arguments": arguments},
    }
