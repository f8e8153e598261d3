"""The PyTorch back end runs every model with one residual stream. Weights stay quantised only where Triton runs."""

from dataclasses import replace

from shoal.backends.common.weight_formats import float_bytes
from shoal.backends.packing import formats
from shoal.backends.packing.formats import BLOCK, blocks_in
from shoal.backends.runtime import Capabilities, Requirements
from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model, parts_in, tensors_in

CAPABILITIES = Capabilities(adapters=True, host_experts=True)
TRITON_CAPABILITIES = replace(CAPABILITIES, disk_cache=True, copies_host_experts=True)


def requirements(model: Model, device: str, *, has_kernels: bool | None = None) -> Requirements:
    """By default, Triton's kernels run on any device but the CPU."""
    width, is_cpu = float_bytes(device), device == "cpu"
    has_kernels = not is_cpu if has_kernels is None else has_kernels
    updates = set(tensors_in(tuple(parts_in(model, LowRank)))) if model.adapters else set()

    def held_bytes(tensor: Tensor) -> int:
        # Per-layer embeddings can be half of a model. They stay in the host's memory, in their stored format.
        if tensor is model.layer_table:
            return tensor.size if is_cpu else 0
        if not has_kernels:
            return tensor.rows * tensor.columns * width
        if tensor in updates:
            return 4 * BLOCK**2 * blocks_in(tensor.rows) * blocks_in(tensor.columns)
        return formats.held_bytes(tensor)

    # Without the kernels, decoding sequences keep a second copy of their KV.
    kv_scale, weights = width // 2 if has_kernels else width, sum(map(held_bytes, model.tensors()))
    return Requirements(weights, held_bytes, kv_scale=kv_scale, refusal=CAPABILITIES.refusal(model, "torch"))
