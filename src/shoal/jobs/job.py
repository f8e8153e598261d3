"""A job: its rows and results in a store, what its answers depend on, and its output file.

Answers to different questions must never mix, so a job refuses to go on once its input, options or model have changed.
"""

import json
import logging
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from shoal._errors import RequestError, ShoalError, first_line
from shoal.backends import select
from shoal.checkpoints.checkpoint import files_digest
from shoal.checkpoints.gguf_file import find_mmproj
from shoal.checkpoints.lora import locate_lora, lora_digest
from shoal.checkpoints.remote import hub
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import check_purpose
from shoal.jobs.formats.inputs import Source, read_input, source_digest
from shoal.jobs.formats.outputs import OutputLayout, check_output_name
from shoal.jobs.formats.reading import READING_OPTIONS
from shoal.jobs.formats.rows import JobError, JobInput
from shoal.jobs.output_file import OutputFile, create_like
from shoal.jobs.store import JobStore, RowCounts, RowResult, open_store
from shoal.models.spec import PooledEmbedding
from shoal.options import JobOptions, LoadOptions, mentions
from shoal.text.chat.questions import PROMPT_VERSION
from shoal.text.constraints.constraint import Constraint

log = logging.getLogger(__name__)

# The limits that a retry may change, and the fields of an answer's `usage` that each one bounds.
_LIMITS = {"max_tokens": ("completion_tokens", "output_tokens"), "ctx_size": ("total_tokens",)}
# A retry may also change the input and how it is read, so long as the answered rows stay as they were.
_INPUT_KEYS = ("input", "header_row", "separator", "encoding")
_RETRY_MAY_CHANGE = {*_INPUT_KEYS, *_LIMITS}
# What a job depends on that is not a setting.
_DESCRIPTIONS = {
    "input": "the input",
    "model": "the model",
    "mmproj": "the mmproj file",
    "sampling_defaults": "the model's default sampling",
}


class JobChangedError(JobError):
    """Something that a job's answers depend on has changed. `cause` is the message without its advice."""

    code = "job_changed"

    def __init__(self, changed: Sequence[str], before: Mapping[str, Any]) -> None:
        setting = next((key for key in changed if key not in _DESCRIPTIONS), None)
        self.cause = (
            f"{' and '.join(_DESCRIPTIONS.get(key, f'`{key}`') for key in changed)} changed since this job began"
        )
        if setting:
            value = "not given" if before.get(setting) is None else f"{before[setting]!r:.80}"
            self.cause += f" (`{setting}` was {value})"
        ways = ["put that back to go on", "or use `restart=True` to answer every row again"]
        if set(changed) <= _RETRY_MAY_CHANGE:
            ways.insert(1, "use `retry_failed=True` to change it for the failed and cut-off rows")
        super().__init__(f"{self.cause}; {', '.join(ways)}", setting)


@contextmanager
def open_job(path: Path, source: Source | None, options: JobOptions) -> Iterator["Job"]:
    """Start or resume a job that has only its store, at `path`. With no `source`, the store must have the rows."""
    with open_store(path) as store:
        yield Job(store, source, options, None)


@contextmanager
def open_file_job(source: Source, output: Path, options: JobOptions) -> Iterator["Job"]:
    """Start or resume a job whose store lies beside its output, as OUTPUT.job.

    A new store is deleted again if the job ends with no output and no answer.
    """
    output = output.resolve()
    path = _store_path(output)
    if isinstance(source, Path) and not source.is_file():
        raise JobError(f"{source} is not a file; give one of JSONL, CSV, TSV, xlsx, Parquet or text, and not a pipe")
    if output.exists() and not (output.is_file() and (path.exists() or not output.stat().st_size)):
        raise JobError(f"{output} exists and is not this job's output; choose another, or move it away")
    check_output_name(output)
    with suppress(OSError):  # opening the store says why it can't be written
        create_like(path, source)
    with open_store(path) as store:
        is_new = not store.metadata()
        try:
            yield Job(store, source, options, OutputFile(output, store, source))
        except OSError as error:
            raise JobError(
                f"can't use {error.filename or output} ({error.strerror or error}); fix that and run this again"
            ) from None
        finally:
            if is_new and not output.exists() and not (store.metadata() and store.counts().completed):
                store.delete()


class Job:
    """`run_job` takes it through `check_model`, `start`, `add_results` and `write`.

    The option `restart` starts again if anything that the answers depend on has changed, and otherwise resumes.
    `retry_failed` makes the failed rows pending, and lets them and the limits change. A new limit makes the cut-off
    rows pending too.
    """

    def __init__(self, store: JobStore, source: Source | None, options: JobOptions, output: OutputFile | None) -> None:
        self.store, self.source, self.options, self._output = store, source, options, output
        self._new_limits: dict[str, Any] = {}  # a retry's metadata, stored only once the model has loaded under it
        self._given = {} if source is None else _input_identity(source, options)
        if output and not options.restart:
            output.check()
        if not store.metadata():
            self._reset()
        elif source is not None:
            self._accept("given", self._given)
        self._layout = self.layout()
        for name, other in self._layout.renamed:
            log.info("the name %r is taken, so that column of the results is %r", name, other)

    @property
    def embeds(self) -> bool:
        """Whether its model is an embedding model, so that each row's prompt is a text to embed."""
        return self.store.metadata().get("task") == "embed"

    @property
    def question_version(self) -> int:
        """The version of the prompt that asks for a label. All of a job's rows have the one that it began with."""
        return int(self.store.metadata().get("question_version", 1))

    def check_model(self, model: Mapping[str, Any]) -> None:
        """Record the `model_identity`. Raises if it has changed and some rows are already answered."""
        if "model" in self.store.metadata():
            self._accept("model", model)
        if self._output:
            self._output.check()
        if self.options.retry_failed:
            self.mend()
        if "model" not in self._new_limits:
            self.store.set_metadata({"model": model})
        if self._new_limits and not self.store.counts().pending and not self.store.count_cut_off():
            self.store.set_metadata(self._new_limits)

    def counts(self) -> RowCounts:
        """Of the rows within the option `limit`. The cut-off rows that a retry will run again count as pending."""
        counts = self.store.counts(self.options.limit)
        return replace(counts, to_finish=self.store.count_cut_off(self.options.limit)) if self._new_limits else counts

    def layout(self) -> OutputLayout:
        return OutputLayout(self.store.metadata(), self.options.json_schema)

    def start(self, model: LoadedModel) -> None:
        """Refuse what would fail every row, and make the store and the output ready for new results."""
        options, config = self.options, model.vocabulary.config
        if self.store.metadata()["kind"] != "requests":
            if not isinstance(model.card.spec.readout, PooledEmbedding):
                check_purpose(model, "generate")
            elif unused := options.request_options():
                raise JobError(f"an embedding model gives each row a vector; leave out {mentions(unused)}")
            else:
                self.store.set_metadata({"task": "embed"})
        if options.image_column and not config.accepts_images:
            cause = config.vision_refusal or "it has no vision tower, which for GGUF is an mmproj file"
            raise JobError(f"this model reads no pictures, since {cause}; use another, or leave out `image_column`")
        if options.json_schema is not None:
            model.grammars.compile(Constraint.from_schema(options.json_schema, "`json_schema`"))
        if not self.store.counts().completed:
            self.store.set_metadata({"question_version": PROMPT_VERSION})
        if self._new_limits:
            self.store.finish_cut_off(self._new_limits)
            self._new_limits = {}
        if self._output and not self._output.is_table:
            self.write()  # repairs a partly written last line, and adds results that were stored but not yet written
        self._layout = self.layout()

    def add_results(self, results: Sequence[RowResult]) -> None:
        if self._output:
            self._output.add(results, self._layout)
        else:
            self.store.save_results(results)

    def seconds_left(self) -> float | None:
        """The time that all the pending rows would take, at the pace of the latest run that answered any."""
        row_seconds = self.store.metadata().get("row_seconds")
        return None if row_seconds is None else float(row_seconds * self.store.counts().pending)

    def write(self) -> None:
        """Write every row that has a result to the output, if there is one, in the input's order."""
        if self._output:
            self.store.set_metadata({"has_cut_off": self.store.count_cut_off() > 0})
            self._output.write(self.layout())

    def _read(self) -> JobInput:
        if self.source is None:
            raise JobError(f"its rows are gone from {self.store.path}; create it again")
        input = read_input(self.source, self.options)
        if self.options.choices and input.kind == "requests":
            raise JobError(
                "OpenAI's batch lines hold whole requests; leave out `choices`, or post them to /v1/decisions"
            )
        return input

    def _reset(self) -> None:
        task = {"task": "choose"} if self.options.choices else {}
        self.store.reset(self._read(), {"given": self._given, "seed": secrets.randbits(48), **task})
        self._new_limits = {}

    def _accept(self, name: str, now: Mapping[str, Any]) -> None:
        """Act on any difference from the stored metadata of that name."""
        before = self.store.metadata()[name]
        if not (changed := changed_keys(before, now)):
            return
        if not self.store.counts().completed:
            if self.source is not None:
                self._reset()
        elif self.options.restart:
            self._restart()
        elif not self.options.retry_failed:
            raise JobChangedError(changed, before)
        elif refused := [key for key in changed if key not in _RETRY_MAY_CHANGE]:
            raise JobChangedError(refused, before)
        else:
            for limit in _LIMITS.keys() & changed:
                _check_limit(limit, before.get(limit), now.get(limit), self.store.results())
                self._new_limits[name] = now

    def mend(self) -> None:
        """Read the input again, since a failed row or a file that it names may have been put right."""
        before = self.store.metadata()["given"]
        now = before | {key: self._given[key] for key in _INPUT_KEYS}
        if self.store.counts().failed or changed_keys(before, now):
            self.store.mend(self._read(), {"given": now})

    def _restart(self) -> None:
        """Start again. The job so far is kept under another name, where it can be resumed."""
        assert self._output
        output = self._output.path
        names = (output.with_stem(f"{output.stem}.old-{number}") for number in count(1))
        old = next(name for name in names if not (name.exists() or _store_path(name).exists()))
        try:
            create_like(_store_path(old), self.store.path)
            self.store.copy_to(_store_path(old))
            self._reset()
        except (ShoalError, OSError):
            _store_path(old).unlink(missing_ok=True)
            raise
        if output.exists():
            output.rename(old)
        log.info("starting again; the earlier answers are kept in %s", old if old.exists() else _store_path(old))


def _input_identity(source: Source, options: JobOptions) -> dict[str, Any]:
    """The input and the options that a job's answers depend on, as they are after a round trip through JSON."""
    reading = {
        name: getattr(options, name) for name in ("template", "image_column", "document_column", *READING_OPTIONS)
    }
    values: dict[str, Any] = {"input": source_digest(source)} | reading | options.request_options()
    if "seed" in values:  # a negative seed stands for the same 64 bits unsigned
        values["seed"] %= 2**64
    try:
        return dict(json.loads(json.dumps(values)))
    except (TypeError, ValueError) as error:
        raise RequestError(f"sampling is not JSON ({first_line(error)}); use Python's own types", "sampling") from None


def model_identity(path: Path, options: LoadOptions) -> dict[str, Any]:
    """What must stay the same for a job to resume. `path` is the model's folder or GGUF file.

    The keys are stored with the job. Threads, batch size and the KV pool's size change no answer, so they are left out.
    """
    towers = [] if path.is_dir() else find_mmproj(path)  # a folder's are among its own files
    if hub.is_snapshot_file(path / "config.json" if path.is_dir() else path):
        tower = ", ".join(each.name for each in towers)
        # The path names the revision. On a cluster, this machine may not have the weights to hash.
        files = "/".join(path.parts[-3 if path.is_dir() else -4 :])
    else:
        configs = [path / name for name in hub.CONFIG_FILES if (path / name).is_file()]
        weights = sorted(path.glob("*.gguf")) if path.is_dir() and not configs else hub.model_files(path)
        files, tower = files_digest([*configs, *weights]), files_digest(towers)
    adapters = ", ".join(lora_digest(locate_lora(source)) for source in options.adapters.values())
    return {
        "model": files,
        "mmproj": tower if towers else None,
        "backend": None if options.backend == "auto" and not options.device else select.choose(options).name,
        "quant": options.quant,
        "kv_type": None if options.kv_type == "f16" else options.kv_type,
        "adapters": adapters or None,
        "ctx_size": options.ctx_size,
        "chat_template": options.chat_template,
        "sampling_defaults": dict(options.sampling_defaults) or None,
    }


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A job that began with no mmproj file may gain one, since none of its answers so far is about a picture.

    With no back end named, a job goes on with any, since `auto` may choose another on this day or in this release.
    """
    is_compared = {"mmproj": before.get("mmproj"), "backend": now.get("backend") and before.get("backend")}
    keys = [key for key in {**before, **now} if is_compared.get(key, True)]
    return [key for key in keys if repr(before.get(key)) != repr(now.get(key))]


def _check_limit(name: str, before: int | None, now: int | None, results: Iterable[RowResult]) -> None:
    """Raise if a limit is now too low to have given one of the answers."""
    if now is None or (before is not None and now >= before):
        return
    for result in results:
        usage = result.body.get("usage") or {}
        if result.status == 200 and (tokens := max(usage.get(field, 0) for field in _LIMITS[name])) > now:
            raise JobError(
                f"`{name}` is {now:,}, and line {result.line} has already used {tokens:,} tokens; raise it, "
                "or use `restart=True` to answer every row again"
            )


def _store_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")
