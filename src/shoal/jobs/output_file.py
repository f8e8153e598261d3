"""Writes a job's output from its store: never over what the job didn't write, and no more readable than the input."""

import logging
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from shoal._storage import atomic_write
from shoal.checkpoints.checkpoint import files_digest
from shoal.jobs.formats.inputs import Source
from shoal.jobs.formats.outputs import TABLE_SUFFIXES, OutputLayout
from shoal.jobs.formats.rows import JobError
from shoal.jobs.store import JobStore, RowResult

log = logging.getLogger(__name__)


class OutputFile:
    def __init__(self, path: Path, store: JobStore, source: Source) -> None:
        self.path, self._store, self._source, self._suffix = path, store, source, path.suffix.lower()
        self.is_table = self._suffix in TABLE_SUFFIXES
        self._to_finish: set[int] = set()  # lines that are in the file already, with cut-off answers

    def add(self, results: Sequence[RowResult], layout: OutputLayout) -> None:
        """Store the results. Unless the output is a table, append those whose rows it doesn't have yet."""
        lines = [] if self.is_table else [layout.line(each) for each in results if each.line not in self._to_finish]
        self._store.save_results(results, lines)
        if lines:
            if not self.path.exists():
                create_like(self.path, self._source)
            with self.path.open("ab") as file:
                file.writelines(lines)

    def write(self, layout: OutputLayout) -> None:
        with atomic_write(self.path) as file:
            create_like(Path(file.name), self._source)
            if self.is_table:
                layout.write_table(file, self._suffix, self._store.results, self._source)
                file.flush()
                self._store.save_results((), [files_digest([Path(file.name)]).encode()])
            else:  # a line may differ from the one that was appended, as after a retry with a mended input
                self._store.save_results((), _as_written(file, map(layout.line, self._store.results())))
            self.check()
        self._to_finish = self._store.lines_to_finish()

    def check(self) -> None:
        """Raise if the output holds anything that this job didn't write, since replacing it would lose that."""
        if not (self.path.exists() and self.path.stat().st_size):
            return
        if self.is_table:
            is_ours = self._store.has_written(files_digest([self.path]).encode())
        else:
            with self.path.open("rb") as file:
                is_ours = all(self._store.has_written(line) or not line.strip() or self._is_torn(line) for line in file)
        if not is_ours:
            raise JobError(f"{self.path} has contents that this job did not write; move it away, and run this again")

    def _is_torn(self, line: bytes) -> bool:
        """Whether a last line is the start of one of the job's, as a crash leaves it, perhaps with zeros after it."""
        if line.endswith(b"\n") or not (metadata := self._store.metadata()):
            return False
        start, layout = line.partition(b"\0")[0], OutputLayout(metadata, metadata["given"].get("json_schema"))
        if not (
            self._store.has_written(line + b"\n")
            or any(layout.line(each).startswith(start) for each in self._store.results())
        ):
            return False
        self._store.save_results((), [line])  # so that it is still recognised once a retry has dropped its result
        return True


def create_like(path: Path, source: Source) -> None:
    """Create a file if it is missing, and take away any access to it that others don't have to `source`."""
    if not isinstance(source, Path) or not source.exists():
        return
    if not path.exists():
        path.touch()
    original, status = source.stat(), path.stat()
    allowed = original.st_mode | stat.S_IRWXU
    if status.st_gid != original.st_gid and not allowed & stat.S_IROTH:
        allowed &= ~stat.S_IRWXG
    # Only reading is at stake: a class of users that may read the source keeps whatever the umask gave it.
    denied = (0 if allowed & stat.S_IRGRP else stat.S_IRWXG) | (0 if allowed & stat.S_IROTH else stat.S_IRWXO)
    if status.st_mode & denied:
        try:
            path.chmod(stat.S_IMODE(status.st_mode) & ~denied)
        except OSError as error:  # as on FAT, which has no modes
            log.warning("%s can't be made as private as %s (%s)", path, source, error.strerror)


def _as_written(file: IO[bytes], lines: Iterable[bytes]) -> Iterator[bytes]:
    for line in lines:
        file.write(line)
        yield line
