"""A job from one file to another. Its store is kept beside the output, as OUTPUT.job."""

import logging
import secrets
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from shoal.checkpoints.fingerprint import digest
from shoal.jobs import database, runner
from shoal.jobs.atomic_write import atomic_write
from shoal.jobs.formats.inputs import read_input
from shoal.jobs.formats.outputs import TABLE_SUFFIXES, OutputLayout
from shoal.jobs.formats.rows import JobError
from shoal.jobs.identity import changed_keys
from shoal.jobs.job_store import JobStore, RowResult
from shoal.jobs.request_body import JobSettings
from shoal.jobs.template import PromptTemplate

log = logging.getLogger(__name__)


@contextmanager
def open_job(source: Path, output: Path, template: str | None, settings: JobSettings) -> Iterator["FileJob"]:
    """Start or resume the job. A new store is deleted again if the job ends with no output and no answer."""
    output = output.resolve()
    path = output.with_name(f"{output.name}.job")
    if not source.is_file():
        raise JobError(f"{source} is not a file; give one of JSONL, CSV, TSV, xlsx or text, and not a pipe")
    if output.exists() and not (output.is_file() and (path.exists() or not output.stat().st_size)):
        raise JobError(f"{output} exists and is not this job's output; choose another, or move it away")
    if output.suffix.lower() in (".xls", ".ods", ".parquet"):
        raise JobError(f"Shoal writes no {output.suffix}; end the output's name in .jsonl, .csv, .tsv or .xlsx")
    with database.translate_errors(path), closing(JobStore(path)) as store:
        is_new = not store.metadata()
        try:
            yield FileJob(store, source, output, template, settings)
        except OSError as error:
            raise JobError(
                f"can't use {error.filename or output} ({error.strerror or error}); fix that and run this again"
            ) from None
        finally:
            if is_new and not output.exists() and not (store.metadata() and store.counts().completed):
                path.unlink(missing_ok=True)


class FileJob:
    def __init__(
        self, store: JobStore, source: Path, output: Path, template: str | None, settings: JobSettings
    ) -> None:
        self.store, self._source, self._output, self._settings = store, source, output, settings
        self._template = None if template is None else PromptTemplate(template)
        self._suffix = output.suffix.lower()
        self._check_output()
        arguments = {"the input": digest([source]), "--template": template, "--system": settings.system}
        sampling = {f"--{name.replace('_', '-')}": value for name, value in settings.sampling.items()}
        self._arguments = arguments | {"--json-schema": settings.json_schema} | sampling
        if not store.metadata() or self._has_changed("given", self._arguments):
            self._reset()
        self._layout = OutputLayout(store.metadata(), settings.json_schema)
        for name, other in self._layout.renamed:
            log.info("the name %r is taken, so that column of the results is %r", name, other)

    def check_model(self, model: Mapping[str, Any]) -> None:
        """Record the `model_identity`. Raises if it has changed and some rows are already answered."""
        if "model" in self.store.metadata() and self._has_changed("model", model):
            self._reset()
        self.store.set_metadata({"model": model})

    def run(self, sender: runner.Sender, model: str) -> Generator[list[RowResult]]:
        """Yields each group of results once it is stored."""
        is_table = self._suffix in TABLE_SUFFIXES
        if not is_table:
            self.write()  # repairs a partly written last line, and adds results that were stored but not yet written
        with closing(runner.run(self.store, sender, model, self._settings)) as groups:
            for group in groups:
                lines = [] if is_table else [self._layout.line(result) for result in group]
                self.store.save_results(group, lines)
                if lines:
                    with self._output.open("ab") as file:
                        file.writelines(lines)
                yield group

    def write(self) -> None:
        """Write the whole output, in the input's order."""
        with atomic_write(self._output) as file:
            if self._suffix in TABLE_SUFFIXES:
                self._layout.write_table(file, self._suffix, self.store.results())
                file.flush()
                self.store.save_results((), [digest([Path(file.name)]).encode()])
            else:
                file.writelines(map(self._layout.line, self.store.results()))
            self._check_output()

    def _reset(self) -> None:
        self.store.reset(
            read_input(self._source, self._template), {"given": self._arguments, "seed": secrets.randbits(48)}
        )

    def _has_changed(self, name: str, now: Mapping[str, Any]) -> bool:
        """Whether `now` differs from the stored metadata. Raises if so and the job has answers, which must not mix."""
        before = self.store.metadata()[name]
        changed = changed_keys(before, now)
        if changed and self.store.counts().completed:
            flags = [key for key in changed if key.startswith("--")]
            old_value = "".join(
                f" ({key} was {'not given' if before.get(key) is None else f'{before[key]!r:.80}'})"
                for key in flags[:1]
            )
            raise JobError(
                f"{' and '.join(changed)} changed since this job began{old_value}; put that back to go on, "
                f"or start again with another output, or after deleting {self._output.name} and {self.store.path.name}"
            )
        return bool(changed)

    def _check_output(self) -> None:
        """Raise if the output holds anything that this job didn't write, since replacing it would lose that."""
        if not (self._output.exists() and self._output.stat().st_size):
            return
        if self._suffix in TABLE_SUFFIXES:
            is_ours = self.store.has_written(digest([self._output]).encode())
        else:
            with self._output.open("rb") as file:
                is_ours = all(
                    self.store.has_written(line) or not line.strip() or _is_partial_line(line) for line in file
                )
        if not is_ours:
            raise JobError(f"{self._output} has contents that this job did not write; move it away, and run this again")


def _is_partial_line(line: bytes) -> bool:
    return not line.endswith(b"\n") and line.startswith((b"{", b"\0"))
