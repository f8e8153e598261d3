"""The formats in which models write tool calls, and the grammars that enforce them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal._errors import RequestError
from shoal.text.constraints.grammar import Constraint, json_rule


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False  # enforce the schema of its arguments even when calling it is optional

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls: start_marker, list_prefix, the calls joined by separator, list_suffix."""

    start_marker: str  # empty where a call can only be the whole reply
    list_prefix: str
    call_prefix: str  # before a call's arguments; NAME stands for the tool's name
    call_suffix: str
    separator: str
    list_suffix: str

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = [
            self.call_prefix_for(name) + json.dumps(values, ensure_ascii=False) + self.call_suffix
            for name, values in calls
        ]
        return self.start_marker + self.list_prefix + self.separator.join(written) + self.list_suffix

    def call_prefix_for(self, name: str) -> str:
        return self.call_prefix.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1])


HERMES = ToolFormat(
    "<tool_call>", "\n", '{"name": "NAME", "arguments": ', "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
LLAMA3 = ToolFormat("", "", '{"name": "NAME", "parameters": ', "}", "; ", "")
MISTRAL = ToolFormat("[TOOL_CALLS]", "[", '{"name": "NAME", "arguments": ', "}", ", ", "]")
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", "", "NAME[ARGS]", "", "[TOOL_CALLS]", "")


def tool_format_of(template: str) -> ToolFormat | None:
    """The format that a chat template uses, or None if it is not one of those above."""
    if "tools" not in template:
        return None
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template and "<function=" not in template:
        return HERMES
    return LLAMA3 if "ipython" in template else None


def instructions(tools: Sequence[Tool]) -> str:
    """A system prompt that describes the Hermes format, for a model whose template has no tool support."""
    listed = "\n".join(json.dumps(tool.for_template(), ensure_ascii=False) for tool in tools)
    example = HERMES.write([("TOOL_NAME", {"ARGUMENT": "VALUE"})])
    return f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\nTo call one, reply in this form:\n{example}"


def call_grammar(
    tool_format: ToolFormat,
    tools: Sequence[Tool],
    *,
    parallel: bool,
    optional: bool,
    content_constraint: Constraint | None,
) -> Constraint:
    """A grammar for well-formed calls. If `optional`, it also allows text, subject to any `content_constraint`."""
    rules = [f"call: {' | '.join(f'tool_{index}' for index in range(len(tools)))}"]
    for index, tool in enumerate(tools):
        arguments = json_rule({"type": "object", **(tool.parameters or {"additionalProperties": False})}, "tools")
        prefix, suffix = _literal(tool_format.call_prefix_for(tool.name)), _literal(tool_format.call_suffix)
        rules.append(f"tool_{index}: {prefix} arguments_{index} {suffix}")
        rules.append(f"arguments_{index}: {arguments}")
    more = f"({_literal(tool_format.separator)} call)*" if parallel else ""
    rules.append(f"calls: {_literal(tool_format.list_prefix)} call {more} {_literal(tool_format.list_suffix)}")
    start_marker = _literal(tool_format.start_marker)
    if not optional:
        rules.append(f"start: {start_marker} calls")
    elif content_constraint:
        if not content_constraint.lark.startswith("start: "):
            raise RequestError(
                f"{content_constraint.field} can't be used with tools; use a JSON schema or a regex",
                content_constraint.field,
            )
        rules += [f"start: {start_marker} calls | answer", "answer: " + content_constraint.lark.removeprefix("start: ")]
    elif tool_format.start_marker:
        rules += ["start: TEXT | opened calls", f"opened[lazy]: TEXT {start_marker}", r"TEXT: /(.|\n)*/"]
    else:
        rules += ['start: TEXT | "<|python_tag|>"? calls', r"TEXT: /[^{<\s](.|\n)*/"]
    return Constraint("\n".join(rules), "tools")


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
