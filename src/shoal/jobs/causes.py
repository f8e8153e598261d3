"""Why a job's rows failed, with like messages counted together."""

import re
from dataclasses import dataclass

_MAX_CAUSES = 1000  # a message may quote its row, so there can be as many as rows
_MAX_MESSAGE = 500


@dataclass
class Cause:
    message: str  # of the first such row
    line: int
    count: int = 0


class Causes:
    """Messages that differ only in their numbers are one cause. One thread may add while others read."""

    def __init__(self) -> None:
        self.total = 0
        self._causes: dict[str, Cause] = {}

    def add(self, line: int, message: str) -> None:
        self.total += 1
        key = re.sub(r"\d+", "0", message := message[:_MAX_MESSAGE])
        if key in self._causes or len(self._causes) < _MAX_CAUSES:
            cause = self._causes.setdefault(key, Cause(message, line))
            cause.count += 1
            if line < cause.line:
                cause.message, cause.line = message, line

    def most_common(self, limit: int) -> list[Cause]:
        return sorted(self._causes.copy().values(), key=lambda cause: (-cause.count, cause.line))[:limit]
