"""What a back end says of a model before any weight is read.

Each back end's `prepare` module imports no runtime, so a cluster's head can ask it on behalf of any node.
"""

from dataclasses import dataclass

from shoal.models.spec import Model


@dataclass(frozen=True)
class Preparation:
    weights: int  # bytes
    kv_scale: int = 1  # the KV's size over that of a float16 one
    page_size: int | None = None  # None takes any
    frees_windows: bool = True  # False if it reads the pages before a window too
    refusal: str | None = None  # why this back end can't run the model


def cpu_only_refusal(model: Model, backend: str) -> str | None:
    """For the options that only the CPU back end has."""
    if model.adapters:
        return f"the {backend} back end has no LoRA adapters"
    is_quantised = any(layer.heads and layer.heads.kv_type != "f16" for layer in model.layers)
    return f"the {backend} back end has no --kv-type q8_0" if is_quantised else None


def float_bytes(device: str) -> int:
    """Runtimes compute in 32 bits on a CPU, and in 16 on any other device."""
    return 4 if device.lower() == "cpu" else 2
