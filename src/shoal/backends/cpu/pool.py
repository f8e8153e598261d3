"""The threads that run a stage's kernels."""

import ctypes
import sys
import threading

import numpy as np

from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.replay import Board, replay
from shoal.backends.jit.compiler import Compiler


class ThreadPool:
    """The caller of `run` and `threads - 1` helpers, which sleep when there is no work."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._replay = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(compiler.address(replay))
        self._board = memory.allocate(256).view(np.int64)
        self._board[Board.THREADS // 8] = threads
        self._board[Board.YIELD // 8] = _yield_function()
        self._address = memory.address(self._board)
        self._closed = False
        self._gates = [threading.Lock() for _ in range(threads - 1)]  # open while a helper owes a visit
        self._helpers = [
            threading.Thread(target=self._help, args=(gate,), name="shoal-kernels", daemon=True) for gate in self._gates
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, calls: int) -> None:
        """Replay the list of calls at an address. ctypes drops the GIL until it ends."""
        self._wake()
        self._replay(self._address, calls)

    def close(self) -> None:
        self._closed = True
        self._wake()
        for helper in self._helpers:
            helper.join()

    def _wake(self) -> None:
        for gate in self._gates:
            if gate.locked():
                gate.release()

    def _help(self, gate: threading.Lock) -> None:
        while gate.acquire() and not self._closed:
            self._replay(self._address, 0)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
