"""Finds a row that kills the process, as by running it out of memory, so that it can fail alone.

A run marks the job with its first pending row, and clears the mark as it ends. A mark that is left on a row that is
still the first means that the process died with that row unfinished. The next rows then run one at a time.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shoal.jobs.storage.job_store import JobStore, PendingRow

_KEY = "running"  # in the job's metadata: [line, deaths], or null
_DEATHS = 3  # with one row unfinished: one among others, and two alone

FATAL_MESSAGE = "the process died twice while this row ran alone, probably for lack of memory; make the row smaller"


class CrashWatch:
    def __init__(self, store: JobStore, limit: int | None) -> None:
        self._store, first = store, next(store.pending(limit), None)
        line, deaths = store.metadata().get(_KEY) or (None, 0)
        self._line = first and first.line
        self._deaths: int = deaths + 1 if first and line == first.line else 0
        self.has_suspects = self._deaths > 0

    def is_fatal(self, row: PendingRow) -> bool:
        return row.line == self._line and self._deaths >= _DEATHS

    def mark(self, row: PendingRow, *, alone: bool) -> None:
        """Call before the first pending row is sent."""
        deaths = self._deaths if row.line == self._line else 1
        self._store.set_metadata({_KEY: [row.line, deaths if alone else 0]})

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        finally:
            with suppress(sqlite3.OperationalError):  # a full disk, which the caller has met already
                self._store.set_metadata({_KEY: None})
