"""shoal pull, list and rm"""

import logging
import sys
from datetime import datetime
from typing import Annotated

from typer import Argument

from shoal._errors import ModelNotFoundError, OutOfMemoryError
from shoal._host import format_bytes
from shoal.catalog.damage import damaged_models
from shoal.catalog.downloads import ModelFiles
from shoal.catalog.listing import ModelCard, describe_model, downloaded_cards
from shoal.checkpoints.locate import full_name, hint
from shoal.checkpoints.ollama import store
from shoal.checkpoints.remote import hub
from shoal.cli import print_json, print_table
from shoal.cli.flags import JsonFlag, complete_model

log = logging.getLogger(__name__)

Names = Annotated[
    list[str],
    Argument(
        metavar="MODEL...", help="Hugging Face ids, as OWNER/NAME or OWNER/NAME:Q4_K_M.", autocompletion=complete_model
    ),
]


def pull(models: Names) -> None:
    """Download models, or bring them up to date. Files that are already complete are not fetched again.

    \b
    shoal pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from shoal.engine.plan import plan_load  # which `list` and `rm` don't need
    from shoal.options import LoadOptions
    from shoal.text.tokenizers.tokenizer import read_vocabulary

    for name in map(full_name, models):
        _refuse_other_name(name, "pull")
        # The CPU back end runs whatever any can. Memory stops no download, which may be for a cluster or a GPU.
        plan = plan_load(name, files := ModelFiles.newest(name), LoadOptions(backend="cpu"))
        read_vocabulary(plan.checkpoint)
        try:
            plan.check_fits()
        except OutOfMemoryError as error:
            log.warning("%s won't load on this machine alone: %s", name, error)
        card = describe_model(files.download().path)
        print(f"{name} is ready: {card.parameter_size} parameters, {format_bytes(card.size)}", file=sys.stderr)


def list_models(as_json: JsonFlag = False) -> None:
    """List the downloaded models that Shoal can run, Ollama's too.

    \b
    shoal list
    """
    cards = downloaded_cards()
    for name in damaged_models(cards):
        log.warning("%s is damaged; fetch it again with `shoal pull`, or delete it with `shoal rm`", name)
    if as_json:
        return print_json([_listed(name, card) for name, card in cards.items()])
    rows = [
        (name, card.parameter_size, card.format, format_bytes(card.size), f"{datetime.fromtimestamp(card.modified):%F}")
        for name, card in cards.items()
    ]
    if not rows:
        print("no models are downloaded; fetch one with `shoal pull`", file=sys.stderr)
        return
    print_table([("NAME", "PARAMETERS", "FORMAT", "SIZE", "MODIFIED"), *rows])


def _listed(name: str, card: ModelCard) -> dict[str, object]:
    facts = {"name": name, "family": card.spec.architecture, "parameters": card.parameters, "format": card.format}
    modified = datetime.fromtimestamp(card.modified).astimezone().isoformat(timespec="seconds")
    return facts | {"size": card.size, "context": card.spec.context, "modified": modified}


def rm(models: Names) -> None:
    """Delete downloaded models from the Hugging Face cache, which other tools share.

    \b
    shoal rm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    for name in map(full_name, models):
        _refuse_other_name(name, "rm")
        hub.remove(name)
        print(f"deleted {name}", file=sys.stderr)


def _refuse_other_name(name: str, command: str) -> None:
    if not hub.MODEL_ID.fullmatch(name) and (store.find(name) or ("/" not in name and ":" in name)):
        raise ModelNotFoundError(
            f"{name!r} is an Ollama model. Shoal doesn't change Ollama's store; use `ollama {command}`"
        )
    if "/" not in name and (question := hint(name)):
        raise ModelNotFoundError(f"no downloaded model is named {name!r}; {question}")
