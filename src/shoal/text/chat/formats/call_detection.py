"""Works out how a chat template writes tool calls and their arguments."""

import re
from collections.abc import Callable
from typing import Any

from shoal.text.chat.formats.markers import ID, KEY, NAME, TAG, common_prefix, common_suffix, units
from shoal.text.chat.formats.samples import IDS, KEYS, TOOLS, VALUES, TemplateSamples
from shoal.text.chat.formats.syntax import LiteralArguments, TaggedArguments, ToolFormat, is_unmarked

_ONE = {KEYS[0]: VALUES[0]}
_ONE_AS_JSON = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"{VALUES[0]}"\s*\}}')
# A value of each type, and a pattern for how JSON or Python writes it.
_TYPED: dict[str, tuple[Any, str]] = {
    "integer": (7351, "7351"),
    "number": (73.5, r"73\.5"),
    "boolean": (True, r'(?<!")[Tt]rue'),
    "null": (None, r'(?<!")(?:null|None)'),
    "array": ([7351], r"\[\s*7351"),
    "object": ({"zq": 7351}, r"\{\s*\W?zq"),
}


def detect_calls(samples: TemplateSamples, after_opening: Callable[[str], str]) -> ToolFormat | None:
    """`after_opening` takes away what a reply starts with whether or not it has calls."""
    one = samples.reply(calls=[_ONE])
    if not re.search(f"{TOOLS[0]}.*{KEYS[0]}.*{VALUES[0]}", one, re.DOTALL):
        return None
    arguments = None
    if match := _ONE_AS_JSON.search(one):
        written = match[0]
    elif arguments := _arguments(samples, one):
        written = arguments.write(_ONE)
    if not (match or arguments) or written not in one:
        return None
    before, _, after = one.partition(written)
    opener, name, head = _generalised(after_opening(before)).partition(NAME)
    tail = _generalised(samples.before_turn_end(after))
    if not name:
        return None
    between = samples.reply(calls=[_ONE, _ONE]).partition(written)[2]
    if TOOLS[1] in between:
        between = _generalised(between.partition(TOOLS[1])[0])
        call_end = common_prefix(tail, between).rstrip()
        joiner = between.removeprefix(call_end)
    else:  # the template takes one call a turn, but its model may write more
        call_end, joiner = tail, "; " * is_unmarked(opener) + opener
    # Llama 3 may put this token first, and Mistral's models leave out the id that their templates write.
    openers = (opener, "<|python_tag|>" + opener.lstrip()) if opener.lstrip().startswith("{") else (opener,)
    heads = dict.fromkeys((NAME + head, NAME + re.sub(f"(?:{TAG.pattern}){ID}", "", head)))
    return ToolFormat(openers, tuple(heads), call_end, (joiner,), tail.removeprefix(call_end), arguments)


def _generalised(text: str) -> str:
    """With placeholders for the sample's tool names, ids and indices."""
    text = re.sub("|".join(IDS), ID, re.sub("|".join(TOOLS), NAME, text))
    return "".join(ID if unit in ("0", "1", "2") else unit for unit in units(text))


def _arguments(samples: TemplateSamples, one: str) -> TaggedArguments | LiteralArguments | None:
    """The syntax of arguments that are not a JSON object. `one` is a call with one string."""
    two = samples.reply(calls=[dict(zip(KEYS, VALUES, strict=True))])
    parts = re.search(f"{TOOLS[0]}(.*?){KEYS[0]}(.*?){VALUES[0]}(.*?){KEYS[1]}", two, re.DOTALL)
    if not parts:
        return None
    before_key, after_key, between = (part.replace(KEYS[0], KEY) for part in parts.groups())
    end = common_prefix(between, one.partition(VALUES[0])[2].replace(KEYS[0], KEY)).rstrip()
    key_start = common_suffix(before_key, between.removeprefix(end))
    separator = between.removeprefix(end).removesuffix(key_start)
    backwards = samples.reply(calls=[dict(zip(KEYS[::-1], VALUES, strict=True))])
    sorts_keys = backwards.find(KEYS[0]) < backwards.find(KEYS[1])
    if not end:
        return None
    if not key_start.strip() and after_key.endswith(end):
        return LiteralArguments(after_key.removesuffix(end), separator + key_start, end, sorts_keys)
    starts = {"string": key_start + KEY + after_key}
    for kind, (value, pattern) in _TYPED.items():
        typed = re.search(f"{KEYS[0]}(.*?){pattern}", samples.reply(calls=[{KEYS[0]: value}]), re.DOTALL)
        starts[kind] = key_start + KEY + (typed[1] if typed else after_key)
    return TaggedArguments(starts, end, separator, sorts_keys, "CDATA" in samples.reply(calls=[{KEYS[0]: "<&"}]))
