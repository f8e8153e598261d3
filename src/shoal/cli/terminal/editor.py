"""Reads a chat's turns from the keyboard."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from shoal import _host

log = logging.getLogger(__name__)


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
