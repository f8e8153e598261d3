"""How the commands write their log to standard error: as text, or for a server as JSON."""

import json
import logging
from collections.abc import Callable
from datetime import datetime

from shoal._errors import spell_settings

# These quote what users sent, and their advice is for those users.
_QUOTE_ROWS = ("shoal.jobs.formats", "shoal.jobs.job", "shoal.jobs.store", "shoal.text.encodings")

_handler = logging.StreamHandler()


class _TextFormatter(logging.Formatter):
    def __init__(self, shows_time: Callable[[logging.LogRecord], bool] = lambda _: False) -> None:
        super().__init__()
        self._shows_time = shows_time

    def formatMessage(self, record: logging.LogRecord) -> str:
        time = f"{_time_of(record)} " if self._shows_time(record) else ""
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return time + level + with_flags(record.message)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None) or {"message": record.getMessage()}
        line = {"time": _time_of(record), "level": record.levelname.lower(), **fields}
        line |= {name: with_flags(line[name]) for name in ("message", "cause") if name in line}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging() -> None:
    logging.basicConfig(handlers=[_handler], level=logging.WARNING)
    logging.getLogger("shoal").setLevel(logging.INFO)
    logging.captureWarnings(True)
    _handler.setFormatter(_TextFormatter())


def log_as_server(format: str, has_started: Callable[[], bool]) -> None:
    """As text, the lines of the start are for whoever typed the command, and all later ones have the time."""

    def shows_time(record: logging.LogRecord) -> bool:
        return hasattr(record, "fields") or (has_started() and record.name != "shoal.api.server")

    _handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter(shows_time))
    _handler.addFilter(lambda record: not record.name.startswith(_QUOTE_ROWS))


def with_flags(text: str) -> str:
    """Spell the settings that a message mentions as flags."""
    from shoal.options import COMMAND_FLAGS

    return spell_settings(text, COMMAND_FLAGS)


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
