"""The memory that a model needs on each back end. It imports no runtime, so a head can work it out for any node."""

from dataclasses import dataclass

from shoal.backends.common import affine
from shoal.backends.common.sizing import PAGE
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.models.experts import experts_of
from shoal.models.spec import Model


@dataclass(frozen=True)
class MemoryEstimate:
    weights: int  # bytes
    kv_scale: int = 1  # the KV's size over that of a float16 one
    page_size: int | None = None  # None takes any
    frees_windows: bool = True  # False if it reads the pages before a window too
    refusal: str | None = None  # why this back end can't run the model


def estimate_memory(backend: str, device: str, model: Model) -> MemoryEstimate:
    if backend == "cpu":
        return MemoryEstimate(model.size, page_size=PAGE)
    float_bytes = 4 if device.lower() == "cpu" else 2
    if backend == "torch":
        return MemoryEstimate(model.parameters * float_bytes, float_bytes // 2)
    weights = 0
    for tensor in map(affine.representable, model.tensors()):
        values = tensor.rows * tensor.columns
        is_float = tensor.format in FLOAT_FORMATS
        weights += values * float_bytes if is_float else tensor.size + values // affine.GROUP * (2 * float_bytes - 2)
    if backend == "mlx":
        return MemoryEstimate(weights, float_bytes // 2)
    refusal = None
    if any(experts_of(layer.mlp) for layer in model.layers):
        refusal = f"the openvino back end can't run {model.spec.architecture}'s mixture of experts; use --backend cpu"
    # OpenVINO keeps the graph's weights beside its own rearranged copy.
    is_paged = model.spec.causal and not device.startswith("NPU")
    return MemoryEstimate(2 * weights, 1, (32 if device == "CPU" else PAGE) if is_paged else None, False, refusal)
