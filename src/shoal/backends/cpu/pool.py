"""The threads that run a stage's kernels."""

import ctypes
import sys
import threading
from array import array
from collections.abc import Sequence

import numpy as np

from shoal._host import avoid_efficiency_cores
from shoal.backends.contract import KernelTasks
from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.replay import KernelCall, PoolState, ThreadState, replay, stop
from shoal.backends.cpu.pinning import Pinning
from shoal.backends.jit.compiler import Compiler

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield

# Python's C locks are on every platform, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class ThreadPool:
    """The caller of `run` and `threads - 1` workers. These sleep and wake in compiled code, and never take the GIL."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._replay = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(compiler.address(replay))
        self._stop = ctypes.CFUNCTYPE(None, ctypes.c_int64)(compiler.address(stop))
        self._state = memory.allocate(PoolState.FIRST_THREAD + threads * ThreadState.SIZE).view(np.int64)
        self._address = memory.address(self._state)
        self._state[PoolState.THREADS // 8] = threads
        functions = {PoolState.YIELD: _yield, PoolState.ACQUIRE: _acquire, PoolState.RELEASE: _release}
        for offset, function in functions.items():
            self._state[offset // 8] = ctypes.cast(function, ctypes.c_void_p).value or 0
        self._locks = [_new_lock() for _ in range(1, threads)]
        self._workers: list[threading.Thread] = []
        for thread, lock in enumerate(self._locks, 1):
            _acquire(lock, 1)
            self._state[(PoolState.FIRST_THREAD + thread * ThreadState.SIZE + ThreadState.LOCK) // 8] = lock
            self._workers.append(threading.Thread(target=self._work, args=(thread,), name="shoal-kernels", daemon=True))
            self._workers[-1].start()
        self._one = array("q", [1])
        self._pinning = Pinning(self._workers)
        avoid_efficiency_cores()  # a stage runs on the thread that opened it

    def run(self, calls: int) -> None:
        """Replay the list of calls at an address. ctypes drops the GIL until it ends."""
        self._pinning.review()
        self._replay(self._address, 0, calls)

    def run_once(self, calls: Sequence[KernelTasks]) -> None:
        """Run calls that no program has recorded."""
        table, one = array("q"), self._one.buffer_info()[0]
        for call in calls:
            table.extend(KernelCall(call.kernel, call.arguments, one, call.tasks, call.grain))
        table.extend(KernelCall(0, 0, 0, 0, 0))
        self.run(table.buffer_info()[0])

    def close(self) -> None:
        self._stop(self._address)
        while self._workers:
            self._workers.pop().join()
        while self._locks:
            _release(lock := self._locks.pop())
            _free_lock(lock)

    def _work(self, thread: int) -> None:
        avoid_efficiency_cores()
        self._replay(self._address, thread, 0)
