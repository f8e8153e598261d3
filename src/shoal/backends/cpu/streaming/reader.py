"""Reads experts from a model's files on threads of its own, while the stage's threads multiply others."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from io import FileIO
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.backends.common import memory
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.direct import READERS, FileStamp, open_direct, room_for
from shoal.checkpoints.tensor import Tensor, files_of, stored_run

_FileAt = Callable[[Path], FileIO]  # gives a reading thread its own handle


class StoredExpert:
    """An expert's matrices, and where they lie."""

    def __init__(self, number: int, matrices: Sequence[Tensor]) -> None:
        self.number, self.matrices = number, matrices
        self.runs, self.files = [stored_run(each) for each in matrices], files_of(matrices)
        self.is_checked = False  # for NaN, which is needed only once


@dataclass(eq=False)
class Arrival:
    """The reading of one expert."""

    expert: StoredExpert
    rooms: Bytes  # a row for each matrix
    matrices: list[Bytes]  # as they arrive
    error: BaseException | None = None
    is_wanted: bool = True
    finished: Iterator[int] = field(default_factory=partial(itertools.count, 1))  # counts matrices, atomically


class ExpertReader:
    """It holds a fixed number of experts at most, from the start of their reading until they are released.

    One thread calls its methods.
    """

    def __init__(self, files: Iterable[Path], rooms: int, matrices: int, matrix_bytes: int) -> None:
        self.bytes_read = 0
        self._stamps, self._unverified = {path: FileStamp.of(path) for path in files}, set[Path]()
        self._free = list(memory.allocate(rooms * matrices * room_for(matrix_bytes)).reshape(rooms, matrices, -1))
        self._queued: deque[StoredExpert] = deque()  # wanted, and waiting for room
        self._started: dict[StoredExpert, Arrival] = {}  # wanted, and not handed over yet
        self._arrived: list[Arrival] = []  # those of them that are complete
        self._in_flight = 0  # wanted or not
        self._tasks: SimpleQueue[Callable[[_FileAt], None] | None] = SimpleQueue()
        self._done: SimpleQueue[Arrival] = SimpleQueue()

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=self._work, name="shoal-read", daemon=True) for _ in range(READERS)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            for _ in threads:
                self._tasks.put(None)
            for thread in threads:
                thread.join()

    def want(self, experts: Sequence[StoredExpert]) -> None:
        """Read these experts in order, and give up any others."""
        if self._started:
            for expert in self._started.keys() - experts:
                self._started.pop(expert).is_wanted = False
            self._free += [each.rooms for each in self._arrived if not each.is_wanted]
            self._arrived = [each for each in self._arrived if each.is_wanted]
        self._queued = deque(each for each in experts if each not in self._started)
        self._start_queued()

    def take(self, among: set[StoredExpert], most: int, *, wait: bool) -> list[Arrival]:
        """Those of these wanted experts that have arrived, and with `wait` at least one. They must be released."""
        while True:
            while not self._done.empty():
                self._receive()
            if (taken := [each for each in self._arrived if each.expert in among][:most]) or not wait:
                break
            self._receive()
        if error := next((each.error for each in taken if each.error), None):
            raise error
        for arrival in taken:
            self._arrived.remove(arrival)
            del self._started[arrival.expert]
            arrival.expert.is_checked = True
        return taken

    def release(self, arrivals: Iterable[Arrival]) -> None:
        self._free += [each.rooms for each in arrivals]
        self._start_queued()

    def read_rows(self, table: Tensor, indices: NDArray[np.int32], out: Bytes) -> None:
        """Fill `out` with some rows of a table."""
        errors: SimpleQueue[BaseException | None] = SimpleQueue()

        def read(places: slice, _: _FileAt) -> None:
            try:
                out[places] = table.gather(indices[places])
            except BaseException as error:
                return errors.put(_named(error, table))
            errors.put(None)

        size = -(-len(indices) // READERS)
        shares = [slice(first, first + size) for first in range(0, len(indices), size)]
        self._unverified.update(files_of([table]))
        for share in shares:
            self._tasks.put(partial(read, share))
        if error := next(filter(None, [errors.get() for _ in shares]), None):
            raise error

    def verify(self) -> None:
        """Raise unless the files that were read since the last call are those that the model was loaded from."""
        while self._unverified:
            path = self._unverified.pop()
            try:
                change = "has changed" if FileStamp.of(path) != self._stamps[path] else None
            except OSError as error:
                change = f"has gone ({error.strerror})"
            if change:
                raise CheckpointError(f"{path} {change} since the model was loaded; load the model again")

    def settle(self) -> None:
        """Give up all reads, and wait for those that have begun."""
        self.want(())
        while self._in_flight:
            self._receive()

    def _start_queued(self) -> None:
        while self._queued and self._free:
            expert, rooms = self._queued.popleft(), self._free.pop()
            arrival = self._started[expert] = Arrival(expert, rooms, [rooms] * len(expert.matrices))
            self._in_flight += 1
            self._unverified.update(expert.files)
            for index in range(len(expert.matrices)):
                self._tasks.put(partial(self._read, arrival, index))

    def _receive(self) -> None:
        arrival = self._done.get()
        self._in_flight -= 1
        if arrival.is_wanted:
            self._arrived.append(arrival)
        else:
            self.release([arrival])

    def _work(self) -> None:
        with ExitStack() as opened:
            file_at = cache(lambda path: opened.enter_context(open_direct(path)))  # an opening costs more than a read
            while task := self._tasks.get():
                task(file_at)

    def _read(self, arrival: Arrival, index: int, file_at: _FileAt) -> None:
        """A matrix that the file has as it is goes straight to its room. Any other is converted on this thread."""
        expert, tensor = arrival.expert, arrival.expert.matrices[index]
        try:
            if arrival.is_wanted:
                if run := expert.runs[index]:
                    stored, first = run
                    rows = stored.read_directly(file_at(stored.path), first, first + tensor.rows, arrival.rooms[index])
                    if not expert.is_checked:
                        stored.refuse_nan(rows)
                else:
                    rows = tensor.read(0, tensor.rows)
                arrival.matrices[index] = rows
                self.bytes_read += rows.size
        except BaseException as error:
            arrival.error = _named(error, tensor)
        if next(arrival.finished) == len(expert.matrices):
            self._done.put(arrival)


def _named(error: BaseException, tensor: Tensor) -> BaseException:
    if not isinstance(error, OSError):
        return error
    cause = f"{tensor.name} can't be read from {files_of([tensor])[0]} ({error.strerror or error})"
    return CheckpointError(f"{cause}; check the file and its disk")
