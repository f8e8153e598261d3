"""MLX runs every model, and keeps block formats compressed."""

from shoal.backends.common import affine
from shoal.backends.common.preparation import Preparation, cpu_only_refusal, float_bytes
from shoal.checkpoints.tensor import Tensor
from shoal.models.mixers import LatentAttention
from shoal.models.spec import Model


def prepare(model: Model, device: str) -> Preparation:
    width = float_bytes(device)
    latent = [layer.mixer for layer in model.layers if isinstance(layer.mixer, LatentAttention)]
    as_floats = {tensor for mixer in latent for tensor in (mixer.key_up, mixer.value_up)}
    host_table = model.layer_embeddings and model.layer_embeddings.table

    def held_bytes(tensor: Tensor) -> int:
        if tensor in as_floats:
            return tensor.rows * tensor.columns * width
        return tensor.size if tensor is host_table or tensor.format == "MXFP4" else affine.held_bytes(tensor, width)

    return Preparation(
        sum(map(held_bytes, model.tensors())), kv_scale=width // 2, refusal=cpu_only_refusal(model, "mlx")
    )
