"""Shows an answer as Markdown while it arrives."""

import math
import time
from collections.abc import Iterable
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import SegmentLines
from rich.syntax import Syntax

from shoal.cli.terminal.answers import without_controls
from shoal.engine.requests.results import Chunk

# Rich would drop HTML, pictures' addresses and link definitions, so these stay text. An entity could spell a control.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["entity", "image", "reference"])
_PARSER.normalizeLinkText = lambda link: link  # type: ignore[method-assign]  # it would decode %1B
_DRAWING_SHARE = 0.05  # of the time, since the model needs the cores


class _Code(CodeBlock):
    """With no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        highlighted = Syntax(code, self.lexer_name, theme="ansi_dark").highlight(code)
        highlighted.rstrip()
        highlighted.justify, highlighted.no_wrap = "default", False
        yield highlighted


class _Answer(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", justify="default", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # a poem or an address keeps its lines
                token.type = "hardbreak"


def show_markdown(chunks: Iterable[Chunk], console: Console) -> str:
    """Gives the answer's own text.

    A terminal can't redraw what has scrolled away. So each finished block is printed once, and only the end of the
    open one is redrawn.
    """
    answer, unprinted, draw_at = "", "", -math.inf
    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for chunk in chunks:
                answer, unprinted = answer + chunk.text, unprinted + without_controls(chunk.text)
                if (now := time.monotonic()) < draw_at:
                    continue
                finished, unprinted = _split_last_block(unprinted)
                lines = _lines(unprinted, console).lines[1 - console.height :]
                live.update(SegmentLines(lines, new_lines=True))
                if finished:
                    console.print(_lines(finished, console), "")
                live.refresh()
                draw_at = now + (time.monotonic() - now) / _DRAWING_SHARE
    finally:
        console.print(_lines(unprinted, console))
    return answer


def _lines(text: str, console: Console) -> SegmentLines:
    lines = console.render_lines(_Answer(text), pad=False)
    first = next((number for number, line in enumerate(lines) if any(each.text.strip() for each in line)), len(lines))
    return SegmentLines(lines[first:], new_lines=True)  # Rich puts an empty line before a list


def _split_last_block(text: str) -> tuple[str, str]:
    """Only whole lines count, since the start of one, such as "2", may yet join the list before it."""
    lines = text.split("\n")
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    last = starts[-1] if len(starts) > 1 else 0
    return "\n".join(lines[:last]), "\n".join(lines[last:])
