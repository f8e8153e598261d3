"""shoal batch"""

import signal
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from shoal._errors import RequestError
from shoal.catalog.downloads import ModelFiles
from shoal.cli import tune_interpreter
from shoal.cli.batch_report import report
from shoal.cli.flags import Flags, ModelArgument, only_adapter, prompt_or_file, with_option_flags
from shoal.cluster.control.start import started_head
from shoal.engine.load import download_model
from shoal.jobs.formats.reading import describe_reading
from shoal.jobs.job import Job, model_identity, open_file_job
from shoal.jobs.progress_bar import show_progress
from shoal.jobs.run import run_job
from shoal.jobs.summary import ColumnReader, column_reader
from shoal.options import COMMAND_FLAGS, ClusterOptions, JobOptions, LoadOptions, ModelOptions
from shoal.options.sampling import Sampling, changed_sampling
from shoal.service.call import Service
from shoal.service.callers import Caller
from shoal.service.registry import Registry

_SOME_FAILED, _INTERRUPTED = 3, 130


@with_option_flags
def batch(
    job_options: Annotated[JobOptions, Flags()],
    sampling: Annotated[Sampling, Flags()],
    model_options: Annotated[ModelOptions, Flags()],
    cluster: Annotated[ClusterOptions, Flags()],
    model: ModelArgument,
    input: Annotated[Path, Argument(help="OpenAI's batch JSONL, JSONL records, CSV, TSV, xlsx, Parquet or text.")],
    output: Annotated[Path, Option("--output", "-o", help="A .csv, .tsv, .xlsx or .parquet table, or else JSONL.")],
    truth_column: Annotated[
        str | None, Option(metavar="NAME", help="With --choices, known answers to measure the accuracy against.")
    ] = None,
    host: Annotated[str | None, Option(help="With --cluster, the address to join on.  [default: 127.0.0.1]")] = None,
) -> None:
    """Answer every row of a file. After any interruption, the same command finishes the job.

    The exit status is 0 if every row succeeded, 3 if some failed, and 1 if the job could not run to its end.

    \b
    shoal batch model.gguf reviews.csv -o labelled.csv --template "Classify: {review}" --json-schema label.json
    shoal batch model.gguf reviews.csv -o labelled.csv --template "Review: {review}" --choices good,bad --limit 20
    shoal batch model.gguf requests.jsonl -o results.jsonl
    """
    options = LoadOptions.taken_from(model_options)
    adapter = only_adapter(options, "batch")
    cluster.check_cluster()
    if host and not cluster.cluster:
        raise RequestError("--host applies to a cluster; add --cluster, or leave it out")
    if truth_column is not None and not job_options.choices:
        raise RequestError("--truth-column checks the labels of --choices; add those, or leave it out")
    job_options = job_options.replace(
        # Only a question about a picture or a document may have no {column}.
        template=prompt_or_file("template", job_options.template, may_be_prose=job_options.has_files),
        system=prompt_or_file("system", job_options.system),
        sampling=changed_sampling(sampling),
    )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with open_file_job(input, output, job_options) as job, ExitStack() as stack:
            if not job_options.retry_failed:  # before any download; a retry reads its input again later
                _show_reading(job)
                _known_answers(job, truth_column)
            files = download_model(model, ModelFiles.find(model), options, on_cluster=cluster.cluster)
            registry = stack.enter_context(closing(Registry([model], options)))
            name = adapter or registry.served[0]
            updates = run_job(
                job, Service(registry), name, Caller(), COMMAND_FLAGS, identity=partial(model_identity, files.path)
            )
            next(updates)  # it has checked the model, and has not loaded it
            if job_options.retry_failed:
                _show_reading(job)
            truth, counts = _known_answers(job, truth_column), job.counts()
            if done := counts.total - counts.pending:
                print(f"{done:,} of {counts.total:,} rows are done already", file=sys.stderr)
            if counts.pending and cluster.cluster:
                registry.cluster = stack.enter_context(
                    started_head(cluster, host or "127.0.0.1", options, load_only=True)
                )
            tune_interpreter()
            with closing(updates):
                show_progress(job, updates)
            report(job, output, truth)
            if job.store.counts().failed:
                raise Exit(_SOME_FAILED)
    except KeyboardInterrupt:
        print("stopped; run the same command to resume", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None


def _known_answers(job: Job, column: str | None) -> ColumnReader | None:
    return None if column is None else column_reader(job.store.metadata(), column, "--truth-column")


def _show_reading(job: Job) -> None:
    if reading := describe_reading(job.store.metadata()):
        print(reading, file=sys.stderr)
