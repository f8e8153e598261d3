"""The MLX back end runs every model with one residual stream, and keeps quantised weights compressed."""

from shoal.backends.common.weight_formats import affine_bytes, float_bytes, per_head_matrices
from shoal.backends.runtime import Capabilities, Requirements
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model

CAPABILITIES = Capabilities(thread_count=False, adapters=True)


def requirements(model: Model, device: str) -> Requirements:
    width, as_floats = float_bytes(device), per_head_matrices(model)

    def held_bytes(tensor: Tensor) -> int:
        if tensor in as_floats:
            return tensor.rows * tensor.columns * width
        return (
            tensor.size
            if tensor is model.layer_table or tensor.format == "MXFP4"
            else affine_bytes(tensor, device, any_bits=True)
        )

    weights = sum(map(held_bytes, model.tensors()))
    # Decoding sequences keep a second copy of their KV.
    return Requirements(weights, held_bytes, kv_scale=width, refusal=CAPABILITIES.refusal(model, "mlx"))
