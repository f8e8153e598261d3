"""A program that renders chat templates as transformers does, in Jinja's sandbox. `template_pool` runs it.

It reads pickled tasks from standard input, and answers each with whether it succeeded, and its text or error as UTF-8.
It imports nothing of Shoal's, so that it starts quickly.
"""

import json
import pickle
import signal
import sys
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body is rendered unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _strftime_now(pattern: str, days_later: int = 0) -> str:
    return (datetime.now() + timedelta(days_later)).strftime(pattern)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own `tojson`, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)


def _answer(task: bytes, max_bytes: int, seconds: float) -> tuple[bool, bytearray]:
    if sys.platform != "win32":  # in case its parent, which enforces the limit, has died
        signal.setitimer(signal.ITIMER_PROF, 2 * seconds)
    text = bytearray()  # as a string, one emoji would make it four times as large
    try:
        source, variables = pickle.loads(task)
        template = _compile(source)
        for piece in () if variables is None else template.generate(variables):
            text += piece.encode(errors="surrogatepass")
            if len(text) > max_bytes:
                sys.exit(1)
    except Exception as error:  # a template is a program, and can fail in any way
        return False, bytearray((str(error)[:1000] or type(error).__name__).encode(errors="replace"))
    return True, text


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # its parent may have requests to finish first
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
