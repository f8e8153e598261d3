"""From a checkpoint to a model."""

from collections.abc import Callable
from typing import Literal

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import Tensor
from shoal.models import llama
from shoal.models.spec import Model

Quant = Literal["q8_0", "q4_0", "none"]

FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {"llama": llama.build}


def build_model(checkpoint: Checkpoint, quant: Quant | None = None) -> Model:
    """Check a checkpoint against its family. Safetensors become Q8_0 unless `quant` says otherwise."""
    architecture = checkpoint.metadata.get("general.architecture" if checkpoint.kind == "gguf" else "model_type")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.path} has the architecture {architecture!r:.80}, which Shoal can't run; "
            f"it supports {', '.join(FAMILIES)}"
        )
    model = FAMILIES[architecture](checkpoint)
    if checkpoint.kind == "gguf" and quant not in (None, "none"):
        raise CheckpointError(f"--quant applies to safetensors, and {checkpoint.path} is a GGUF file; leave it out")
    if checkpoint.kind == "gguf" or quant == "none":
        return model

    def quantise(tensor: Tensor) -> Tensor:
        if len(tensor.shape) < 2 or tensor.columns % 32:
            return tensor
        # Four bits in the head cost far more accuracy than they do anywhere else.
        return tensor.quantised("Q4_0" if quant == "q4_0" and tensor is not model.head else "Q8_0")

    return model.map(quantise)
