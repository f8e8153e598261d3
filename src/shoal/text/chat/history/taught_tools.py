"""Tools, calls and results as ordinary text, for a template that has no place for them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.text.chat.history.messages import Message

WriteCalls = Callable[[Sequence[tuple[str, Any]]], str]  # from names and arguments to the model's own text

RESULT_MARKERS = ("<tool_response>", "</tool_response>")

_EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def instructions(tools: Sequence[Mapping[str, Any]], write: WriteCalls) -> str:
    """The example calls a real tool, since a small model copies a placeholder's name."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    function = tools[0]["function"]
    example = write([(function["name"], _example_arguments(function.get("parameters") or {}))])
    return (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, reply in this form, with the name and the arguments that you need:\n{example}\n"
        "When you have the result that you need, answer in plain words."
    )


def tagged_results(results: Sequence[Message]) -> Message:
    """In Hermes's form, for a model that knows tools."""
    start, end = RESULT_MARKERS
    return {"role": "user", "content": "\n".join(f"{start}\n{result['content']}\n{end}" for result in results)}


def plain_results(results: Sequence[Message], *, invites_answer: bool = False) -> Message:
    """A small model that knows no tools copies tags, and calls again for ever unless it is asked to answer."""
    paragraphs = [f"Result of {result.get('name') or 'an earlier call'}: {result['content']}" for result in results]
    return {"role": "user", "content": "\n\n".join(paragraphs + ["Now answer in plain words."] * invites_answer)}


def _example_arguments(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, Mapping):
        return {}
    return {
        name: _EXAMPLES.get(str(each.get("type")), "...") if isinstance(each, Mapping) else "..."
        for name, each in properties.items()
        if not isinstance(required, list) or name in required
    }
