"""How long an idle model stays loaded, as --idle-timeout and Ollama's keep_alive spell it."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
_FOR_EVER = 100 * 365 * 86400  # a later expiry may not fit in a date


def idle_seconds(duration: float | str) -> float | None:
    """Of a number of seconds, or of a text such as 1h30m. A negative one is infinite, and a malformed one is None."""
    if isinstance(duration, str):
        text = duration.strip().removeprefix("-")
        text += "s" if text[-1:].isdigit() and not re.search("[a-z]", text) else ""
        if len(text) > 100 or not re.fullmatch(f"(?:{_PART})+", text):
            return None
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
        duration = -seconds if duration.strip().startswith("-") else seconds
    return duration if 0 <= duration < _FOR_EVER else math.inf
