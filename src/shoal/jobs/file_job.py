"""A job from one file to another. Its store lies beside the output, as OUTPUT.job."""

import logging
import secrets
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from shoal.checkpoints.fingerprint import digest
from shoal.jobs import database, runner
from shoal.jobs.calls import Settings
from shoal.jobs.files import replacing
from shoal.jobs.formats.inputs import read_input
from shoal.jobs.formats.outputs import TABLES, Layout
from shoal.jobs.formats.rows import JobError
from shoal.jobs.job_store import Outcome, Store
from shoal.jobs.template import Template

log = logging.getLogger(__name__)


@contextmanager
def open_job(source: Path, output: Path, template: str | None, settings: Settings) -> Iterator["FileJob"]:
    output = output.resolve()
    path = output.with_name(f"{output.name}.job")
    if not source.is_file():
        raise JobError(f"{source} is not a file; give one of JSONL, CSV, TSV, xlsx or text, and not a pipe")
    if output.exists() and not (output.is_file() and (path.exists() or not output.stat().st_size)):
        raise JobError(f"{output} exists and is not this job's output; choose another, or move it away")
    if output.suffix.lower() in (".xls", ".ods", ".parquet"):
        raise JobError(f"Shoal writes no {output.suffix}; end the output's name in .jsonl, .csv, .tsv or .xlsx")
    with database.explained(path), closing(Store(path)) as store:
        is_new = not store.facts()
        try:
            yield FileJob(store, source, output, template, settings)
        except OSError as error:
            raise JobError(
                f"can't use {error.filename or output} ({error.strerror or error}); mend that and run this again"
            ) from None
        finally:
            if is_new and not output.exists() and not (store.facts() and store.counts().completed):
                path.unlink(missing_ok=True)


class FileJob:
    def __init__(self, store: Store, source: Path, output: Path, template: str | None, settings: Settings) -> None:
        self.store, self._source, self._output, self._settings = store, source, output, settings
        self._template = None if template is None else Template(template)
        self._ending = output.suffix.lower()
        self._check_output()
        given = {"the input": digest([source]), "--template": template, "--system": settings.system}
        sampling = {f"--{name.replace('_', '-')}": value for name, value in settings.sampling.items()}
        self._given = given | {"--json-schema": settings.json_schema} | sampling
        if not store.facts() or self._has_changed("given", self._given):
            self._start()
        self._layout = Layout(store.facts(), settings.json_schema)
        for name, other in self._layout.renamed:
            log.info("the name %r is taken, so that column of the results is %r", name, other)

    def bind(self, model: Mapping[str, Any]) -> None:
        """`model` has all else that decides the answers, by the name that a message should give it."""
        if "model" in self.store.facts() and self._has_changed("model", model):
            self._start()
        self.store.note({"model": model})

    def run(self, sender: runner.Sender, model: str) -> Generator[list[Outcome]]:
        """Yields each group of results once it is safe."""
        is_table = self._ending in TABLES
        if not is_table:
            self.write()  # mends a torn last line, and adds those that were stored but not yet written
        with closing(runner.run(self.store, sender, model, self._settings)) as groups:
            for group in groups:
                lines = [] if is_table else [self._layout.line(outcome) for outcome in group]
                self.store.finish(group, lines)
                if lines:
                    with self._output.open("ab") as file:
                        file.writelines(lines)
                yield group

    def write(self) -> None:
        """The output as a whole, in the input's order."""
        with replacing(self._output) as file:
            if self._ending in TABLES:
                self._layout.write_table(file, self._ending, self.store.outcomes())
                file.flush()
                self.store.finish((), [digest([Path(file.name)]).encode()])
            else:
                file.writelines(map(self._layout.line, self.store.outcomes()))
            self._check_output()

    def _start(self) -> None:
        self.store.fill(read_input(self._source, self._template), {"given": self._given, "seed": secrets.randbits(48)})

    def _has_changed(self, name: str, now: Mapping[str, Any]) -> bool:
        """A job that has no answer yet starts afresh. One that has must not mix them with different ones."""
        before = self.store.facts()[name]
        changed = [key for key in {**before, **now} if repr(before.get(key)) != repr(now.get(key))]
        if changed and self.store.counts().completed:
            flags = [key for key in changed if key.startswith("--")]
            was = "".join(
                f" ({key} was {'not given' if before.get(key) is None else f'{before[key]!r:.80}'})"
                for key in flags[:1]
            )
            raise JobError(
                f"{' and '.join(changed)} changed since this job began{was}; put that back to go on, "
                f"or start again with another output, or after deleting {self._output.name} and {self.store.path.name}"
            )
        return bool(changed)

    def _check_output(self) -> None:
        """Nothing may be lost when the output is replaced."""
        if not (self._output.exists() and self._output.stat().st_size):
            return
        if self._ending in TABLES:
            is_own = self.store.wrote(digest([self._output]).encode())
        else:
            with self._output.open("rb") as file:
                is_own = all(self.store.wrote(line) or not line.strip() or _is_torn(line) for line in file)
        if not is_own:
            raise JobError(f"{self._output} has contents that this job did not write; move it away, and run this again")


def _is_torn(line: bytes) -> bool:
    return not line.endswith(b"\n") and line.startswith((b"{", b"\0"))
