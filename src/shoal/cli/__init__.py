"""The `shoal` command."""

import errno
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from shoal._errors import ShoalError
from shoal.cli import batch, bench, doctor, join, models, ps, run, serve, show, status

app = typer.Typer(
    help="""Runs open language models for many requests at once.

    \b
    shoal run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct
    shoal batch --help
    """,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (run.run, serve.serve, batch.batch, join.join, status.status, bench.bench, models.pull, models.rm):
    app.command()(_command)
app.command()(show.show)
app.command()(ps.ps)
app.command()(doctor.doctor)
app.command("list")(models.list_models)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shoal {version('shoal')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


class _LogFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return record.message if record.levelno < logging.WARNING else f"{record.levelname.lower()}: {record.message}"


def main() -> None:
    if sys.platform == "win32":  # where output to a file or a pipe would be in a code page that lacks most characters
        for stream in sys.stdout, sys.stderr:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("shoal").setLevel(logging.INFO)
    try:
        app(prog_name="shoal")
    except (ShoalError, OSError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        message = "out of memory; use a smaller model, or raise this process's limit" if is_memory else error
        print(f"error: {message}", file=sys.stderr, flush=True)
        # Exit without joining threads, which may be in the middle of a download or a load.
        sys.stdout.flush()
        os._exit(1)
