"""Detects a model's reply format from its chat template.

The template renders sample replies that are full of made-up words. The text around those words is the model's markers.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from shoal.text.chat.markers import ID, KEY, NAME, TAG, common_prefix, common_suffix, split_units
from shoal.text.chat.syntax import (
    HARMONY,
    LFM2,
    THINK,
    ChatFormat,
    LiteralArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
    is_unmarked,
)
from shoal.text.chat.template import probe_source
from shoal.text.tokenizers.detokenizer import first_match

_QUESTION, _CONTENT, _REASONING = "ZqQuestion", "ZqContent", "ZqReasoning"
_TOOL_NAMES, _KEYS, _VALUES = ("zqtoola", "zqtoolb"), ("zqkeya", "zqkeyb"), ("ZqValueA", "ZqValueB")
_IDS = ("zqcallida", "zqcallidb")  # Mistral's templates demand nine letters or digits

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in _KEYS},
    "required": [],
}
_SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in _TOOL_NAMES
]

_LAST_TAGS = re.compile(rf"(?:(?:{TAG.pattern})\w+)?(?:{TAG.pattern})\s*\Z")  # <think>, or <|open|>think<|sep|>
_CLOSING_THINK_TAG = re.compile(r"[<\[]/[\w:]*think[\w:]*[>\]]", re.IGNORECASE)

_ONE_ARGUMENT = {_KEYS[0]: _VALUES[0]}
_ONE_ARGUMENT_AS_JSON = re.compile(rf'\{{\s*"{_KEYS[0]}"\s*:\s*"{_VALUES[0]}"\s*\}}')
# A value of each type, and a pattern for how JSON or Python writes it.
_TYPED: dict[str, tuple[Any, str]] = {
    "integer": (7351, "7351"),
    "number": (73.5, r"73\.5"),
    "boolean": (True, r'(?<!")[Tt]rue'),
    "null": (None, r'(?<!")(?:null|None)'),
    "array": ([7351], r"\[\s*7351"),
    "object": ({"zq": 7351}, r"\{\s*\W?zq"),
}


class _TemplateSamples:
    """Each sample is the text after the user's question, and is empty if the template refuses it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], end_tokens: Collection[str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._end_tokens = [token for token in end_tokens if token]
        self._after_content = self.reply(_CONTENT).partition(_CONTENT)[2]

    def prompt(self, *, think: bool) -> str:
        return self._render([], think=think, generation_prompt=True)

    def reply(
        self, content: str = "", calls: Sequence[Mapping[str, Any]] = (), *, reasoning: str = "", is_past: bool = False
    ) -> str:
        """`calls` has the arguments of each call. A reply that `is_past` has another question after it."""
        thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        later = [{"role": "user", "content": "And then?"}] if is_past else []
        # Some templates require a field for reasoning, and some require the arguments as JSON text.
        for fields, encode in ((thoughts if reasoning else {}, dict), (thoughts, dict), (thoughts, json.dumps)):
            written = [
                {
                    "id": _IDS[at],
                    "type": "function",
                    "function": {"name": _TOOL_NAMES[at], "arguments": encode(arguments)},
                }
                for at, arguments in enumerate(calls)
            ]
            message = {"role": "assistant", "content": content, **fields} | ({"tool_calls": written} if calls else {})
            if text := self._render([message, *later], think=True, generation_prompt=False):
                return text
        return ""

    def before_turn_end(self, tail: str) -> str:
        """The part of `tail`, the end of a sample, that the model writes before its end token."""
        if found := first_match(self._after_content, self._end_tokens):
            tail = tail.removesuffix(self._after_content[found[0] + len(found[1]) :])
        elif not first_match(tail, self._end_tokens):
            tail = tail.removesuffix(common_suffix(tail, self._after_content))
        found = first_match(tail, self._end_tokens)
        return (tail[: found[0]] if found else tail).rstrip()

    def _render(self, replies: Sequence[Mapping[str, Any]], *, think: bool, generation_prompt: bool) -> str:
        variables = {**self._special_tokens, "enable_thinking": think, "add_generation_prompt": generation_prompt}
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        return (probe_source(self._source, messages, _SAMPLE_TOOLS, variables) or "").rpartition(_QUESTION)[2]


def detect_format(
    source: str, special_tokens: Mapping[str, str] | None = None, end_tokens: frozenset[str] = frozenset()
) -> ChatFormat:
    """`special_tokens` are the template's variables, and `end_tokens` the names of the tokens that end a reply."""
    names = {"bos_token": "<s>", "eos_token": "</s>", **(special_tokens or {})}
    return _detect(source, tuple(names.items()), end_tokens | {names["eos_token"]})


@lru_cache(maxsize=32)
def _detect(source: str, special_tokens: tuple[tuple[str, str], ...], end_tokens: frozenset[str]) -> ChatFormat:
    if "<|channel|>analysis" in source:
        return HARMONY
    samples = _TemplateSamples(source, dict(special_tokens), end_tokens)
    reasoning = _rendered_reasoning(samples) or _mentioned_reasoning(samples, source)
    empty_reasoning = (reasoning.start, reasoning.end) if reasoning else ()
    before, found, after = samples.reply(_CONTENT).partition(_CONTENT)
    header = samples.prompt(think=True)
    if reasoning and reasoning.start in header:
        header = header.rpartition(reasoning.start)[0]
    if not before.startswith(header.rstrip()):  # the generation prompt may add instructions
        header = before.partition(reasoning.start)[0] if reasoning else before

    def after_opening(text: str, *markers: str) -> str:
        text = text.removeprefix(common_prefix(text, header))
        for marker in (*empty_reasoning, *markers):
            if marker.strip() and text.lstrip().startswith(marker.strip()):
                text = text.lstrip().removeprefix(marker.strip())
        return text

    start = after_opening(before).lstrip() if found else ""
    calls = _detect_calls(samples, lambda text: after_opening(text, start))
    if not calls and "List of tools: " in source:
        calls = LFM2
    ends = [samples.before_turn_end(after)]
    if calls and TAG.fullmatch(after.strip()) and after.strip() not in end_tokens:
        ends.append(after)  # a tag that closes the turn, before the end token
    if calls and start:  # an answer and a call are then two messages, with markers between them
        between = samples.reply(_CONTENT, [{}]).partition(_CONTENT)[2].partition(_TOOL_NAMES[0])[0]
        if between.endswith(calls.openers[0]):
            ends.append(between.removesuffix(calls.openers[0]))
    if calls and reasoning and calls.openers[0].startswith(reasoning.end):
        # After reasoning, that part of the opener has been written already.
        calls = replace(calls, openers=(*calls.openers, calls.openers[0].removeprefix(reasoning.end)))
    tagged_ends = dict.fromkeys(end.strip() for end in ends if TAG.search(end))
    return ChatFormat(reasoning, calls, (start,) if start else (), tuple(tagged_ends))


def _rendered_reasoning(samples: _TemplateSamples) -> ReasoningFormat | None:
    """The markers that a template writes around the reasoning before an answer, or else before a call."""
    before, _, after = samples.reply(_CONTENT, reasoning=_REASONING).partition(_REASONING)
    before_call, _, to_call = samples.reply(calls=[{}], reasoning=_REASONING).partition(_REASONING)
    plain = [samples.reply(_CONTENT, is_past=is_past).partition(_CONTENT)[0] for is_past in (False, True)]
    if _CONTENT in after:
        between = after.partition(_CONTENT)[0]
    elif tag := TAG.search(to_call):
        before, between = before_call, to_call[: tag.end()]
    else:
        return None
    header = min(
        (common_prefix(before, text) for text in (*plain, samples.prompt(think=True)) if text), key=len, default=""
    )
    start = before.removeprefix(header).strip()
    # Text that precedes an answer even without reasoning marks the answer, unless it precedes calls too.
    content_start = common_suffix(between, plain[0].removeprefix(header))
    if content_start.strip() == between.strip():
        shared = common_prefix(between, to_call)
        content_start = between.removeprefix(shared) if shared.strip() else ""
        if not start and (tags := _LAST_TAGS.search(before)):  # every reply has the markers, even if empty
            start = tags[0].strip()
    end = between.removesuffix(content_start.lstrip())
    start = start or samples.prompt(think=True).removeprefix(header).strip()
    return _reasoning_format(start, end) if start and end.strip() else None


def _mentioned_reasoning(samples: _TemplateSamples, source: str) -> ReasoningFormat | None:
    """The reasoning markers in the source of a template that never renders past reasoning."""
    if not (tag := _CLOSING_THINK_TAG.search(source)):
        return THINK if THINK.start in source else None
    switched_off = re.search(rf"\n?{re.escape(tag[0])}\s*\Z", samples.prompt(think=False))
    return _reasoning_format(tag[0].replace("/", "", 1), switched_off[0] if switched_off else tag[0])


def _reasoning_format(start: str, end: str) -> ReasoningFormat:
    before, marker, after = end.partition(end.strip())
    return ReasoningFormat(start, marker, before, after)


def _detect_calls(samples: _TemplateSamples, after_opening: Callable[[str], str]) -> ToolFormat | None:
    """`after_opening` strips the text that every reply starts with, whether or not it has calls."""
    one = samples.reply(calls=[_ONE_ARGUMENT])
    if not re.search(f"{_TOOL_NAMES[0]}.*{_KEYS[0]}.*{_VALUES[0]}", one, re.DOTALL):
        return None
    arguments = None
    if match := _ONE_ARGUMENT_AS_JSON.search(one):
        written = match[0]
    elif arguments := _detect_arguments(samples, one):
        written = arguments.write(_ONE_ARGUMENT)
    if not (match or arguments) or written not in one:
        return None
    before, _, after = one.partition(written)
    opener, name, head = _with_placeholders(after_opening(before)).partition(NAME)
    tail = _with_placeholders(samples.before_turn_end(after))
    if not name:
        return None
    between = samples.reply(calls=[_ONE_ARGUMENT, _ONE_ARGUMENT]).partition(written)[2]
    if _TOOL_NAMES[1] in between:
        between = _with_placeholders(between.partition(_TOOL_NAMES[1])[0])
        call_end = common_prefix(tail, between).rstrip()
        joiner = between.removeprefix(call_end)
    else:  # the template takes one call a turn, but its model may write more
        call_end, joiner = tail, f"; {opener}" if is_unmarked(opener) else opener
    # Llama 3 may put this token first, and Mistral's models leave out the id that their templates write.
    openers = (opener, "<|python_tag|>" + opener.lstrip()) if opener.lstrip().startswith("{") else (opener,)
    heads = dict.fromkeys((NAME + head, NAME + re.sub(f"(?:{TAG.pattern}){ID}", "", head)))
    return ToolFormat(openers, tuple(heads), call_end, (joiner,), tail.removeprefix(call_end), arguments)


def _with_placeholders(text: str) -> str:
    """Replace a sample's tool names, call ids and indices by placeholders."""
    text = re.sub("|".join(_IDS), ID, re.sub("|".join(_TOOL_NAMES), NAME, text))
    return "".join(ID if unit in ("0", "1", "2") else unit for unit in split_units(text))


def _detect_arguments(samples: _TemplateSamples, one: str) -> TaggedArguments | LiteralArguments | None:
    """The syntax of arguments that are not a JSON object. `one` is a sample call with one string argument."""
    two = samples.reply(calls=[dict(zip(_KEYS, _VALUES, strict=True))])
    parts = re.search(f"{_TOOL_NAMES[0]}(.*?){_KEYS[0]}(.*?){_VALUES[0]}(.*?){_KEYS[1]}", two, re.DOTALL)
    if not parts:
        return None
    before_key, after_key, between = (part.replace(_KEYS[0], KEY) for part in parts.groups())
    end = common_prefix(between, one.partition(_VALUES[0])[2].replace(_KEYS[0], KEY)).rstrip()
    key_start = common_suffix(before_key, between.removeprefix(end))
    separator = between.removeprefix(end).removesuffix(key_start)
    backwards = samples.reply(calls=[dict(zip(_KEYS[::-1], _VALUES, strict=True))])
    sorts_keys = backwards.find(_KEYS[0]) < backwards.find(_KEYS[1])
    if not end:
        return None
    if not key_start.strip() and after_key.endswith(end):
        return LiteralArguments(after_key.removesuffix(end), separator + key_start, end, sorts_keys)
    starts = {"string": key_start + KEY + after_key}
    for kind, (value, pattern) in _TYPED.items():
        typed = re.search(f"{_KEYS[0]}(.*?){pattern}", samples.reply(calls=[{_KEYS[0]: value}]), re.DOTALL)
        starts[kind] = key_start + KEY + (typed[1] if typed else after_key)
    return TaggedArguments(starts, end, separator, sorts_keys, "CDATA" in samples.reply(calls=[{_KEYS[0]: "<&"}]))
