"""Pins a pool's workers to cores, for as long as the pool has those cores to itself. Only Linux allows it."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from shoal._host import linux

_REVIEW_SECONDS = 1.0
_OTHERS_LIMIT = 0.5  # cores' worth of other work, which leaves room for the server's event loop


class Pinning:
    """A pinned thread can't move away from other work, so that work is measured, whichever model or process it is.

    Only a pool with one thread for each performance core is pinned: with fewer, the system knows best which to use. The
    caller keeps its mask, which new threads would inherit, and the first core is left free for it.
    """

    def __init__(self, workers: Sequence[threading.Thread]) -> None:
        self._workers = workers
        self._reviewed_at = time.monotonic()
        self._others_seconds: float | None = None  # the CPU time of all else, up to the last review
        self._is_pinned = False

    def review(self) -> None:
        """Call this on the pool's calling thread, as often as it runs."""
        elapsed = time.monotonic() - self._reviewed_at
        if sys.platform != "linux" or elapsed < _REVIEW_SECONDS or not self._workers:
            return
        self._reviewed_at += elapsed
        with suppress(OSError):  # a sandbox may forbid any of this
            cores, mask = linux.performance_cores(), os.sched_getaffinity(0)
            clocks = [time.pthread_getcpuclockid(worker.ident or 0) for worker in self._workers if worker.is_alive()]
            own = time.thread_time() + sum(map(time.clock_gettime, clocks))
            before, self._others_seconds = self._others_seconds, linux.busy_seconds(mask) - own
            # Far below 0, the system's counters are missing or the caller has changed.
            is_alone = before is not None and abs(self._others_seconds - before) < _OTHERS_LIMIT * elapsed
            pins = is_alone and len(cores) == len(self._workers) + 1 and elapsed < 10 * _REVIEW_SECONDS
            if pins or self._is_pinned:
                self._is_pinned = pins
                for index, worker in enumerate(self._workers, 1):
                    os.sched_setaffinity(worker.native_id or 0, cores[index] if pins else mask)
