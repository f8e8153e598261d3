"""`shoal batch`'s job, over rows in memory and a model that is loaded already. This is slow to import."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from shoal._errors import RequestError, first_line
from shoal.api.in_process import without_server
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.names import ServedModel
from shoal.engine.hosting.registry import Registry
from shoal.engine.hosting.runner import Runner
from shoal.engine.requests.options import Sampling
from shoal.jobs.file_job import FileJob
from shoal.jobs.identity import model_identity
from shoal.jobs.progress import show_progress
from shoal.jobs.request_body import JobSettings, sampling_overrides
from shoal.jobs.storage.job_store import RowResult
from shoal.library.bodies import class_schema

_UNUSED = ("n", "logprobs", "top_logprobs", "prompt_logprobs")


def job_settings(system: str | None, sampling: Sampling, schema: Any, choices: Sequence[str]) -> JobSettings:
    """Values are as JSON gives them back, since a job compares them with the stored ones."""
    given = sampling_overrides(sampling)
    if unused := [name for name in _UNUSED if name in given]:
        raise RequestError(f"a job keeps one answer for each row, with no scores; leave out {unused[0]}", unused[0])
    if schema is not None and (others := given.keys() & {"json_schema", "regex", "grammar"}):
        raise RequestError(f"schema and {others.pop()} can't be used together; keep one", "schema")
    if "repetition_window" in given:
        given["repeat_last_n"] = given.pop("repetition_window")
    if sampling.logit_bias:  # false bans a token
        given["logit_bias"] = {int(key): bias != -math.inf and float(bias) for key, bias in sampling.logit_bias.items()}
    json_schema = given.pop("json_schema", None) if schema is None else class_schema(schema)
    try:
        json_schema, given = json.loads(json.dumps([json_schema, given]))
    except (TypeError, ValueError) as error:
        raise RequestError(f"sampling is not JSON ({first_line(error)}); use Python's own types", "sampling") from None
    return JobSettings(system, json_schema, given, choices)


def run(
    job: FileJob, runner: Runner, options: LoadOptions, adapter: str | None, limit: int | None, *, progress: bool
) -> None:
    """Answer the pending rows, and write the output."""
    if adapter is not None and adapter not in options.adapters:
        raise RequestError(f"this engine has no adapter named {adapter!r:.80}; give it in `adapters`", "adapter")
    options = replace(options, adapters={} if adapter is None else {adapter: options.adapters[adapter]})
    job.check_model(model_identity(runner.model.path, options))
    if job.counts(limit).pending:
        job.prepare(runner.model)
        registry = Registry([ServedModel(runner.name, str(runner.model.path), options)], options)
        registry.borrow(runner)
        with without_server(registry) as sender, closing(job.run(sender, adapter or runner.name, limit)) as groups:
            if progress:
                show_progress(_while_open(groups, runner), job.counts(limit), runner.stats)
            else:
                deque(_while_open(groups, runner), maxlen=0)
    job.write()


def _while_open(groups: Iterable[list[RowResult]], runner: Runner) -> Iterator[list[RowResult]]:
    """Rows would wait for ever for an engine that another thread has closed."""
    for group in groups:
        runner.check_open()
        yield group


def answered_rows(job: FileJob, rows: Any, limit: int | None) -> Any:
    """The caller's own rows with the job's columns: a pandas DataFrame for one, and dictionaries for anything else."""
    layout, results = job.layout(), islice(job.store.results(), limit)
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
