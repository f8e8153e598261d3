"""A running model's adapters: what a request needs of each, and changes to the set of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import Checkpoint, reading_files
from shoal.checkpoints.lora import LowRank, lora_digest, open_lora
from shoal.checkpoints.tensor import Tensor
from shoal.models.adapters import with_adapter
from shoal.models.spec import Model

_EMPTY = " "  # the name of a slot with no adapter; an adapter's own is never blank


class EmbeddingUpdate:
    """What an adapter adds to the embeddings of tokens. A token's row has the same bits among any others."""

    def __init__(self, update: LowRank | Tensor, scale: float) -> None:
        self._scale, self._b = np.float32(scale), None
        if isinstance(update, LowRank):
            self._table: np.typing.NDArray[np.floating] = np.ascontiguousarray(update.a.dense().T)
            self._b = np.ascontiguousarray(update.b.dense().T) * np.float32(update.scale)
        else:
            self._table = np.empty(update.shape, np.float16)
            for rows, chunk in update.row_chunks():
                self._table[rows] = blocks.dequantise(chunk, update.format)

    def rows(self, tokens: Sequence[int]) -> Floats:
        own = self._table[list(tokens)].astype(np.float32) * self._scale
        if self._b is None:
            return own
        total = np.zeros((len(own), self._b.shape[1]), np.float32)
        for factors, row in zip(own.T, self._b, strict=True):  # a matmul's rounding would depend on the batch
            total += factors[:, None] * row
        return total


@dataclass(frozen=True)
class LoadedAdapter:
    slot: int  # its index in `Model.adapters`
    path: Path
    digest: bytes
    embedding: EmbeddingUpdate | None

    @staticmethod
    def of(model: Model, slot: int, path: Path) -> "LoadedAdapter":
        update = model.embedding_updates[slot] if model.embedding_updates else None
        with reading_files(path):
            embedding = EmbeddingUpdate(update, model.spec.embedding_scale) if update else None
            return LoadedAdapter(slot, path, bytes.fromhex(lora_digest(path)), embedding)

    def check_unchanged(self, name: str) -> None:
        """Call this before its files are read again."""
        try:
            if lora_digest(self.path) == self.digest.hex():
                return
        except OSError:
            pass
        raise CheckpointError(
            f"the files of the adapter {name!r:.80} have changed since it was loaded; remove it first, and add it again"
        )


def with_only(model: Model, checkpoint: Checkpoint, slots: Collection[int]) -> Model:
    """Empty the model's other slots."""
    for slot, name in enumerate(model.adapters):
        if slot not in slots and name != _EMPTY:
            model = with_adapter(model, checkpoint, slot, _EMPTY, None)
    return model


def with_added(model: Model, checkpoint: Checkpoint, name: str, path: Path) -> tuple[Model, LoadedAdapter]:
    """Put an adapter in the first empty slot."""
    slot = (*model.adapters, _EMPTY).index(_EMPTY)
    model = with_adapter(model, checkpoint, slot, name, open_lora(path))
    return model, LoadedAdapter.of(model, slot, path)
