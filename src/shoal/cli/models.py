"""shoal pull, list and rm"""

import logging
import sys
from datetime import datetime
from functools import partial
from typing import Annotated

from typer import Argument

from shoal._errors import ModelNotFoundError, OutOfMemoryError
from shoal._host import format_bytes
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.locate import download
from shoal.checkpoints.ollama import store
from shoal.checkpoints.remote import hub
from shoal.cli.table import print_table
from shoal.engine.hosting import catalog
from shoal.engine.hosting.loading import LoadOptions, check_locally

log = logging.getLogger(__name__)

Names = Annotated[list[str], Argument(metavar="MODEL...", help="Hugging Face ids, as OWNER/NAME or OWNER/NAME:Q4_K_M.")]


def pull(models: Names) -> None:
    """Download models, or bring them up to date. Files that are already complete are not fetched again.

    \b
    shoal pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    for name in models:
        _refuse_ollamas(name, "pull")
        card = catalog.describe(download(name, check=partial(_check, name)))
        print(f"{name} is ready: {card.parameter_size} parameters, {format_bytes(card.size)}", file=sys.stderr)


def list_models() -> None:
    """List the downloaded models that Shoal can run, Ollama's too.

    \b
    shoal list
    """
    rows = [
        (name, card.parameter_size, card.format, format_bytes(card.size), f"{datetime.fromtimestamp(card.modified):%F}")
        for name, card in catalog.downloaded().items()
    ]
    if not rows:
        print("no models are downloaded; fetch one with `shoal pull`", file=sys.stderr)
        return
    print_table([("NAME", "PARAMETERS", "FORMAT", "SIZE", "MODIFIED"), *rows])


def rm(models: Names) -> None:
    """Delete downloaded models from the Hugging Face cache, which other tools share.

    \b
    shoal rm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    for name in models:
        _refuse_ollamas(name, "rm")
        hub.remove(name)
        print(f"deleted {name}", file=sys.stderr)


def _check(name: str, checkpoint: Checkpoint) -> None:
    """The CPU back end runs whatever any can. Memory stops no download, which may be for a cluster or a GPU."""
    try:
        check_locally(name, LoadOptions(backend="cpu"))(checkpoint)
    except OutOfMemoryError as error:
        log.warning("%s won't load on this machine alone: %s", name, error)


def _refuse_ollamas(name: str, command: str) -> None:
    if not hub.MODEL_ID.fullmatch(name) and (store.find(name) or ("/" not in name and ":" in name)):
        raise ModelNotFoundError(
            f"{name!r} is a name of Ollama's, whose store Shoal only reads; use `ollama {command}`"
        )
