"""llguidance recurses natively along a chain of rules or `$ref`s. A few thousand would overflow a thread's stack."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shoal._errors import OutOfMemoryError

if sys.platform == "win32":
    from shoal._host import windows

_STACK_BYTES = 512 << 20  # holds the longest chain that fits in a grammar; only the pages that are touched take memory
_SETTING = threading.Lock()  # the size of new threads' stacks is one setting for the process

T = TypeVar("T")


def call(function: Callable[[], T]) -> T:
    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # a panic in Rust is no `Exception`
            outcome.set_exception(error)

    outcome: Future[T] = Future()
    try:
        _run_on_a_new_thread(run)
    except (RuntimeError, OSError):
        raise OutOfMemoryError(
            f"the system refused the thread, with {_STACK_BYTES >> 20} MiB of stack, that compiles a grammar; "
            "raise ulimit -v, -d or -u"
        ) from None
    return outcome.result()


def _run_on_a_new_thread(run: Callable[[], None]) -> None:
    if sys.platform == "win32":
        return windows.run_with_stack(run, _STACK_BYTES)
    thread = threading.Thread(target=run, name="shoal-grammar")
    with _SETTING:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
