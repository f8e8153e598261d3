"""The PyTorch back end runs every model. Weights stay quantised where Triton runs, and are floats elsewhere."""

from shoal.backends.common.weight_formats import float_bytes, per_head_matrices, representable
from shoal.backends.runtime import Capabilities, Requirements
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model

CAPABILITIES = Capabilities()

# The formats of the Triton matmul, and their bits for each weight, including the scales
TRITON_BITS = {"Q4_0": 4.5, "Q4_K": 4.625, "Q6_K": 6.5625, "Q8_0": 8.5, "MXFP4": 4.25}


def requirements(model: Model, device: str, *, has_kernels: bool = True) -> Requirements:
    width, is_cpu, as_floats = float_bytes(device), device == "cpu", per_head_matrices(model)

    def held_bytes(tensor: Tensor) -> int:
        # Per-layer embeddings can be half of a model. They stay in the host's memory, in their stored format.
        if model.layer_embeddings and tensor is model.layer_embeddings.table:
            return tensor.size if is_cpu else 0
        bits: float = 8 * width
        if has_kernels and not is_cpu and tensor not in as_floats:
            bits = TRITON_BITS.get(representable(tensor, TRITON_BITS).format, bits)
        return int(tensor.rows * tensor.columns * bits) // 8

    weights = sum(map(held_bytes, model.tensors()))
    return Requirements(weights, kv_scale=width // 2, refusal=CAPABILITIES.refusal(model, "torch"))
