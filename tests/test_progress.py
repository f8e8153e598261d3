import io
import itertools
import logging
import sys

import pytest

import shoal
from shoal import _progress
from shoal._progress import ByteProgress, run_in_threads


def test_a_load_counts_each_byte_of_its_weights_once(tiny, monkeypatch):
    finished = []
    monkeypatch.setattr(ByteProgress, "__exit__", lambda self, *_: finished.append(self))
    shoal.Engine(tiny, backend="cpu", threads=2).close()
    data = (tiny / "model.safetensors").read_bytes()
    size = len(data) - 8 - int.from_bytes(data[:8], "little")
    assert [(each.label, each.done, each.total) for each in finished] == [("loading tiny", size, size)]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(is_terminal, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setattr(_progress, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(_progress, "_LOG_SECONDS", -1)
    with caplog.at_level(logging.INFO, "shoal"), ByteProgress("loading m", 4 * 10**9, 10**9) as progress:
        progress.advance(10**9)
    assert ("loading m:  25%" in screen.getvalue()) == is_terminal
    assert ("loading m: 2.0 GB of 4.0 GB" in caplog.text) != is_terminal


def test_threads_take_each_item_once_and_stop_at_an_error():
    seen = []
    run_in_threads(seen.append, range(1000), 3, "test")
    assert sorted(seen) == list(range(1000))
    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda item: 1 / (item - 50), itertools.count(), 3, "test")
