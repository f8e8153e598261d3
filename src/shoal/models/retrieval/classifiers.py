"""A reranker's last layer, and which of its labels means that a document is relevant."""

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.models.metadata import Config, TensorLoader
from shoal.models.primitives import Linear
from shoal.models.readouts import Classify, PoolingMode
from shoal.models.retrieval.pooling import gguf_keys


def read_classifier(
    checkpoint: Checkpoint, tensors: TensorLoader, name: str, width: int, mode: PoolingMode
) -> tuple[Classify, Linear]:
    shape = tensors.shape(f"{name}.weight") or (1, width)
    if shape == (width,):  # as GGUF stores a single label's
        weight = tensors.take(f"{name}.weight", width).computed(np.ravel, shape=(1, width))
        return Classify(mode=mode), Linear(
            weight, tensors.take(f"{name}.bias", 1) if f"{name}.bias" in tensors else None
        )
    labels = shape[0]
    if labels not in (1, 2):
        raise CheckpointError(
            f"{checkpoint.path} is a classifier with {labels} labels; Shoal runs rerankers, with 1 or 2"
        )
    relevant = int(labels == 2 and _first_label(checkpoint) not in ("yes", "true", "relevant"))
    readout = Classify(mode=mode, relevant=relevant, irrelevant=1 - relevant if labels == 2 else None)
    return readout, tensors.linear(name, labels, width)


def _first_label(checkpoint: Checkpoint) -> str:
    if checkpoint.kind == "gguf":
        return str(next(iter(gguf_keys(checkpoint).items("classifier.output_labels")), "")).lower()
    return str(Config(checkpoint.path, checkpoint.metadata).section("id2label").get("0")).lower()
