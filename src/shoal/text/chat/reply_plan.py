"""Turns what a request asks of a reply into a grammar that enforces it and a format in which to parse it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal._errors import RequestError
from shoal.text.chat.detection import detect_format
from shoal.text.chat.reasoning import ReasoningRules
from shoal.text.chat.replies import ReplyFormat
from shoal.text.chat.reply_grammar import LarkBuilder, ReplyGrammar, either
from shoal.text.chat.syntax import HERMES, THINK, ChatFormat, ReasoningFormat
from shoal.text.chat.tools import Tool
from shoal.text.constraints.constraint import Constraint
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    tools: Sequence[Tool] = ()  # those that the model is offered
    requires_call: bool = False
    named_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    content_constraint: Constraint | None = None  # applies to an answer that is not a tool call
    prefill: str = ""  # the start of the answer
    think: bool | str | None = None
    thinking_budget: int | None = None  # a negative one is no limit, as in llama.cpp


@dataclass(frozen=True)
class ReplyPlan:
    prompt_suffix: str  # the template's own markers, to go after the rendered text and before the prefill
    constraint: Constraint | None
    format: ReplyFormat


def chat_format(vocabulary: Vocabulary, source: str) -> ChatFormat:
    """How the model writes replies under the chat template `source`."""
    ends = frozenset(vocabulary.piece(token).decode(errors="replace") for token in vocabulary.end_tokens if token >= 0)
    return detect_format(source, vocabulary.config.special_tokens, ends)


def plan_reply(vocabulary: Vocabulary, source: str, rendered: str, options: ReplyOptions) -> ReplyPlan:
    """`rendered` is the prompt as the chat template `source` wrote it. Only its end is read."""
    syntax = chat_format(vocabulary, source)
    syntax = replace(syntax, calls=(syntax.calls or HERMES) if options.tools else None)
    suffix, rules = _opening(syntax, rendered, options)
    special_tokens = _special_tokens(syntax, vocabulary)
    constraint = _constraint(LarkBuilder(special_tokens), syntax, rules, options)
    if constraint and options.prefill and not rules:
        constraint = constraint.continuing(_after_reasoning(options.prefill, syntax.reasoning))
    is_constrained = constraint is not None and options.content_constraint is not None
    # A model may write <think> though its template never mentions it.
    reasoning: ReasoningFormat | None = syntax.reasoning or THINK
    if is_constrained and not rules:
        reasoning = None
    reply = ReplyFormat(
        syntax=replace(syntax, reasoning=reasoning),
        tools={tool.name: tool.parameters or {} for tool in options.tools},
        parallel=options.parallel_calls,
        in_reasoning=rules is not None and rules.is_open,
        is_constrained=is_constrained,
        marker_tokens=frozenset(special_tokens.values()),
        reasoning_rules=rules,
    )
    return ReplyPlan(suffix, constraint, reply)


def _opening(syntax: ChatFormat, rendered: str, options: ReplyOptions) -> tuple[str, ReasoningRules | None]:
    """The text to append to the prompt, and the rules for reasoning if the reply can have any."""
    reasoning, prefill, ending = syntax.reasoning, options.prefill, rendered.rstrip()
    content_start = syntax.content_starts[0] if prefill and syntax.content_starts else ""
    # In a format with several messages in a reply, such as Harmony, every prompt ends with the reasoning's end marker.
    is_closed = reasoning and ending.endswith(reasoning.end)
    if not reasoning or (is_closed and (not syntax.content_starts or ending.endswith(reasoning.start + reasoning.end))):
        return content_start, None
    is_open = ending.endswith(reasoning.start)
    budget = 0 if options.think is False else options.thinking_budget
    budget = None if budget is not None and budget < 0 else budget
    if prefill.lstrip().startswith(reasoning.start):  # the prefill starts with reasoning
        is_unfinished = reasoning.end not in prefill
        return "", ReasoningRules(reasoning, True, budget, syntax.content_starts) if is_unfinished else None
    if prefill or (is_open and budget == 0):
        return (_closing(reasoning, rendered) if is_open else "") + content_start, None
    return "", ReasoningRules(reasoning, is_open, budget, syntax.content_starts)


def _after_reasoning(prefill: str, reasoning: ReasoningFormat | None) -> str:
    if reasoning and prefill.lstrip().startswith(reasoning.start):
        return prefill.partition(reasoning.end)[2].lstrip()
    return prefill


def _closing(reasoning: ReasoningFormat, rendered: str) -> str:
    """The text that closes the prompt's open reasoning and leaves it empty, as the template would write it."""
    return (reasoning.before_end if rendered[-1].isspace() else "") + reasoning.end + reasoning.after_end


def _special_tokens(syntax: ChatFormat, vocabulary: Vocabulary) -> dict[str, int]:
    """The special tokens in the format's markers, by name."""
    markers = [*syntax.content_starts, *syntax.content_ends, *(syntax.calls.markers if syntax.calls else ())]
    markers += [syntax.reasoning.start, syntax.reasoning.end] if syntax.reasoning else []
    tokens = set(vocabulary.encode("\n".join(markers), add_special=False) if markers else ())
    special = (tokens & vocabulary.hidden) | (tokens & vocabulary.end_tokens)
    return {vocabulary.piece(token).decode(errors="replace"): token for token in special}


def _constraint(
    lark: LarkBuilder, syntax: ChatFormat, rules: ReasoningRules | None, options: ReplyOptions
) -> Constraint | None:
    named, content, has_started = options.named_tool, options.content_constraint, bool(options.prefill)
    required = options.requires_call or named is not None
    tools = [tool for tool in options.tools if named in (None, tool.name)]
    if required and not tools:
        wanted = f"the tool {named!r:.80}" if named else "a tool"
        raise RequestError(f"tool_choice asks for {wanted}, which tools doesn't list; add it there", "tool_choice")
    grammar, is_free = ReplyGrammar(lark, syntax), not (required or content or syntax.content_starts)
    if syntax.calls and (required or content or any(tool.strict for tool in tools)):
        calls = grammar.calls(syntax.calls, tools, parallel=options.parallel_calls and named is None)
        field, answer = "tools", grammar.only_calls(syntax.calls, calls)
        if content and not required:
            answer = either([answer, grammar.content(content, has_started=has_started)])
        elif not required:
            names = [tool.name for tool in tools]
            answer = grammar.text_or_calls(syntax.calls, calls, names, has_started=has_started)
    elif content and (rules or syntax.content_starts):
        field, answer = content.field, grammar.content(content, has_started=has_started)
    else:
        return content
    if rules:
        answer = grammar.after_reasoning(answer, rules.format, is_open=rules.is_open, is_free=is_free)
    return Constraint(lark.text(answer), field)
