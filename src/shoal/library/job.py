"""`shoal batch`'s job, over a file or rows in memory, and a model that is loaded already. This is slow to import."""

import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from shoal._errors import RequestError, UnavailableError
from shoal.engine.request import Purpose
from shoal.engine.runner import Runner
from shoal.jobs.formats.reading import describe_lines, describe_reading
from shoal.jobs.formats.records import MemoryRows
from shoal.jobs.job import Job, model_identity, open_file_job
from shoal.jobs.progress_bar import show_progress
from shoal.jobs.run import JobUpdate, run_job
from shoal.library.arguments import class_schema, texts
from shoal.options import JobOptions, LoadOptions
from shoal.options.sampling import CONSTRAINT_FIELDS, Sampling, changed_sampling
from shoal.service.call import Service
from shoal.service.callers import Caller
from shoal.service.registry import Lease

_UNUSED = ("n", "logprobs", "top_logprobs", "prompt_logprobs")


@dataclass(frozen=True)
class _OneModel:
    """An engine's model, with one adapter or none, as the `Models` of a service."""

    runner: Runner
    options: LoadOptions
    adapter: str | None

    def resolve(self, name: str | None, caller: Caller, purpose: Purpose = "generate") -> str:
        return self.runner.name

    def lease(self, name: str, key_name: str = "", *, is_background: bool = False) -> Lease:
        if self.runner.ended:
            raise UnavailableError(f"{name} has been closed")
        return Lease(self.runner, self.adapter)

    def without_paths(self, message: str) -> str:
        return message

    def options_of(self, name: str) -> LoadOptions:
        return self.options.replace(adapters={})

    def identity(self, options: LoadOptions) -> dict[str, Any]:
        """The files' identity, corrected by what has changed since they were loaded."""
        model, adapter = self.runner.model, self.adapter and self.runner.model.find_adapter(self.adapter)
        own = {"adapters": adapter.digest.hex()} if adapter else {}
        weights = {"model": model.provenance.weights} if model.has_new_weights else {}
        return model_identity(model.path, options) | own | weights

    def concurrency(self, name: str) -> int:
        return 2 * self.runner.model.parallel


def job_options(sampling: Sampling, schema: Any, keywords: Mapping[str, Any]) -> JobOptions:
    given = changed_sampling(sampling)
    if unused := [name for name in _UNUSED if name in given]:
        raise RequestError(f"a job keeps one answer for each row, with no scores; leave out {unused[0]}", unused[0])
    if schema is not None and (others := given.keys() & CONSTRAINT_FIELDS):
        raise RequestError(f"schema and {others.pop()} can't be used together; keep one", "schema")
    if sampling.logit_bias:
        given["logit_bias"] = {int(token): float(bias) for token, bias in sampling.logit_bias.items()}
    json_schema = given.pop("json_schema", None) if schema is None else class_schema(schema)
    values = {**keywords, "choices": texts(keywords.get("choices", ()), "choices")}
    return JobOptions(**values, json_schema=None if json_schema is None else dict(json_schema), sampling=given)


def answer_rows(
    runner: Runner,
    loaded_with: LoadOptions,
    adapter: str | None,
    rows: Any,
    output: Path,
    options: JobOptions,
    *,
    progress: bool,
) -> Any:
    """Run the job, write its output, and return the rows with their answers."""
    runner.model.find_adapter(adapter)
    rows = list(rows) if isinstance(rows, Iterator) else rows  # they are read twice
    source = Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else MemoryRows(rows)
    service = Service(models := _OneModel(runner, loaded_with, adapter))
    with (
        open_file_job(source, output, options) as job,
        closing(run_job(job, service, runner.name, Caller(), lambda *_: None, identity=models.identity)) as updates,
    ):
        next(updates)  # a retry has read its input again by now
        if progress:
            for note in filter(None, (each(job.store.metadata()) for each in (describe_reading, describe_lines))):
                print(note, file=sys.stderr)
            show_progress(job, _while_open(updates, runner))
        else:
            deque(_while_open(updates, runner), maxlen=0)
        return _answered_rows(job, rows)


def _while_open(updates: Iterable[JobUpdate], runner: Runner) -> Iterator[JobUpdate]:
    """Rows would wait for ever for an engine that another thread has closed."""
    for update in updates:
        runner.check_open()
        yield update


def _answered_rows(job: Job, rows: Any) -> Any:
    """The caller's own rows with the job's columns: a pandas DataFrame for one, and dictionaries for anything else."""
    layout, results = job.layout(), islice(job.store.results(), job.options.limit)
    if isinstance(job.source, Path):
        return [json.loads(layout.line(result)) for result in results]
    if hasattr(rows, "itertuples"):
        added = list(map(layout.added, results))
        frame = rows.iloc[: len(added)].copy()
        for name in dict.fromkeys(name for values in added for name in values):
            frame[name] = [values.get(name, False) for values in added]  # only `cut_off` is ever absent
        return frame
    originals = rows if isinstance(rows, Sequence) else repeat(None)
    return [
        {**(row if isinstance(row, Mapping) else json.loads(result.source)), **layout.added(result)}
        for row, result in zip(originals, results, strict=False)
    ]
