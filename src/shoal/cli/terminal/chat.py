"""A chat in the terminal: its turns and commands."""

import re
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rich.console import Console

from shoal._errors import ContextError, RequestError
from shoal.cli.terminal.answers import Speed, print_answers, without_controls
from shoal.cli.terminal.attachments import Attachments
from shoal.cli.terminal.editor import Editor
from shoal.cli.terminal.markdown import show_markdown
from shoal.library.stream import Stream

_HELP = """\
/clear        Forget the turns. The system message and attachments stay.
/system TEXT  Set the system message. Alone it shows it, and /system "" removes it.
/bye          Leave. So do /exit and Ctrl-D.
/help         Show this.
Alt-Enter     Start a new line. A paste is one turn, which Enter sends.
Up, Ctrl-R    Recall or search what you have typed.
Ctrl-C        Stop the answer, or drop what you are typing."""

Message = dict[str, Any]


class Chat:
    """`reply` starts the answer to some messages. The attachments go with the first turn."""

    def __init__(
        self, reply: Callable[[list[Message]], Stream], editor: Editor, system: str | None, attachments: Attachments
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
                speed = Speed(stream)
                answer = show_markdown(speed, self._screen) if is_drawn else print_answers(speed)[0]
        except RequestError as error:
            advice = ", or type /clear" if isinstance(error, ContextError) and self._turns else ""
            self._note(f"error: {error}{advice}", style="red")
        except KeyboardInterrupt:
            self._note(("" if is_drawn else "\n") + "stopped; that turn is forgotten")
        else:
            self._turns = [*turns, {"role": "assistant", "content": answer}]
            self._note(str(speed))

    def _note(self, text: str, style: str = "dim") -> None:
        self._notes.print(without_controls(text), style=style, soft_wrap=True)
