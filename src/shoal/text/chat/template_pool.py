"""Runs chat templates in worker processes, within limits on time and memory.

A template is a program that comes with a model. Jinja's sandbox keeps it from files and code, but one expression can
take gigabytes or run for hours inside a single C call, and only a process can be stopped there.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import psutil

from shoal._errors import CheckpointError

_CHECK_SECONDS = 0.01
_WORKERS_PER_TEMPLATE = 2  # so that one large chat holds up no others, and one bad template can't take every core


class TemplateLimitError(CheckpointError):
    def __init__(self) -> None:
        super().__init__(
            "the model's chat template takes far more time or memory than these messages can need; "
            "replace it with `chat_template`, or use another model"
        )


class _Limits(NamedTuple):
    seconds: float  # of the processor's time
    memory: int  # bytes of growth
    output: int  # bytes

    @staticmethod
    def of(task: bytes) -> "_Limits":
        """They grow with the chat, and are many times what a real template needs."""
        return _Limits(2 + len(task) / 100_000, (64 << 20) + 24 * len(task), (4 << 20) + 8 * len(task))


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("template_worker.py"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._tasks, self._answers = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        self._limits: _Limits | None = None  # of its task, while it has one
        self._changed = threading.Event()
        threading.Thread(target=self._watch, name="shoal-template", daemon=True).start()

    def run(self, task: bytes) -> tuple[bool, str]:
        limits = self._limits = _Limits.of(task)
        self._changed.set()
        try:
            pickle.dump((task, limits.output, limits.seconds), self._tasks)
            self._tasks.flush()
            is_rendered, text = pickle.load(self._answers)
            return is_rendered, text.decode(errors="surrogatepass")
        except (EOFError, OSError, pickle.UnpicklingError):
            raise TemplateLimitError from None
        finally:
            self._limits = None

    def close(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # which closes its pipes, and waits for it
            pass
        self._changed.set()

    def _watch(self) -> None:
        """A task is measured only once it has outlasted a check, which few do."""
        with suppress(psutil.Error):
            while self._changed.wait() and self.process.returncode is None:
                self._changed.clear()
                limits, first = self._limits, None
                time.sleep(_CHECK_SECONDS)
                while limits and self._limits is limits:
                    seconds, memory = now = _resources_of(self.process.pid)
                    first = first or now
                    if seconds - first[0] > limits.seconds or memory - first[1] > limits.memory:
                        self.process.kill()
                    time.sleep(_CHECK_SECONDS)


_idle: deque[_Worker] = deque()


def start_worker() -> None:
    """Have a worker start now, so that the first chat needn't wait for it."""
    if not _idle:
        _idle.append(_Worker())


def run_template(source: str, variables: Mapping[str, Any] | None) -> tuple[bool, str]:
    """Whether the template rendered, and its text or its error. With no variables, it is only compiled."""
    try:
        task = pickle.dumps((source, variables))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        return False, f"they must be plain data ({error})"
    with _turns(source):
        worker = _take_worker()
        try:
            answer = worker.run(task)
        except BaseException:
            worker.close()
            raise
        _idle.append(worker)
    return answer


def _take_worker() -> _Worker:
    with suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.close()
        return worker
    return _Worker()


@lru_cache(maxsize=64)
def _turns(source: str) -> threading.Semaphore:
    return threading.Semaphore(_WORKERS_PER_TEMPLATE)


def _resources_of(pid: int) -> tuple[float, int]:
    """The processor's seconds and the bytes that a worker has. On Windows, a venv's Python runs it as a child."""
    process = psutil.Process(pid)
    process = next(iter(process.children()), process) if sys.platform == "win32" else process
    return sum(process.cpu_times()[:2]), process.memory_info().rss


@atexit.register
def _close_workers() -> None:
    while _idle:
        _idle.pop().close()


if sys.platform != "win32":  # a forked child must not use its parent's pipes
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_turns.cache_clear)
