"""Takes lists as programs have them, such as a generator, an array or a pandas column, and refuses the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

from shoal._errors import RequestError
from shoal.text.chat.questions import Messages


def as_list(
    value: Any,
    rule: str = "a prompt must be text, a list of token ids or a list of chat messages",
    field: str = "prompt",
) -> list[Any]:
    # A DataFrame would give its columns' names.
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__") or hasattr(value, "columns"):
        raise RequestError(rule, field)
    return list(value)


def texts(value: Any, field: str) -> list[str]:
    items = as_list(value, f"{field} must be a list of texts", field)
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise RequestError(f"{field}[{index}] is {item!r:.40}; give text", field)
    return list(map(str, items))


def is_chat(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def chats(prompts: Any) -> tuple[list[Messages], bool]:
    """Text becomes a user's message. Also gives whether this was one prompt, and no list of them."""
    rule = "prompts must be text, a list of chat messages, or a list of those"
    items = prompts if isinstance(prompts, str) else as_list(prompts, rule, "prompts")
    is_one = isinstance(items, str) or is_chat(items)
    each: list[Any] = [items] if is_one else list(items)
    for index, item in enumerate(each):
        if not (isinstance(item, str) or is_chat(item)):
            raise RequestError(f"prompts[{index}] is {item!r:.40}; give text or a list of chat messages", "prompts")
    return [[{"role": "user", "content": item}] if isinstance(item, str) else item for item in each], is_one
