"""Lists the models on this machine, from their headers."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from shoal._errors import ShoalError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.gguf_file import find_mmproj
from shoal.checkpoints.locate import downloaded_models, open_checkpoint
from shoal.checkpoints.remote import hub
from shoal.checkpoints.remote.hub_client import hub_location, is_in_cache
from shoal.models.build import build_model
from shoal.models.spec import Model, ModelSpec


def format_parameters(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"


@dataclass(frozen=True)
class ModelCard:
    """A summary of a model, from its headers."""

    spec: ModelSpec
    container: str  # safetensors or gguf
    format: str  # of most weights
    parameters: int
    size: int  # bytes of weights
    modified: float

    @property
    def parameter_size(self) -> str:
        return format_parameters(self.parameters)

    @staticmethod
    def of(model: Model, checkpoint: Checkpoint) -> "ModelCard":
        weights: Counter[str] = Counter()
        for tensor in model.tensors():
            weights[tensor.format] += tensor.rows * tensor.columns
        format, modified = weights.most_common(1)[0][0], checkpoint.path.stat().st_mtime
        return ModelCard(model.spec, checkpoint.kind, format, model.parameters, model.size, modified)


def describe_model(path: Path) -> ModelCard:
    """Describe a checkpoint as it is stored, before any quantisation. Raises if Shoal can't run it."""
    return _describe(path, _version(path))


@lru_cache(maxsize=256)
def _describe(path: Path, _key: Hashable) -> ModelCard:
    checkpoint = open_checkpoint(path)
    return ModelCard.of(build_model(checkpoint, "none"), checkpoint)


def downloaded_cards() -> dict[str, ModelCard]:
    """The models in the hub's cache and Ollama's store that Shoal can run."""
    cards = {}
    for name, path in downloaded_models().items():
        with suppress(OSError):
            if card := _card_if_runnable(path, _version(path)):
                cards[name] = card
    return cards


@lru_cache(maxsize=1024)
def _card_if_runnable(path: Path, _key: Hashable) -> ModelCard | None:
    """Caches a refusal too, since clients list the models often and a header takes up to a second to read."""
    try:
        return describe_model(path)
    except ShoalError:
        return None


def _version(path: Path) -> Hashable:
    """Changes when any of the model's files is rewritten, or it gains or loses an mmproj file."""
    files = sorted(path.iterdir()) if path.is_dir() else hub.model_files(path)
    statuses = [path.stat(), *(file.stat() for file in files if file.is_file())]
    return *((status.st_size, status.st_mtime_ns) for status in statuses), find_mmproj(path)


def hub_file(path: Path) -> str | None:
    """A cached model's repository and file, which are the same for all its names, such as NAME and NAME:Q8_0."""
    return "/".join(hub_location(path)[::2]) if is_in_cache(path) else None
