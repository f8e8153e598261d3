import fcntl
import io
import os
import select
import shutil
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pyte
import pytest
from rich.console import Console

import shoal
from shoal.cli import chat as chat_module
from shoal.cli.prompts import Attachments
from tests.cli.test_commands import GREEDY, SHOAL, reply, run  # noqa: F401

COLUMNS = 100
PARAGRAPH = "The sea is wide.\nThe sky is blue.\nWhich is wide?"
# Makes the pty the command's controlling terminal, so that Ctrl-C is a signal.
IN_SESSION = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """A real pty, and an emulator that shows what a user would see."""

    def __init__(self, controller):
        self.controller, self.screen = controller, pyte.Screen(COLUMNS, 200)
        self.screen.write_process_input = self.type  # answers a question about the cursor
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def type(self, keys):
        os.write(self.controller, keys.encode())

    def paste(self, text):
        is_bracketed = 2004 << 5 in self.screen.mode
        self.type(("\x1b[200~{}\x1b[201~" if is_bracketed else "{}").format(text.replace("\n", "\r")))

    def wait(self, holds):
        deadline = time.monotonic() + 120
        while not holds(self.text):
            assert time.monotonic() < deadline, self.text
            if select.select([self.controller], [], [], 1)[0]:
                self._stream.feed(os.read(self.controller, 1 << 16))

    def send(self, keys):
        """What follows the typed line, up to the next prompt."""
        start = len(self.text) - 1
        self.type(keys)
        self.wait(lambda text: len(text) > start + 1 and text.endswith("\n>"))
        return self.text[start:-2]


@contextmanager
def chat(*arguments):
    controller, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 200, COLUMNS, 0, 0))
    command = [sys.executable, "-c", IN_SESSION, *SHOAL, "run", *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=device, env=os.environ | {"TERM": "xterm", "COLUMNS": str(COLUMNS)}
    ) as process:
        try:
            terminal = Terminal(controller)
            terminal.wait(lambda text: text.endswith("\n>"))
            yield terminal
            assert process.wait(60) == 0
            assert termios.tcgetattr(device)[3] & termios.ECHO
        finally:
            process.kill()
            os.close(controller), os.close(device)


def test_a_chat_takes_a_paste_as_one_turn_and_has_editing_history_and_commands(smol, reply):  # noqa: F811
    history = Path(os.environ["SHOAL_HOME"]) / "chat-history/1"
    with chat(smol, *GREEDY) as terminal:
        assert "/system TEXT" in terminal.send("/help\r")
        assert "not a command" in terminal.send("/halp\r")
        terminal.paste(PARAGRAPH)
        terminal.wait(lambda text: text.endswith("Which is wide?"))
        first = reply(PARAGRAPH)
        terminal.send("\r")
        assert first.strip() in terminal.text and terminal.text.count(" a second") == 1
        assert reply(PARAGRAPH, first, "Name a fish.").strip() in terminal.send("a fishx\x7f.\x01Name \r")
        terminal.send("/clear\r")
        assert reply("Name a fish.").strip() in terminal.send("\x12a fish\r\r")
        terminal.send("/clear\r"), terminal.send("/system Speak French.\r")
        assert terminal.send("/system\r").endswith("Speak French.")
        assert "Ctrl-D leaves" in terminal.send("dropped\x03")
        french = terminal.send("Name a\x1b\rfish.\r")
        terminal.type("/bye\r")
    with shoal.Engine(smol) as engine:
        messages = [{"role": "system", "content": "Speak French."}, {"role": "user", "content": "Name a\nfish."}]
        assert engine.chat(messages, shoal.Sampling(temperature=0, max_tokens=12)).text.strip() in french
    assert "+/system Speak French." in history.read_text()
    assert history.stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_the_answer_and_not_the_chat(smol):
    with chat(smol, "--temperature", 0, "--ignore-eos", "--no-history") as terminal:
        terminal.type("Tell a secret story.\r")
        terminal.wait(lambda text: len(text.partition("secret story.")[2]) > 20)
        assert terminal.send("\x03").endswith("stopped; that turn is forgotten")
        assert "/system TEXT" in terminal.send("/help\r")
        terminal.type("\x04")
    assert not any("secret" in path.read_text() for path in Path(os.environ["SHOAL_HOME"]).glob("chat-history/*"))


@pytest.mark.slow
def test_a_paste_during_an_answer_is_one_turn(smol):
    with chat(smol, "--temperature", 0, "--ignore-eos", "--max-tokens", 100) as terminal:
        terminal.type("Tell a story.\r")
        terminal.wait(lambda text: text.partition("a story.")[2])
        terminal.paste(PARAGRAPH)
        terminal.wait(lambda text: text.endswith(f"a second\n> {PARAGRAPH}"))
        assert terminal.text.count("The sea is wide") == 1
        terminal.send("\x03")
        terminal.type("/exit\r")


def test_a_history_of_version_1_is_recalled(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "expected/stored/chat-history", tmp_path / "chat-history")
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    assert list(chat_module._saved_history().load_history_strings()) == ["An old\nquestion."]


def shown(text, monkeypatch, rows=6):
    """The bytes that are written for an answer that comes a character at a time, and the lines that they leave."""
    monkeypatch.setattr(chat_module, "_DRAWING_SHARE", float("inf"))
    console = Console(file=io.StringIO(), force_terminal=True, width=40, height=rows, _environ={"TERM": "xterm"})
    assert chat_module.show_markdown((shoal.Chunk(0, each, [], None) for each in text), console) == text
    screen = pyte.HistoryScreen(40, rows, history=1000)
    pyte.Stream(screen).feed(console.file.getvalue().replace("\n", "\r\n"))
    above = ["".join(line[column].data for column in range(40)) for line in screen.history.top]
    return console.file.getvalue(), "\n".join(line.rstrip() for line in [*above, *screen.display]).strip()


def test_an_answer_taller_than_the_screen_is_shown_once_and_whole(monkeypatch):
    code = "\n".join(f"    x = {number}" for number in range(9))
    text = f"Some **bold**\n<b>[red]\n\n1. one\n\n2. two\n\n```python\nif a:\n\n{code}\n```\n\n[a]: b\n![c](d)"
    expected = f"Some bold\n<b>[red]\n\n 1 one\n 2 two\n\nif a:\n\n{code}\n\n[a]: b\n!c (d)"
    assert shown(text, monkeypatch)[1] == expected


def test_an_answer_sends_no_control_codes(monkeypatch):
    text = "a\x1b]0;t\x07\x9b2J &#27;]0;u &#13; <http://b/%1B]0;v> [c](http://d/\\&#27;]0;w)"
    written, lines = shown(text, monkeypatch)
    assert "\x1b]" not in written and not {"\x07", "\x9b"} & set(written)
    assert lines.startswith("a]0;t2J &#27;]0;u")


def test_run_attaches_files_and_standard_input_to_each_prompt(smol, reply, tmp_path):  # noqa: F811
    (notes := tmp_path / "notes.md").write_bytes("Café\r\n```\r\n".encode("utf-16"))
    status, out, _ = run("run", smol, "Who?", "Where?", "--attach", notes, "--attach", "-", *GREEDY, stdin=b"Ann\n")
    files = "notes.md:\n````\nCafé\n```\n````\n\nstandard input:\n```\nAnn\n```\n\n"
    assert (status, out) == (0, f"{reply(files + 'Who?')}\n\n{reply(files + 'Where?')}\n")
    assert Attachments([str(notes)]).plain("So") == "Café\n```\n\nSo"
    assert "give the prompt as an argument" in run("run", smol, "--attach", "-", stdin=b"Ann")[2]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("absent.txt", None, "can't be read"),
        ("empty.txt", b"\n", "is empty"),
        ("report.pdf", b"%PDF-1.4\n", "is a damaged PDF"),
        ("photo.png", (Path(__file__).parents[2] / "docs/images/dashboard.png").read_bytes(), "give it to --image"),
    ],
    ids=["absent", "empty", "pdf", "picture"],
)
def test_an_attachment_that_is_no_text_is_refused_by_name(tmp_path, name, data, words):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(shoal.ShoalError, match=f"{name}.*{words}"):
        Attachments([str(tmp_path / name)])
