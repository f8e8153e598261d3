"""The chat of `shoal run`: its turns and commands, its line editor, and answers drawn as Markdown."""

import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import SegmentLines
from rich.syntax import Syntax

from shoal import _host
from shoal._errors import ContextError, RequestError
from shoal.cli.logs import with_flags
from shoal.cli.prompts import Answers, Attachments, Piece, SpeedMeter, print_answers, without_controls

log = logging.getLogger(__name__)

_HELP = """\
/clear        Forget the turns. The system message and attachments stay.
/system TEXT  Set the system message. Alone it shows it, and /system "" removes it.
/bye          Leave. So do /exit and Ctrl-D.
/help         Show this.
Alt-Enter     Start a new line. A paste is one turn, which Enter sends.
Up, Ctrl-R    Recall or search what you have typed.
Ctrl-C        Stop the answer, or drop what you are typing."""
Message = dict[str, Any]
# Rich would drop HTML, pictures' addresses and link definitions, so these stay text. An entity could spell a control.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["entity", "image", "reference"])
_PARSER.normalizeLinkText = lambda link: link  # type: ignore[method-assign]  # it would decode %1B
_DRAWING_SHARE = 0.05  # of the time, since the model needs the cores


class Editor:
    """Line editing and history. A paste stays in the line, newlines and all, until Enter sends it."""

    def __init__(self, *, saves_history: bool) -> None:
        self._can_draw = sys.stdout.isatty() or sys.stderr.isatty()
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            "> ",
            history=_saved_history() if saves_history else InMemoryHistory(),
            key_bindings=keys,
            enable_suspend=True,
            # Standard output holds only answers when it is redirected.
            output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
        )

    def read(self) -> str:
        """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""
        if not self._can_draw:  # the terminal itself echoes and edits
            return input().strip()
        return self._session.prompt().strip()

    @contextmanager
    def holding_keys(self) -> Iterator[None]:
        """What is typed or pasted meanwhile waits, unseen and whole, for the next `read`. Ctrl-C still interrupts."""
        if sys.platform == "win32" or not self._can_draw:  # Windows echoes only during a read
            yield
            return
        import termios

        output, before = self._session.output, termios.tcgetattr(sys.stdin)
        quiet = [*before[:3], before[3] & ~(termios.ECHO | termios.ICANON), *before[4:]]
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
            output.enable_bracketed_paste()
            output.flush()
            yield
        finally:
            output.disable_bracketed_paste()
            output.flush()
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _saved_history() -> History:
    path = _host.home() / "chat-history" / "1"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        log.warning("what you type is not saved, since %s can't be written (%s)", path, error.strerror)
        return InMemoryHistory()
    return FileHistory(path)


class Chat:
    """`reply` starts the answer to some messages. The attachments go with the first turn."""

    def __init__(
        self, reply: Callable[[list[Message]], Answers], editor: Editor, system: str | None, attachments: Attachments
    ) -> None:
        self._reply, self._editor, self._system, self._attachments = reply, editor, system, attachments
        self._turns: list[Message] = []
        self._screen, self._notes = Console(), Console(stderr=True, markup=False, emoji=False, highlight=False)

    def run(self) -> None:
        self._note("/help lists the commands. Ctrl-C stops an answer, and /bye or Ctrl-D leaves.")
        while True:
            try:
                line = self._editor.read()
                if line in ("/bye", "/exit"):
                    return
                self._handle(line)
            except KeyboardInterrupt:
                self._note("/bye or Ctrl-D leaves")
            except EOFError:
                return

    def _handle(self, line: str) -> None:
        """Other text that starts with a slash, such as a path, is a message."""
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/help" | "/?"]:
                self._note(_HELP, style="")
            case ["/clear"]:
                self._turns = []
                self._note("the turns are forgotten")
            case ["/system"]:
                self._note(self._system or "there is no system message; set one with /system TEXT")
            case ["/system", text]:
                self._system = None if text == '""' else text
                self._note(f"the system message is {'set' if self._system else 'removed'}")
            case [word] if re.fullmatch("/[A-Za-z]+", word):
                self._note(f"{word} is not a command; /help lists them")
            case _:
                self._answer(line)

    def _answer(self, line: str) -> None:
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        turns = [*self._turns, (Attachments() if self._turns else self._attachments).message(line)]
        is_drawn = sys.stdout.isatty() and self._screen.is_interactive
        try:
            with self._editor.holding_keys(), closing(self._reply([*system, *turns])) as stream:
                speed = SpeedMeter(stream)
                answer = show_markdown(speed, self._screen) if is_drawn else print_answers(speed)[0]
        except RequestError as error:
            advice = ", or type /clear" if error.code == ContextError.code and self._turns else ""
            self._note(f"error: {with_flags(str(error))}{advice}", style="red")
        except KeyboardInterrupt:
            self._note(("" if is_drawn else "\n") + "stopped; that turn is forgotten")
        else:
            self._turns = [*turns, {"role": "assistant", "content": answer}]
            self._note(str(speed))

    def _note(self, text: str, style: str = "dim") -> None:
        self._notes.print(without_controls(text), style=style, soft_wrap=True)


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


def show_markdown(chunks: Iterable[Piece], console: Console) -> str:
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
