"""A model's metadata, read without loading its weights."""

from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shoal._errors import ShoalError
from shoal.checkpoints import mmproj
from shoal.checkpoints.locate import downloaded_models, open_checkpoint
from shoal.engine.loaded_model import ModelCard
from shoal.models.build import build_model


def describe(path: Path) -> ModelCard:
    """A checkpoint as it is stored. Raises if Shoal can't run it."""
    return _describe(path, _version(path))


@lru_cache(maxsize=256)
def _describe(path: Path, _key: Hashable) -> ModelCard:
    checkpoint = open_checkpoint(path)
    return ModelCard.of(build_model(checkpoint, "none"), checkpoint)


def downloaded() -> dict[str, ModelCard]:
    """The models in the hub's cache and Ollama's store that Shoal can run."""
    cards = {}
    for name, path in downloaded_models().items():
        with suppress(OSError):
            if card := _card_if_runnable(path, _version(path)):
                cards[name] = card
    return cards


@lru_cache(maxsize=1024)
def _card_if_runnable(path: Path, _key: Hashable) -> ModelCard | None:
    """A refusal is remembered too, since clients list the models often and a header takes up to a second to read."""
    try:
        return describe(path)
    except ShoalError:
        return None


def _version(path: Path) -> Hashable:
    """Changes when the model is rewritten, or gains or loses an mmproj file."""
    return path.stat().st_mtime_ns, mmproj.find(path)
