"""Writes a job's output from its store, and never over anything that the job didn't write."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from shoal.checkpoints.fingerprint import digest
from shoal.jobs.formats.inputs import Source
from shoal.jobs.formats.outputs import TABLE_SUFFIXES, OutputLayout
from shoal.jobs.formats.rows import JobError
from shoal.jobs.storage.atomic_write import atomic_write
from shoal.jobs.storage.job_store import JobStore, RowResult


class OutputFile:
    def __init__(self, path: Path, store: JobStore) -> None:
        self.path, self._store, self._suffix = path, store, path.suffix.lower()
        self.is_table = self._suffix in TABLE_SUFFIXES

    def add(self, results: Sequence[RowResult], layout: OutputLayout) -> None:
        """Store the results, and then append them, unless the output is a table."""
        lines = [] if self.is_table else [layout.line(result) for result in results]
        self._store.save_results(results, lines)
        if lines:
            with self.path.open("ab") as file:
                file.writelines(lines)

    def write(self, layout: OutputLayout, source: Source) -> None:
        with atomic_write(self.path) as file:
            if self.is_table:
                layout.write_table(file, self._suffix, self._store.results, source)
                file.flush()
                self._store.save_results((), [digest([Path(file.name)]).encode()])
            else:  # a line may differ from the one that was appended, as after a retry with a mended input
                self._store.save_results((), _as_written(file, map(layout.line, self._store.results())))
            self.check()

    def check(self) -> None:
        """Raise if the output holds anything that this job didn't write, since replacing it would lose that."""
        if not (self.path.exists() and self.path.stat().st_size):
            return
        if self.is_table:
            is_ours = self._store.has_written(digest([self.path]).encode())
        else:
            with self.path.open("rb") as file:
                is_ours = all(
                    self._store.has_written(line) or not line.strip() or _is_partial_line(line) for line in file
                )
        if not is_ours:
            raise JobError(f"{self.path} has contents that this job did not write; move it away, and run this again")


def _is_partial_line(line: bytes) -> bool:
    return not line.endswith(b"\n") and line.startswith((b"{", b"\0"))


def _as_written(file: IO[bytes], lines: Iterable[bytes]) -> Iterator[bytes]:
    for line in lines:
        file.write(line)
        yield line
