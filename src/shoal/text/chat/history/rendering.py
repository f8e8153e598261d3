"""Renders a history through a chat template, adapted as far as that template needs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shoal._errors import RequestError
from shoal.text.chat.history.adapt import adapt
from shoal.text.chat.history.capabilities import Capabilities
from shoal.text.chat.history.messages import Message
from shoal.text.chat.history.taught_tools import WriteCalls
from shoal.text.chat.template import render_source


def render_history(
    source: str,
    can: Capabilities,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    write: WriteCalls,
    variables: Mapping[str, Any],
) -> str:
    """A template may fail on what no probe held, such as a tool's schema. It is then asked for less, step by step."""

    def render(level: Capabilities) -> str:
        listed = [_complete(tool, level) for tool in tools] if level.tools else []
        shaped = level.shape.apply(adapt(messages, level, tools, write))
        return render_source(source, shaped, listed, {**level.shape.tool_variables(listed), **variables})

    try:
        return render(can)
    except RequestError:
        for level in (replace(can, tools=False), can.plain()):
            with suppress(RequestError):
                return render(level)
        raise


def _complete(tool: Mapping[str, Any], can: Capabilities) -> Mapping[str, Any]:
    if can.bare_tools:
        return tool
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {"name": "", **empty, **tool["function"]}}
