"""shoal pull, list and rm"""

import sys
from datetime import datetime
from typing import Annotated

from typer import Argument

from shoal._host import format_bytes
from shoal.checkpoints import hub
from shoal.checkpoints.locate import download
from shoal.engine.hosting import catalog
from shoal.engine.hosting.loading import check_anywhere

Names = Annotated[list[str], Argument(metavar="MODEL...", help="Hugging Face ids, as OWNER/NAME or OWNER/NAME:Q4_K_M.")]


def pull(models: Names) -> None:
    """Download models, or bring them up to date. Files that are already complete are not fetched again.

    \b
    shoal pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    for name in models:
        card = catalog.describe(download(name, check=check_anywhere))
        print(f"{name} is ready: {card.parameter_size} parameters, {format_bytes(card.size)}", file=sys.stderr)


def list_models() -> None:
    """List the downloaded models that Shoal can run.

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
    rows.insert(0, ("NAME", "PARAMETERS", "FORMAT", "SIZE", "MODIFIED"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def rm(models: Names) -> None:
    """Delete downloaded models from the Hugging Face cache, which other tools share.

    \b
    shoal rm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    for name in models:
        hub.remove(name)
        print(f"deleted {name}", file=sys.stderr)
