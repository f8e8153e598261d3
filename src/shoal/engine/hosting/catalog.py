"""What can be said of a model without loading its weights."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from shoal._errors import ShoalError
from shoal.checkpoints import hub
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.models.spec import Model, ModelSpec


@dataclass(frozen=True)
class ModelCard:
    spec: ModelSpec
    container: str  # safetensors or gguf
    format: str  # of most weights
    parameters: int
    size: int  # bytes of weights
    modified: float

    @property
    def parameter_size(self) -> str:
        return f"{self.parameters / 1e9:.1f}B" if self.parameters >= 1e9 else f"{self.parameters / 1e6:.0f}M"

    @staticmethod
    def of(model: Model, checkpoint: Checkpoint) -> "ModelCard":
        weights: Counter[str] = Counter()
        for tensor in model.tensors():
            weights[tensor.format] += tensor.rows * tensor.columns
        format, modified = weights.most_common(1)[0][0], checkpoint.path.stat().st_mtime
        return ModelCard(model.spec, checkpoint.kind, format, model.parameters, model.size, modified)


def describe(path: Path) -> ModelCard:
    """A checkpoint as it is stored. Raises if Shoal can't run it."""
    return _describe(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=256)
def _describe(path: Path, _modified: int) -> ModelCard:
    checkpoint = open_checkpoint(path)
    return ModelCard.of(build_model(checkpoint, "none"), checkpoint)


def downloaded() -> dict[str, ModelCard]:
    """The models in the hub's cache that Shoal can run. Other tools keep theirs there too."""
    cards = {}
    for name, path in hub.cached_models().items():
        try:
            cards[name] = describe(path)
        except (ShoalError, OSError):
            continue
    return cards
