"""shoal batch"""

import json
import signal
import sys
from contextlib import closing, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from shoal._errors import RequestError, first_line
from shoal.checkpoints.locate import locate
from shoal.cli import flags
from shoal.cli.flag_groups import with_flag_groups
from shoal.cli.process import tune_interpreter
from shoal.cluster.control.start import ClusterOptions, started_head
from shoal.engine.hosting.adapter_loading import only_adapter
from shoal.engine.hosting.loading import LoadOptions, check_anywhere, check_locally
from shoal.engine.hosting.registry import Registry
from shoal.engine.requests.options import Sampling
from shoal.jobs.file_job import FileJob, open_job
from shoal.jobs.formats.outputs import error_message
from shoal.jobs.identity import model_identity
from shoal.jobs.request_body import JobSettings
from shoal.text.constraints.grammar import Constraint

_SOME_FAILED, _INTERRUPTED = 3, 130


@with_flag_groups(sampling=flags.sampling, options=flags.loading, cluster=flags.cluster)
def batch(
    sampling: Sampling,
    options: LoadOptions,
    cluster: ClusterOptions | None,
    model: flags.Model,
    input: Annotated[Path, Argument(help="OpenAI's batch JSONL, JSONL records, CSV, TSV, xlsx or lines of text.")],
    output: Annotated[Path, Option("--output", "-o", help="A .csv, .tsv or .xlsx table; any other name is JSONL.")],
    template: Annotated[str | None, Option(help="The prompt, with {column} for a value; or a file of it.")] = None,
    system: Annotated[str | None, Option(help="A system message for every row.")] = None,
    json_schema: Annotated[str | None, Option(help="A JSON schema for every answer, or a file of it.")] = None,
    host: Annotated[str | None, Option(help="With --cluster, the address to join on.  [default: 127.0.0.1]")] = None,
) -> None:
    """Answer every row of a file. After any interruption, the same command finishes the job.

    The exit status is 0 if every row succeeded, 3 if some failed, and 1 if the job could not run to its end.

    \b
    shoal batch model.gguf reviews.csv -o labelled.csv --template "Classify: {review}" --json-schema label.json
    shoal batch model.gguf requests.jsonl -o results.jsonl
    """
    only_adapter(options.adapters, "batch")
    if host and not cluster:
        raise RequestError("--host applies to a cluster; add --cluster, or leave it out")
    settings = JobSettings(
        system, None if json_schema is None else _read_schema(json_schema), _sampling_overrides(sampling)
    )
    if template is not None and "{" not in template and Path(template).suffix:
        template = flags.text_or_file(template, "--template").replace("\r\n", "\n").removesuffix("\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with open_job(input, output, template, settings) as job:
            check = partial(check_anywhere, quant=options.quant) if cluster else check_locally(model, options)
            job.check_model(model_identity(locate(model, weights=not cluster, check=check), options))
            counts = job.store.counts()
            if done := counts.completed + counts.failed:
                print(f"{done:,} of {counts.total:,} rows are done already", file=sys.stderr)
            if done < counts.total:
                with (
                    closing(Registry([model], options)) as registry,
                    started_head(cluster, host or "127.0.0.1", options, load_only=True)
                    if cluster
                    else nullcontext() as registry.cluster,
                ):
                    _run(job, registry, settings)
            job.write()
            _report(job, output)
    except KeyboardInterrupt:
        print("stopped; run the same command to resume", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None


def _run(job: FileJob, registry: Registry, settings: JobSettings) -> None:
    with closing(registry.lease(next(iter(registry.adapters), registry.served[0]))) as lease:
        # Imported here so that the other commands start sooner, and while the model loads.
        from shoal.api.in_process import without_server
        from shoal.cli.progress import show_progress

        runner = lease.runner
        runner.loaded.result()
        if settings.json_schema is not None:  # compile it now, since a bad schema would fail every row
            runner.model.grammars.compile(Constraint.from_schema(settings.json_schema, "--json-schema"))
        with without_server(registry) as sender, closing(job.run(sender, lease.name)) as groups:
            tune_interpreter()
            show_progress(groups, job.store.counts(), runner.stats)


def _report(job: FileJob, output: Path) -> None:
    counts = job.store.counts()
    print(f"wrote {output}: {counts.completed:,} rows succeeded, {counts.failed:,} failed", file=sys.stderr)
    if counts.failed:
        first = next(filter(None, map(error_message, job.store.results())))
        print(f"the first error is on {''.join(filter(str.isprintable, first))}", file=sys.stderr)
        raise Exit(_SOME_FAILED)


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


def _sampling_overrides(sampling: Sampling) -> dict[str, Any]:
    values = {each.name: getattr(sampling, each.name) for each in fields(sampling)}
    overrides = {name: value for name, value in values.items() if value != getattr(Sampling(), name)}
    if overrides.get("seed") == -1:  # the API takes -1 to mean a random seed, so send the same 64 bits unsigned
        overrides["seed"] = 2**64 - 1
    return overrides | ({"stop": list(sampling.stop)} if sampling.stop else {})
