"""Calls a function on a thread with a very large stack.

llguidance recurses in native code along a chain of rules or `$ref`s, and a few thousand would overflow a normal stack.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shoal._errors import OutOfMemoryError

if sys.platform == "win32":
    from shoal._host import windows

_STACK_BYTES = 512 << 20  # enough for the longest chain that a grammar can have; untouched pages take no memory
_STACK_SIZE_LOCK = threading.Lock()  # `threading.stack_size` is global to the process

T = TypeVar("T")


def call(function: Callable[[], T]) -> T:
    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # a Rust panic is not an `Exception`
            outcome.set_exception(error)

    outcome: Future[T] = Future()
    try:
        _run_on_a_new_thread(run)
    except (RuntimeError, OSError):
        raise OutOfMemoryError(
            f"can't start the thread that compiles a grammar, which needs {_STACK_BYTES >> 20} MiB of stack; "
            "raise ulimit -v, -d or -u"
        ) from None
    return outcome.result()


def _run_on_a_new_thread(run: Callable[[], None]) -> None:
    if sys.platform == "win32":
        return windows.run_with_stack(run, _STACK_BYTES)
    thread = threading.Thread(target=run, name="shoal-grammar")
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
