"""The conventions in which models write tool calls, and grammars that hold a model to one."""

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
    strict: bool = False  # its arguments must fit even when the model is free not to call it

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class Convention:
    """Calls are written as opener, lead, call, separator, call ..., closer."""

    opener: str  # empty where a call can only be the whole reply
    lead: str
    head: str  # of a call, with NAME for the tool's; its arguments follow
    tail: str
    separator: str
    closer: str

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = [self.head_for(name) + json.dumps(values, ensure_ascii=False) + self.tail for name, values in calls]
        return self.opener + self.lead + self.separator.join(written) + self.closer

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1])


HERMES = Convention(
    "<tool_call>", "\n", '{"name": "NAME", "arguments": ', "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
LLAMA3 = Convention("", "", '{"name": "NAME", "parameters": ', "}", "; ", "")
MISTRAL = Convention("[TOOL_CALLS]", "[", '{"name": "NAME", "arguments": ', "}", ", ", "]")
MISTRAL_NAMED = Convention("[TOOL_CALLS]", "", "NAME[ARGS]", "", "[TOOL_CALLS]", "")


def convention_of(template: str) -> Convention | None:
    """The convention that a chat template teaches, if it is one of these."""
    if "tools" not in template:
        return None
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template and "<function=" not in template:
        return HERMES
    return LLAMA3 if "ipython" in template else None


def instructions(tools: Sequence[Tool]) -> str:
    """Teaches the Hermes convention to a model whose template has none."""
    listed = "\n".join(json.dumps(tool.for_template(), ensure_ascii=False) for tool in tools)
    example = HERMES.write([("TOOL_NAME", {"ARGUMENT": "VALUE"})])
    return f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\nTo call one, reply in this form:\n{example}"


def call_grammar(
    convention: Convention, tools: Sequence[Tool], *, parallel: bool, optional: bool, answer: Constraint | None
) -> Constraint:
    """Well-formed calls. If they are optional, the reply may be `answer` instead, or else any text."""
    rules = [f"call: {' | '.join(f'tool_{index}' for index in range(len(tools)))}"]
    for index, tool in enumerate(tools):
        arguments = json_rule({"type": "object", **(tool.parameters or {"additionalProperties": False})}, "tools")
        rules.append(
            f"tool_{index}: {_literal(convention.head_for(tool.name))} arguments_{index} {_literal(convention.tail)}"
        )
        rules.append(f"arguments_{index}: {arguments}")
    more = f"({_literal(convention.separator)} call)*" if parallel else ""
    rules.append(f"calls: {_literal(convention.lead)} call {more} {_literal(convention.closer)}")
    opener = _literal(convention.opener)
    if not optional:
        rules.append(f"start: {opener} calls")
    elif answer:
        if not answer.lark.startswith("start: "):
            raise RequestError(f"{answer.field} can't be used with tools; use a JSON schema or a regex", answer.field)
        rules += [f"start: {opener} calls | answer", "answer: " + answer.lark.removeprefix("start: ")]
    elif convention.opener:
        rules += ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opener}", r"TEXT: /(.|\n)*/"]
    else:
        rules += ['start: TEXT | "<|python_tag|>"? calls', r"TEXT: /[^{<\s](.|\n)*/"]
    return Constraint("\n".join(rules), "tools")


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
