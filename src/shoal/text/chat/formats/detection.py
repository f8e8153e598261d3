"""Works out a model's reply format by comparing sample replies that its chat template renders."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from shoal.text.chat.formats.call_detection import detect_calls
from shoal.text.chat.formats.markers import TAG, common_prefix, common_suffix
from shoal.text.chat.formats.samples import CONTENT, REASONING, TOOLS, TemplateSamples
from shoal.text.chat.formats.syntax import HARMONY, LFM2, THINK, ChatFormat, ReasoningFormat

_LAST_TAGS = re.compile(rf"(?:(?:{TAG.pattern})\w+)?(?:{TAG.pattern})\s*\Z")  # <think>, or <|open|>think<|sep|>
_CLOSING_THINK_TAG = re.compile(r"[<\[]/[\w:]*think[\w:]*[>\]]", re.IGNORECASE)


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
    samples = TemplateSamples(source, dict(special_tokens), end_tokens)
    reasoning = _rendered_reasoning(samples) or _mentioned_reasoning(samples, source)
    empty_reasoning = (reasoning.start, reasoning.end) if reasoning else ()
    before, found, after = samples.reply(CONTENT).partition(CONTENT)
    header = samples.prompt(think=True)
    if reasoning and reasoning.start in header:
        header = header.rpartition(reasoning.start)[0]
    if not before.startswith(header.rstrip()):  # as where a generation prompt adds instructions
        header = before.partition(reasoning.start)[0] if reasoning else before

    def after_opening(text: str, *markers: str) -> str:
        text = text.removeprefix(common_prefix(text, header))
        for marker in (*empty_reasoning, *markers):
            if marker.strip() and text.lstrip().startswith(marker.strip()):
                text = text.lstrip().removeprefix(marker.strip())
        return text

    start = after_opening(before).lstrip() if found else ""
    calls = detect_calls(samples, lambda text: after_opening(text, start))
    if not calls and "List of tools: " in source:
        calls = LFM2
    ends = [samples.before_turn_end(after)]
    if calls and TAG.fullmatch(after.strip()) and after.strip() not in end_tokens:  # so it comes before the end token
        ends.append(after)
    if calls and start:  # an answer and a call are then two messages, with markers between them
        between = samples.reply(CONTENT, [{}]).partition(CONTENT)[2].partition(TOOLS[0])[0]
        ends += [between.removesuffix(calls.openers[0])] * between.endswith(calls.openers[0])
    if calls and reasoning and calls.openers[0].startswith(reasoning.end):  # which the reasoning has then written
        calls = replace(calls, openers=(*calls.openers, calls.openers[0].removeprefix(reasoning.end)))
    tagged_ends = dict.fromkeys(end.strip() for end in ends if TAG.search(end))
    return ChatFormat(reasoning, calls, (start,) if start else (), tuple(tagged_ends))


def _rendered_reasoning(samples: TemplateSamples) -> ReasoningFormat | None:
    """The markers around reasoning that a template writes before an answer, or else only before a call."""
    before, _, after = samples.reply(CONTENT, reasoning=REASONING).partition(REASONING)
    before_call, _, to_call = samples.reply(calls=[{}], reasoning=REASONING).partition(REASONING)
    plain = [samples.reply(CONTENT, is_past=is_past).partition(CONTENT)[0] for is_past in (False, True)]
    if CONTENT in after:
        between = after.partition(CONTENT)[0]
    elif tag := TAG.search(to_call):
        before, between = before_call, to_call[: tag.end()]
    else:
        return None
    header = min(
        (common_prefix(before, text) for text in (*plain, samples.prompt(think=True)) if text), key=len, default=""
    )
    start = before.removeprefix(header).strip()
    # What an answer has before it even with no reasoning is its own marker, unless calls have it too.
    content_start = common_suffix(between, plain[0].removeprefix(header))
    if content_start.strip() == between.strip():
        shared = common_prefix(between, to_call)
        content_start = between.removeprefix(shared) if shared.strip() else ""
        if not start and (tags := _LAST_TAGS.search(before)):  # every reply has the markers, if with nothing inside
            start = tags[0].strip()
    end = between.removesuffix(content_start.lstrip())
    start = start or samples.prompt(think=True).removeprefix(header).strip()
    return _spaced(start, end) if start and end.strip() else None


def _mentioned_reasoning(samples: TemplateSamples, source: str) -> ReasoningFormat | None:
    """For a template that leaves past reasoning out, and only strips it, asks for it or switches it off."""
    if not (tag := _CLOSING_THINK_TAG.search(source)):
        return THINK if THINK.start in source else None
    switched_off = re.search(rf"\n?{re.escape(tag[0])}\s*\Z", samples.prompt(think=False))
    return _spaced(tag[0].replace("/", "", 1), switched_off[0] if switched_off else tag[0])


def _spaced(start: str, end: str) -> ReasoningFormat:
    before, marker, after = end.partition(end.strip())
    return ReasoningFormat(start, marker, before, after)
