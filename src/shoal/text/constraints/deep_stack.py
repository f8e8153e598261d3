"""llguidance recurses natively along a chain of rules or `$ref`s. A few thousand would overflow a thread's stack."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shoal._errors import OutOfMemoryError

_STACK_BYTES = 512 << 20  # holds the longest chain that fits in a grammar; only the pages that are touched take memory
_SETTING = threading.Lock()  # the size of new threads' stacks is one setting for the process

T = TypeVar("T")


def call(function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "shoal-grammar") as pool:
        with _SETTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(function)
            except RuntimeError:
                raise OutOfMemoryError(
                    f"the system refused the thread, with {_STACK_BYTES >> 20} MiB of stack, that compiles a grammar; "
                    "raise ulimit -v, -d or -u"
                ) from None
            finally:
                threading.stack_size(usual)
        return future.result()
