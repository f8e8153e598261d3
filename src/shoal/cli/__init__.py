"""The `shoal` command. Each subcommand's module is imported only when it is run, so that the others start sooner."""

import errno
import gc
import json
import logging
import os
import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Annotated, TextIO

import typer

from shoal._errors import ShoalError
from shoal.cli.logs import start_logging

log = logging.getLogger(__name__)

# name: (its module and function, its line in the help)
_COMMANDS = {
    "run": ("run:run", "Answer prompts, or chat."),
    "serve": ("serve:serve", "Serve the OpenAI, Anthropic, Ollama and llama.cpp APIs."),
    "launch": ("launch:launch", "Run Codex, Claude Code or OpenCode on a model here."),
    "batch": ("batch:batch", "Answer every row of a file."),
    "join": ("join:join", "Add this machine to a cluster."),
    "status": ("monitor:status", "Draw a server's nodes and their layers."),
    "ps": ("monitor:ps", "List the models that a server has loaded."),
    "stop": ("monitor:stop", "Unload a model from your server."),
    "bench": ("bench:bench", "Measure prefill and decode speed."),
    "show": ("show:show", "Say what a model can do, and whether it fits here."),
    "check": ("check:check", "Try whether a model has loaded rightly."),
    "perplexity": ("perplexity:perplexity", "Measure how well a model predicts a text, or what quantising loses."),
    "pull": ("models:pull", "Download models, or bring them up to date."),
    "list": ("models:list_models", "List the downloaded models."),
    "rm": ("models:rm", "Delete downloaded models."),
    "doctor": ("doctor:doctor", "Describe this machine, and check its arithmetic."),
}
_HELP = """Runs open language models for many requests at once.

\b
shoal run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
shoal serve HuggingFaceTB/SmolLM2-135M-Instruct
shoal batch --help
"""


def build_app(runnable: Collection[str] = _COMMANDS) -> typer.Typer:
    """The commands that are not `runnable` are only listed in the help."""
    app = typer.Typer(
        help=_HELP,
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (target, summary) in _COMMANDS.items():
        module, _, function = target.partition(":")
        command = getattr(import_module(f"shoal.cli.{module}"), function) if name in runnable else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shoal {version('shoal')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if sys.platform == "win32":  # where output to a file or a pipe would be in a code page that lacks most characters
        for stream in sys.stdout, sys.stderr:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    start_logging()
    try:
        gc.disable()  # imports leave little garbage, and looking for it takes a sixth of their time
        words = sys.argv[1:]
        if "_SHOAL_COMPLETE" in os.environ:  # a shell passes the line that it completes in one of these
            words = (os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")).split()[1:]
        app = build_app([word for word in words if not word.startswith("-")][:1])
        gc.freeze()
        gc.enable()
        app(prog_name="shoal")
    except (ShoalError, OSError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
        log.error("%s", "out of memory; use a smaller model, or raise this process's limit" if is_memory else error)
        # Exit without joining threads, which may be in the middle of a download or a load.
        sys.stdout.flush()
        os._exit(1)


def tune_interpreter() -> None:
    """Keep the GIL and the garbage collector from delaying a model's steps."""
    # A model's thread needs the GIL between steps, and shouldn't wait 5 ms for a thread that renders a template.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # full collections would otherwise walk every imported module, and stall the streams


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_table(rows: Sequence[Sequence[str]], file: TextIO | None = None) -> None:
    """Plain columns, which a script can cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), file=file)
