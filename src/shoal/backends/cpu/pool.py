"""The threads that run a stage's kernels."""

import ctypes
import sys
import threading

import numpy as np

from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.replay import PoolState, replay
from shoal.backends.jit.compiler import Compiler


class ThreadPool:
    """The caller of `run` and `threads - 1` workers, which sleep when there is no work."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._replay = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(compiler.address(replay))
        self._state = memory.allocate(256).view(np.int64)
        self._state[PoolState.THREADS // 8] = threads
        self._state[PoolState.YIELD // 8] = _yield_function()
        self._address = memory.address(self._state)
        self._closed = False
        self._wakeups = [threading.Lock() for _ in range(threads - 1)]  # released to wake a worker
        self._workers = [
            threading.Thread(target=self._work, args=(wakeup,), name="shoal-kernels", daemon=True)
            for wakeup in self._wakeups
        ]
        for worker in self._workers:
            worker.start()

    def run(self, calls: int) -> None:
        """Replay the list of calls at an address. ctypes drops the GIL until it ends."""
        self._wake()
        self._replay(self._address, calls)

    def close(self) -> None:
        self._closed = True
        self._wake()
        for worker in self._workers:
            worker.join()

    def _wake(self) -> None:
        for wakeup in self._wakeups:
            if wakeup.locked():
                wakeup.release()

    def _work(self, wakeup: threading.Lock) -> None:
        while wakeup.acquire() and not self._closed:
            self._replay(self._address, 0)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
