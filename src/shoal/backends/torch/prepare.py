"""PyTorch runs every model, and holds the weights as floats."""

from shoal.backends.common.preparation import Preparation, cpu_only_refusal, float_bytes
from shoal.models.spec import Model


def prepare(model: Model, device: str) -> Preparation:
    width = float_bytes(device)
    weights = model.parameters * width
    if model.layer_embeddings:  # this table, up to half of a model, stays on the host as it is stored
        table = model.layer_embeddings.table
        weights += table.size * (device == "cpu") - table.rows * table.columns * width
    return Preparation(weights, kv_scale=width // 2, refusal=cpu_only_refusal(model, "torch"))
