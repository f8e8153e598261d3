"""PyTorch runs every model. Weights stay quantised where Triton's kernels run, and are floats elsewhere."""

from shoal.backends.common.preparation import Preparation, cpu_only_refusal, float_bytes
from shoal.backends.torch.formats import BITS, representable
from shoal.checkpoints.tensor import Tensor
from shoal.models.mixers import LatentAttention
from shoal.models.spec import Model


def prepare(model: Model, device: str, *, has_kernels: bool = True) -> Preparation:
    width, is_cpu = float_bytes(device), device == "cpu"
    latent = (layer.mixer for layer in model.layers if isinstance(layer.mixer, LatentAttention))
    always_floats = {tensor for mixer in latent for tensor in (mixer.key_up, mixer.value_up)}

    def held_bytes(tensor: Tensor) -> int:
        if model.layer_embeddings and tensor is model.layer_embeddings.table:  # up to half of a model
            return tensor.size * is_cpu  # it stays on the host, as it is stored
        formats = BITS if has_kernels and not is_cpu and tensor not in always_floats else {}
        return int(tensor.rows * tensor.columns * formats.get(representable(tensor).format, 8 * width)) // 8

    weights = sum(map(held_bytes, model.tensors()))
    return Preparation(weights, kv_scale=width // 2, refusal=cpu_only_refusal(model, "torch"))
