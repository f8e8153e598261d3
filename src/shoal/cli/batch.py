"""shoal batch"""

import csv
import json
import signal
import sys
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from shoal._errors import RequestError, first_line
from shoal.checkpoints.locate import locate
from shoal.cli import flags
from shoal.cli.batch_report import report
from shoal.cli.flag_groups import with_flag_groups
from shoal.cli.process import tune_interpreter
from shoal.cluster.control.start import ClusterOptions, started_head
from shoal.engine.hosting.adapter_loading import only_adapter
from shoal.engine.hosting.loading import LoadOptions, check_anywhere, check_locally
from shoal.engine.hosting.registry import Registry
from shoal.engine.requests.options import Sampling
from shoal.jobs.file_job import FileJob, open_job
from shoal.jobs.formats.inputs import ReadOptions
from shoal.jobs.identity import model_identity
from shoal.jobs.request_body import JobSettings, sampling_overrides
from shoal.jobs.summary import ColumnReader, column_reader

_SOME_FAILED, _INTERRUPTED = 3, 130


@with_flag_groups(sampling=flags.sampling, options=flags.loading, cluster=flags.cluster)
def batch(
    sampling: Sampling,
    options: LoadOptions,
    cluster: ClusterOptions | None,
    model: flags.Model,
    input: Annotated[Path, Argument(help="OpenAI's batch JSONL, JSONL records, CSV, TSV, xlsx, Parquet or text.")],
    output: Annotated[Path, Option("--output", "-o", help="A .csv, .tsv, .xlsx or .parquet table, or else JSONL.")],
    template: Annotated[str | None, Option(help="The prompt, with {column} for a value; or a file of it.")] = None,
    system: Annotated[str | None, Option(help="A system message for every row.")] = None,
    json_schema: Annotated[str | None, Option(help="A JSON schema for every answer, or a file of it.")] = None,
    choices: Annotated[
        str | None, Option(metavar="A,B,C", help="Label each row with the likeliest of these, and its confidence.")
    ] = None,
    truth_column: Annotated[
        str | None, Option(metavar="NAME", help="With --choices, known answers to measure the accuracy against.")
    ] = None,
    image_column: Annotated[
        str | None, Option(metavar="NAME", help="A column of pictures' paths, relative to the input file.")
    ] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet to read.")] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="A trial: answer the first N rows, show them, and time them.")
    ] = None,
    restart: Annotated[
        bool, Option("--restart", help="Start again after a change, as of the prompt. The earlier answers are kept.")
    ] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Run the failed rows again. They, --max-tokens and --ctx-size may change.")
    ] = False,
    host: Annotated[str | None, Option(help="With --cluster, the address to join on.  [default: 127.0.0.1]")] = None,
) -> None:
    """Answer every row of a file. After any interruption, the same command finishes the job.

    The exit status is 0 if every row succeeded, 3 if some failed, and 1 if the job could not run to its end.

    \b
    shoal batch model.gguf reviews.csv -o labelled.csv --template "Classify: {review}" --json-schema label.json
    shoal batch model.gguf reviews.csv -o labelled.csv --template "Review: {review}" --choices good,bad --limit 20
    shoal batch model.gguf requests.jsonl -o results.jsonl
    """
    only_adapter(options.adapters, "batch")
    if host and not cluster:
        raise RequestError("--host applies to a cluster; add --cluster, or leave it out")
    if truth_column is not None and choices is None:
        raise RequestError("--truth-column checks the labels of --choices; add those, or leave it out")
    settings = JobSettings(
        system,
        None if json_schema is None else _read_schema(json_schema),
        sampling_overrides(sampling),
        () if choices is None else _read_choices(choices),
    )
    if template is not None and _names_a_file(template, has_pictures=image_column is not None):
        template = flags.text_or_file(template, "--template").replace("\r\n", "\n").removesuffix("\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with open_job(
            input,
            output,
            template,
            settings,
            reading=ReadOptions(sheet, image_column),
            restart=restart,
            retry_failed=retry_failed,
        ) as job:
            if not retry_failed:  # before any download; a retry's input may have new columns
                _known_answers(job, truth_column)
            check = partial(check_anywhere, quant=options.quant) if cluster else check_locally(model, options)
            job.check_model(model_identity(locate(model, weights=not cluster, check=check), options))
            truth = _known_answers(job, truth_column)
            counts = job.counts(limit)
            if done := counts.completed + counts.failed:
                print(f"{done:,} of {counts.total:,} rows are done already", file=sys.stderr)
            if counts.pending:
                with (
                    closing(Registry([model], options)) as registry,
                    started_head(cluster, host or "127.0.0.1", options, load_only=True)
                    if cluster
                    else nullcontext() as registry.cluster,
                ):
                    _run(job, registry, limit)
            job.write()
            report(job, output, limit, truth)
            if job.store.counts().failed:
                raise Exit(_SOME_FAILED)
    except KeyboardInterrupt:
        print("stopped; run the same command to resume", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None


def _run(job: FileJob, registry: Registry, limit: int | None) -> None:
    with closing(registry.lease(next(iter(registry.adapters), registry.served[0]))) as lease:
        # Imported here so that the other commands start sooner, and while the model loads.
        from shoal.api.in_process import without_server
        from shoal.jobs.progress import show_progress

        runner = lease.runner
        runner.loaded.result()
        job.prepare(runner.model)
        with without_server(registry) as sender, closing(job.run(sender, lease.name, limit)) as groups:
            tune_interpreter()
            show_progress(groups, job.counts(limit), runner.stats)


def _known_answers(job: FileJob, column: str | None) -> ColumnReader | None:
    return None if column is None else column_reader(job.store.metadata(), column, "--truth-column")


def _names_a_file(template: str, *, has_pictures: bool) -> bool:
    """Only a question about a picture may have no {column}, and its full stops are no file's suffix."""
    if "{" in template or not Path(template).suffix:
        return False
    with suppress(OSError, RuntimeError):  # too long for a name, or an unknown ~user
        return not has_pictures or " " not in template or Path(template).expanduser().is_file()
    return False


def _read_schema(value: str) -> dict[str, Any]:
    text = flags.text_or_file(value, "--json-schema")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"--json-schema is not JSON ({first_line(error)}); give a schema, or a file of one"
        ) from None
    if not isinstance(schema, dict):
        raise RequestError('--json-schema must be an object, such as {"type": "object", "properties": ...}')
    return schema


def _read_choices(value: str) -> list[str]:
    """As a line of CSV, so a label in quotes may have a comma."""
    try:
        return [label.strip() for label in next(csv.reader([value], skipinitialspace=True)) or [""]]
    except csv.Error:
        raise RequestError("--choices must be one line, with commas between its labels, as in yes,no") from None
