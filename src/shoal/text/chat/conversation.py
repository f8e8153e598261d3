"""A conversation, and the prompt, grammar and reply parser that it needs."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from shoal._errors import RequestError
from shoal.text.chat import template, tools
from shoal.text.chat.replies import ReplyFormat
from shoal.text.chat.reply_plan import ReplyOptions, plan_reply
from shoal.text.chat.tools import Tool
from shoal.text.constraints.grammar import Constraint
from shoal.text.picture_sources import PictureSource
from shoal.text.tokenizers.vocabulary import Vocabulary

MAX_PICTURES = 64

_ROLES = ("system", "user", "assistant", "tool")
_PICTURE_PLACEHOLDER = "\udc00"  # an unpaired surrogate, so no valid text contains it


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation, with the grammar and the format of its reply."""

    text: str
    constraint: Constraint | None
    reply: ReplyFormat
    pictures: Mapping[str, PictureSource] = field(default_factory=dict)  # in prompt order, keyed by request field

    def tokens(self, vocabulary: Vocabulary) -> list[int]:
        # A text model's template writes BOS itself. A vision model's may leave that to the tokenizer.
        config = vocabulary.config
        lacks_bos = config.accepts_images and not self.text.startswith(config.special_tokens.get("bos_token", ""))
        return vocabulary.encode(self.text, add_special=lacks_bos)


@dataclass(frozen=True)
class Conversation:
    """Messages are in OpenAI's form, with text, or parts of text and image_url, for content."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    content_constraint: Constraint | None = None  # applies to a reply that is not a tool call
    continues: bool = False  # the last message is the start of the reply
    generation_prompt: bool = True
    think: bool | str | None = None  # off, on, or an effort; None leaves it to the template
    think_field: str = "think"  # the request field that errors about `think` should name
    thinking_budget: int | None = None  # the most tokens of reasoning; a hint, like `think`
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template

    def prompt(self, vocabulary: Vocabulary) -> ChatPrompt:
        pictures: dict[str, PictureSource] = {}
        messages = [_normalised_message(message, index, pictures) for index, message in enumerate(self.messages)]
        if pictures and not vocabulary.config.accepts_images:
            raise RequestError(
                "this model reads no pictures; send text alone, or use one such as SmolVLM", next(iter(pictures))
            )
        if len(pictures) > MAX_PICTURES:
            raise RequestError(f"messages has {len(pictures)} pictures; send up to {MAX_PICTURES}", "messages")
        prefill = messages.pop()["content"] if self.continues and messages else ""
        if not messages:
            raise RequestError("messages is empty; send at least one from the user", "messages")
        offered = self.tools if self.tool_choice != "none" else ()
        source = template.template_source(vocabulary.config, tools=bool(offered))
        native = tools.tool_format_of(source)
        if native is None:
            messages = _as_plain_text(messages, offered)
        elif native in (tools.MISTRAL, tools.MISTRAL_NAMED):
            messages = [_with_short_ids(message) for message in messages]
        text = template.render(
            vocabulary.config,
            [_with_content_parts(message) for message in messages] if vocabulary.config.accepts_images else messages,
            tools=[tool.for_template() for tool in offered] if native else (),
            variables={**self._thinking_variables(source), **self.variables},
            generation_prompt=self.generation_prompt or self.continues,
        )
        options = ReplyOptions(
            tools=offered,
            requires_call=self.tool_choice == "required",
            named_tool=self.named_tool,
            parallel_calls=self.parallel_calls,
            content_constraint=self.content_constraint,
            prefill=prefill,
            think=self.think,
            thinking_budget=self.thinking_budget,
        )
        plan = plan_reply(vocabulary, source, text, options)
        return ChatPrompt(text + plan.prompt_suffix + prefill, plan.constraint, plan.format, pictures)

    def _thinking_variables(self, source: str) -> dict[str, Any]:
        if self.think is None:
            return {}
        if self.think is True and not template.can_think(source):
            raise RequestError(
                f"{self.think_field} asks for reasoning, which this model doesn't support; leave it out",
                self.think_field,
            )
        if isinstance(self.think, bool):
            return {"enable_thinking": self.think}
        if "reasoning_effort" not in source:
            raise RequestError(
                f"{self.think_field} sets an effort, and this model has none; leave it out", self.think_field
            )
        return {"enable_thinking": True, "reasoning_effort": self.think}


def _normalised_message(message: Any, index: int, pictures: dict[str, PictureSource]) -> dict[str, Any]:
    """The message as templates expect it: text for content, and objects for the arguments of calls.

    Its pictures are added to `pictures`.
    """
    location = f"messages[{index}]"
    if not isinstance(message, Mapping):
        raise RequestError(f"{location} must be an object with a role and content", location)
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in _ROLES:
        raise RequestError(f"{location}.role is {role!r:.40}; use one of {', '.join(_ROLES)}", f"{location}.role")
    content = message.get("content")
    if isinstance(content, list):
        parts = [_part_text(part, f"{location}.content[{number}]", pictures) for number, part in enumerate(content)]
        content = "".join(
            "\n" * (_PICTURE_PLACEHOLDER not in pair) + pair[1] for pair in pairwise([_PICTURE_PLACEHOLDER, *parts])
        )
    if not isinstance(content, str) and (content is not None or role != "assistant"):
        raise RequestError(
            f"{location}.content must be text, or a list of text and image_url parts", f"{location}.content"
        )
    normalised = {key: value for key, value in message.items() if value is not None and value != []}
    if "tool_calls" in normalised:
        normalised["tool_calls"] = [
            _normalised_call(call, f"{location}.tool_calls") for call in normalised["tool_calls"]
        ]
    return normalised | {"role": role, "content": content or ""}


def _part_text(part: Any, location: str, pictures: dict[str, PictureSource]) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    image = part.get("image_url") if kind == "image_url" else None
    image = image if isinstance(image, Mapping) else {"url": image}
    if not isinstance(image.get("url"), str):
        raise RequestError(f"{location} must be a text part with its text, or an image_url part with a url", location)
    pictures[location] = PictureSource(image["url"], image.get("detail") == "low")
    return _PICTURE_PLACEHOLDER


def _with_content_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The form that the templates of vision models expect, even for plain text."""
    pieces = [piece for piece in re.split(f"({_PICTURE_PLACEHOLDER})", message["content"]) if piece] or [""]
    return message | {
        "content": [{"type": "image"} if p == _PICTURE_PLACEHOLDER else {"type": "text", "text": p} for p in pieces]
    }


def _normalised_call(call: Any, location: str) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
    except (KeyError, TypeError, AttributeError):
        raise RequestError(f"each of {location} needs function.name and function.arguments", location) from None
    except (ValueError, RecursionError):
        pass  # a call that a model wrote badly is still part of the conversation
    return {"id": call.get("id") or "", "type": "function", "function": {"name": str(name), "arguments": arguments}}


def _as_plain_text(messages: list[dict[str, Any]], offered: Sequence[Tool]) -> list[dict[str, Any]]:
    """Tools, calls and results inside ordinary messages, for a template that would drop them."""
    plain: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":
                plain[-1]["content"] += "\n" + result
            else:
                plain.append({"role": "user", "content": result})
        elif calls := message.get("tool_calls"):
            written = tools.HERMES.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            plain.append({"role": "assistant", "content": f"{message['content']}\n{written}".lstrip("\n")})
        else:
            plain.append(message)
    if not offered:
        return plain
    system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": system + tools.instructions(offered)}, *plain]


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates refuse any call id but nine letters and digits."""

    def short(name: object) -> str:
        text = str(name)
        return text if re.fullmatch(r"[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
