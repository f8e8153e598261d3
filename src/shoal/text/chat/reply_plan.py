"""What a request asks of a reply, as a grammar that enforces it and a format in which to parse it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal._errors import RequestError
from shoal.text.chat import tools
from shoal.text.chat.replies import ReplyFormat
from shoal.text.chat.tools import Tool, ToolFormat
from shoal.text.constraints.grammar import Constraint
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    tools: Sequence[Tool] = ()  # those offered
    requires_call: bool = False
    named_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    content_constraint: Constraint | None = None  # applies to an answer that is not a tool call
    prefill: str = ""  # the start of the answer
    think: bool | str | None = None
    thinking_budget: int | None = None


@dataclass(frozen=True)
class ReplyPlan:
    prompt_suffix: str  # the template's own markers, to go after the rendered text and before the prefill
    constraint: Constraint | None
    format: ReplyFormat


def plan_reply(vocabulary: Vocabulary, source: str, rendered: str, options: ReplyOptions) -> ReplyPlan:
    """`rendered` is the prompt as the chat template `source` wrote it. Only its end is read."""
    tool_format = tools.tool_format_of(source) or tools.HERMES
    constraint = _constraint(tool_format, options)
    thinking, suffix = rendered.rstrip().endswith("<think>"), ""
    if thinking and (constraint or options.prefill or options.think is False):
        thinking, suffix = False, "</think>\n\n"
    is_constrained_content = constraint is not None and constraint is options.content_constraint
    reply = ReplyFormat(
        tool_format=tool_format if options.tools else None,
        tool_names=frozenset(tool.name for tool in options.tools),
        parallel=options.parallel_calls,
        thinking=None if is_constrained_content else thinking,
    )
    return ReplyPlan(suffix, constraint, reply)


def _constraint(tool_format: ToolFormat, options: ReplyOptions) -> Constraint | None:
    offered, named, content = options.tools, options.named_tool, options.content_constraint
    required = options.requires_call or named is not None
    callable_tools = [tool for tool in offered if named in (None, tool.name)]
    if required and not callable_tools:
        wanted = f"the tool {named!r:.80}" if named else "a tool"
        raise RequestError(f"tool_choice asks for {wanted}, which tools doesn't list; add it there", "tool_choice")
    if not required and not (offered and (content or any(tool.strict for tool in offered))):
        return content
    parallel = options.parallel_calls and named is None
    return tools.call_grammar(
        tool_format, callable_tools, parallel=parallel, optional=not required, content_constraint=content
    )
