"""The grammar of a whole reply: free reasoning, and then calls or an answer."""

import re
from collections.abc import Sequence

from shoal.text.chat.formats.markers import ID, NAME, TAG
from shoal.text.chat.formats.syntax import ChatFormat, ReasoningFormat, ToolFormat, is_unmarked
from shoal.text.chat.grammars.arguments import arguments_rule
from shoal.text.chat.grammars.lark import ANY_TEXT, LarkBuilder, either, literal
from shoal.text.chat.tools import Tool
from shoal.text.constraints.constraint import Constraint


class ReplyGrammar:
    """Each method gives a Lark expression, whose rules are collected in `lark`."""

    def __init__(self, lark: LarkBuilder, syntax: ChatFormat) -> None:
        self._lark, self._syntax = lark, syntax

    def after_reasoning(self, answer: str, reasoning: ReasoningFormat, *, is_open: bool, is_free: bool) -> str:
        """`is_free` says that the answer may start with any text."""
        lark = self._lark
        start, body = "" if is_open else lark.opening(reasoning.start), lark.without([reasoning.end])
        if start and is_free and lark.marker(reasoning.start) == literal(reasoning.start):
            # Free text would swallow a start that is plain text, unless one terminal has both it and the body.
            start, body = "", lark.terminal(rf"/\s*/ {literal(reasoning.start)} {body}")
        thought = f"{start} {lark.until(reasoning.end, body)} {lark.marker(reasoning.after_end)}"
        return f"({thought}){'' if is_open else '?'} {answer}"

    def content(self, constraint: Constraint, *, has_started: bool) -> str:
        """A constrained answer. The reply ends with it, with no end marker."""
        starts = () if has_started else self._syntax.content_starts[:1]
        return " ".join([*map(self._lark.opening, starts), self._lark.rule(constraint.rule)])

    def calls(self, tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Calls from the first one's name on."""
        lark, alternatives = self._lark, []
        for tool in tools:
            heads = either(lark.marker(head, {NAME: tool.name}) for head in tool_format.heads)
            arguments = arguments_rule(lark, tool, tool_format.arguments)
            alternatives.append(f"{heads} {arguments} {lark.marker(tool_format.call_end, {NAME: tool.name})}")
        call = lark.rule(either(alternatives))
        more = f"({either(map(lark.marker, tool_format.joiners))} {call})*" if parallel else ""
        return lark.rule(f"{call} {more} {lark.marker(tool_format.closer)}")

    def only_calls(self, tool_format: ToolFormat, calls: str) -> str:
        return f"{either(map(self._lark.opening, tool_format.openers))} {calls}"

    def text_or_calls(self, tool_format: ToolFormat, calls: str, names: Sequence[str], *, has_started: bool) -> str:
        """Free text, in which whatever starts as a call goes on as a well-formed one."""
        lark, syntax = self._lark, self._syntax
        openers = [opener.lstrip() for opener in tool_format.openers]
        marked = {opener: _trigger(opener) for opener in openers if not is_unmarked(opener)}
        if syntax.content_starts:  # a call is a message of its own, and its opener may be ordinary words
            marked = {opener: trigger for opener, trigger in marked.items() if TAG.search(trigger)}
        text = lark.without([*marked.values(), *syntax.content_ends])
        starts = () if has_started else syntax.content_starts
        excluded = [literal(syntax.reasoning.start)] if syntax.reasoning else []
        for opener in openers:
            if opener not in marked and not starts:
                excluded += [literal(opener[0])] if opener else [literal(name) + r" /\s/" for name in names]
        if excluded and not starts:
            text = lark.terminal(rf"{text} & ~(/\s*/ {either(excluded)} {ANY_TEXT})")
        only_calls = self.only_calls(tool_format, calls)
        endings = [f"{text}?"]
        endings += [f"{lark.until(end, text)} ({only_calls})?" for end in syntax.content_ends]
        for opener, trigger in marked.items():
            endings.append(f"{lark.until(trigger, text)} {lark.marker(opener.removeprefix(trigger))} {calls}")
        if starts:
            return either([only_calls, f"{either(map(lark.opening, starts))} {either(endings)}"])
        unmarked = [f"{lark.opening(opener)} {calls}" for opener in openers if opener not in marked]
        return either([*endings, *unmarked])


def _trigger(opener: str) -> str:
    """The start of an opener that ordinary text doesn't have."""
    tag = TAG.search(opener)
    return re.split(ID, opener[: tag.end()] if tag else opener)[0]
