"""llama.cpp's `samplers`: the list of those that run. Their order stays Shoal's."""

import re
from collections.abc import Sequence
from typing import Any

# By llama.cpp's letter: the sampler's names, and the settings of `Sampling` that switch it off.
_SAMPLERS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "e": (("penalties",), {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}),
    "t": (("temperature", "temp"), {"temperature": 1.0}),
    "k": (("topk",), {"top_k": 0}),
    "p": (("topp", "nucleus"), {"top_p": 1.0}),
    "m": (("minp",), {"min_p": 0.0}),
}


def unlisted_samplers_off(samplers: str | Sequence[str] | None) -> dict[str, Any]:
    """`samplers` is names, or a string of letters. To list one that Shoal lacks is fine: its own field turns it on."""
    if samplers is None:
        return {}
    listed = set(samplers) if isinstance(samplers, str) else {re.sub("[-_]", "", name.lower()) for name in samplers}
    unlisted = [off for letter, (names, off) in _SAMPLERS.items() if listed.isdisjoint((letter, *names))]
    return {name: value for off in unlisted for name, value in off.items()}
