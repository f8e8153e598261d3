"""A job from one file to another. Its store is kept beside the output, as OUTPUT.job."""

import logging
import secrets
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from shoal._errors import ShoalError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.request import check_purpose
from shoal.jobs import runner
from shoal.jobs.formats.inputs import ReadOptions, Source, picture_folder, read_input, source_digest
from shoal.jobs.formats.outputs import OutputLayout, check_output_name
from shoal.jobs.formats.rows import JobError, JobInput
from shoal.jobs.identity import INPUT, LIMITS, changed_error, changed_keys, check_limit
from shoal.jobs.output_file import OutputFile
from shoal.jobs.request_body import JobSettings
from shoal.jobs.storage import database
from shoal.jobs.storage.job_store import JobStore, RowCounts, RowResult
from shoal.jobs.template import PromptTemplate, matching_columns
from shoal.models.readouts import Pool
from shoal.text.constraints.grammar import Constraint

log = logging.getLogger(__name__)

Rerun = Literal["resume", "restart", "retry"]


@contextmanager
def open_job(
    source: Source,
    output: Path,
    template: str | None,
    settings: JobSettings,
    *,
    reading: ReadOptions | None = None,
    restart: bool = False,
    retry_failed: bool = False,
) -> Iterator["FileJob"]:
    """Start or resume the job. A new store is deleted again if the job ends with no output and no answer.

    `restart` starts again if anything that the answers depend on has changed, and otherwise resumes. `retry_failed`
    makes the failed rows pending, and lets them and the limits change. A new limit makes the cut-off rows pending too.
    """
    if restart and retry_failed:
        raise JobError("--restart answers every row again, and --retry-failed only the failed ones; give one of them")
    output = output.resolve()
    path = store_path(output)
    if isinstance(source, Path) and not source.is_file():
        raise JobError(f"{source} is not a file; give one of JSONL, CSV, TSV, xlsx, Parquet or text, and not a pipe")
    if output.exists() and not (output.is_file() and (path.exists() or not output.stat().st_size)):
        raise JobError(f"{output} exists and is not this job's output; choose another, or move it away")
    check_output_name(output)
    rerun: Rerun = "restart" if restart else "retry" if retry_failed else "resume"
    with database.translate_errors(path), closing(JobStore(path)) as store:
        is_new = not store.metadata()
        try:
            yield FileJob(store, source, output, template, settings, reading or ReadOptions(), rerun)
        except OSError as error:
            raise JobError(
                f"can't use {error.filename or output} ({error.strerror or error}); fix that and run this again"
            ) from None
        finally:
            if is_new and not output.exists() and not (store.metadata() and store.counts().completed):
                store.delete()


class FileJob:
    """Call `check_model`. If `counts` has pending rows, load the model, `prepare` and `run`. Then `write`."""

    def __init__(
        self,
        store: JobStore,
        source: Source,
        output: Path,
        template: str | None,
        settings: JobSettings,
        reading: ReadOptions,
        rerun: Rerun,
    ) -> None:
        self.store, self._source, self._reading, self._rerun = store, source, reading, rerun
        self.settings = replace(settings, picture_folder=picture_folder(source)) if reading.image_column else settings
        self._output = OutputFile(output, store)
        self._template = None if template is None else PromptTemplate(template)
        self._arguments = {INPUT: source_digest(source), "--template": template} | settings.flags() | reading.flags()
        self._new_limits: dict[str, Any] = {}  # a retry's metadata, stored only once the model has loaded under it
        if rerun != "restart":
            self._output.check()
        if not store.metadata():
            self._reset()
        else:
            self._accept("given", self._arguments)
        for name, other in self.layout().renamed:
            log.info("the name %r is taken, so that column of the results is %r", name, other)

    def check_model(self, model: Mapping[str, Any]) -> None:
        """Record the `model_identity`. Raises if it has changed and some rows are already answered."""
        if "model" in self.store.metadata():
            self._accept("model", model)
        self._output.check()
        if self._rerun == "retry":
            self._mend()
        if "model" not in self._new_limits:
            self.store.set_metadata({"model": model})
        if self._new_limits and not self.counts().pending:
            self.store.set_metadata(self._new_limits)

    def counts(self, limit: int | None = None) -> RowCounts:
        """Of the input's first `limit` rows. The cut-off rows that a retry will run again count as pending."""
        counts = self.store.counts(limit)
        again = self.store.count_cut_off(limit) if self._new_limits else 0
        return replace(counts, completed=counts.completed - again)

    def layout(self) -> OutputLayout:
        return OutputLayout(self.store.metadata(), self.settings.json_schema)

    def prompt_columns(self) -> list[str]:
        """The names of the input's columns that tell its rows' prompts apart."""
        columns = self.store.metadata()["columns"]
        fields = self._template.fields if self._template else ["custom_id", "messages", "prompt"]
        fields = [*filter(None, [self._reading.image_column]), *fields]
        return [field for field in fields if len(matching_columns(field, columns)) == 1]

    def prepare(self, model: LoadedModel) -> None:
        """Refuse what would fail every row."""
        if self.store.metadata()["kind"] != "requests":
            if not isinstance(model.card.spec.readout, Pool):
                check_purpose(model, "generate")
            elif unused := self.settings.flags():
                raise JobError(f"an embedding model gives each row a vector; leave out {' and '.join(unused)}")
            else:
                self.settings = replace(self.settings, embeds=True)
                self.store.set_metadata({"task": "embed"})
        if self._reading.image_column and not model.vocabulary.config.accepts_images:
            cause = model.vocabulary.config.tower_refusal or "it has no vision tower, which for GGUF is an mmproj file"
            raise JobError(f"this model reads no pictures, since {cause}; use another, or leave out --image-column")
        if self.settings.json_schema is not None:
            model.grammars.compile(Constraint.from_schema(self.settings.json_schema, "--json-schema"))
        if self._new_limits:
            self.store.drop_cut_off(self._new_limits)
            self._new_limits = {}

    def run(self, sender: runner.Sender, model: str, limit: int | None = None) -> Generator[list[RowResult]]:
        """Answer what is pending among the first `limit` rows. Yields each group of results once it is stored."""
        if not self._output.is_table:
            self.write()  # repairs a partly written last line, and adds results that were stored but not yet written
        layout, started_at, answered = self.layout(), time.perf_counter(), 0
        with closing(runner.run(self.store, sender, model, self.settings, limit)) as groups:
            for group in groups:
                self._output.add(group, layout)
                answered += sum(result.status == 200 for result in group)
                yield group
        if answered:
            self.store.set_metadata({"row_seconds": (time.perf_counter() - started_at) / answered})

    def seconds_left(self) -> float | None:
        """For all the pending rows, at the pace of the latest run that answered any."""
        row_seconds = self.store.metadata().get("row_seconds")
        return None if row_seconds is None else float(row_seconds * self.counts().pending)

    def write(self) -> None:
        """Write every row that has a result, in the input's order."""
        self.store.set_metadata({"has_cut_off": self.store.count_cut_off() > 0})
        self._output.write(self.layout(), self._source)

    def _read(self) -> JobInput:
        input = read_input(self._source, self._template, self._reading)
        if self.settings.choices and input.kind == "requests":
            raise JobError(
                "OpenAI's batch lines hold whole requests; leave out --choices, or post them to /v1/decisions"
            )
        return input

    def _reset(self) -> None:
        task = {"task": "choose"} if self.settings.choices else {}
        self.store.reset(self._read(), {"given": self._arguments, "seed": secrets.randbits(48), **task})
        self._new_limits = {}

    def _accept(self, name: str, now: Mapping[str, Any]) -> None:
        """Act on any difference from the stored metadata. Answers to different questions must never mix."""
        before = self.store.metadata()[name]
        if not (changed := changed_keys(before, now)):
            return
        if not self.store.counts().completed:
            self._reset()
        elif self._rerun == "restart":
            self._restart()
        elif self._rerun != "retry":
            raise changed_error(changed, before)
        elif refused := [key for key in changed if key not in (INPUT, *LIMITS)]:
            raise changed_error(refused, before)
        else:
            for flag in LIMITS.keys() & changed:
                check_limit(flag, before.get(flag), now.get(flag), self.store.results())
                self._new_limits[name] = now

    def _mend(self) -> None:
        """Read the input again, since a failed row or a file that it names may have been put right."""
        given = self.store.metadata()["given"]
        if self.store.counts().failed or given[INPUT] != self._arguments[INPUT]:
            self.store.mend(self._read(), {"given": given | {INPUT: self._arguments[INPUT]}})

    def _restart(self) -> None:
        """The job so far stays whole, and can be resumed, under another name."""
        output = self._output.path
        names = (output.with_stem(f"{output.stem}.old-{number}") for number in count(1))
        old = next(name for name in names if not (name.exists() or store_path(name).exists()))
        try:
            self.store.copy_to(store_path(old))
            self._reset()
        except (ShoalError, OSError):
            store_path(old).unlink(missing_ok=True)
            raise
        if output.exists():
            output.rename(old)
        log.info("starting again; the earlier answers are kept in %s", old if old.exists() else store_path(old))


def store_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")
