"""Sets the variables with which a chat template switches reasoning on or off, and chooses its effort."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from shoal._errors import RequestError
from shoal.text.chat.template import render_source

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OTHER_NAMES = {"no_think": "none"}
# A variable, and its values for off and on.
_SWITCHES = ("thinking", False, True), ("thinking_mode", "disabled", "enabled"), ("thinking_budget", 0, -1)


@dataclass(frozen=True)
class _Controls:
    switches: tuple[tuple[str, Any, Any], ...]
    efforts: tuple[str, ...]  # the values of reasoning_effort that it knows, in its own spelling


def can_think(source: str) -> bool:
    controls = _controls(source)
    return bool(controls.switches or controls.efforts or re.search(r"<think>|\[THINK]|enable_thinking", source))


def thinking_variables(source: str, think: bool | str | None, budget: int | None) -> dict[str, Any]:
    """`think` and `budget` are hints: an effort goes to the template's nearest, and what it lacks is passed over."""
    controls = _controls(source)
    effort = think.lower() if isinstance(think, str) else None
    variables: dict[str, Any] = {}
    if think is not None or budget == 0:
        on = not (think is False or budget == 0 or effort == "none" or (effort == "minimal" and not controls.efforts))
        variables = {"enable_thinking": on} | {name: values[on] for name, *values in controls.switches}
        if controls.efforts and (not on or effort in _EFFORTS):
            variables["reasoning_effort"] = _nearest(effort if on and effort else "none", controls.efforts)
    if budget and variables.get("enable_thinking", True) and _SWITCHES[-1] in controls.switches:
        variables["thinking_budget"] = budget
    return variables


def _nearest(effort: str, known: tuple[str, ...]) -> str:
    """Of two as near, the higher. Only `none` gives a level that switches reasoning off."""
    ranks = {name: _EFFORTS.index(_OTHER_NAMES.get(name, name)) for name in known}
    wanted = _EFFORTS.index(effort)
    return min(known, key=lambda name: (wanted > 0 and ranks[name] == 0, abs(ranks[name] - wanted), -ranks[name]))


@lru_cache(maxsize=16)
def _controls(source: str) -> _Controls:
    def rendered(**variables: Any) -> str | None:
        try:
            tokens = {"bos_token": "", "eos_token": ""}
            return render_source(source, [{"role": "user", "content": "Hi"}], (), tokens | variables)
        except RequestError:
            return None

    def differs(name: str, off: Any, on: Any) -> bool:
        texts = {rendered(**{name: off}), rendered(**{name: on})}
        return len(texts) == 2 and None not in texts

    # A template that prints the effort as it comes names none. Its model knows the three usual ones.
    named = {"low", "medium", "high", *re.findall(r"""['"](\w+)['"]""", source)}
    candidates = [name for name in (*_EFFORTS, *_OTHER_NAMES) if name in named and "reasoning_effort" in source]
    return _Controls(
        tuple(switch for switch in _SWITCHES if differs(*switch)),
        tuple(name for name in candidates if rendered(enable_thinking=True, reasoning_effort=name) is not None),
    )
