"""Chooses the layers whose KV cache can have 8 bits.

A key or a query has one scale. If a few of its channels are far larger than the rest, as in Qwen2's first layer, 8 bits
leave almost nothing of the others. The weights show which layers are like that, and those keep 16 bits. So do
the layers with sparse attention, whose kernel has no other precision.
"""

from dataclasses import replace

import numpy as np

from shoal.checkpoints import blocks
from shoal.checkpoints.remote.hub_client import HubTensor
from shoal.models.parts import Attention, Linear, Norm
from shoal.models.spec import Layer, Model

_MAX_SPREAD = 16  # a head's largest channel over its median one
_SAMPLED_COLUMNS = 256


def with_8_bit_kv(model: Model) -> Model:
    """Weights that are not downloaded yet are taken to have no outliers."""
    readers = [
        (index if layer.mixer.heads.kv_layer is None else layer.mixer.heads.kv_layer, layer.mixer)
        for index, layer in enumerate(model.layers)
        if isinstance(layer.mixer, Attention)
    ]
    kept = {source for source, attention in readers if attention.index or _has_outliers(attention)}

    def changed(index: int, layer: Layer) -> Layer:
        if not isinstance(mixer := layer.mixer, Attention) or kept & {index, mixer.heads.kv_layer}:
            return layer
        return replace(layer, mixer=replace(mixer, heads=replace(mixer.heads, kv_type="q8_0")))

    return replace(model, layers=tuple(changed(index, layer) for index, layer in enumerate(model.layers)))


def _has_outliers(attention: Attention) -> bool:
    heads = attention.heads
    linears = (attention.query, heads.query_norm), (attention.key, heads.key_norm)
    return any(linear and _spread(linear, norm, heads.size) > _MAX_SPREAD for linear, norm in linears)


def _spread(linear: Linear, norm: Norm | None, head_size: int) -> float:
    """Estimates each output's size, for inputs of size 1, from its bias and the start of its row."""
    weight = linear.weight
    if any(isinstance(each, HubTensor) and not each.path.exists() for each in weight.file_tensors()):
        return 1.0
    sampled = blocks.row_bytes(weight.format, min(weight.columns, _SAMPLED_COLUMNS))
    rows = np.concatenate([chunk[:, :sampled] for _, chunk in weight.row_chunks()])
    squares = np.square(blocks.dequantise(rows, weight.format), dtype=np.float64).mean(axis=1) * weight.columns
    sizes = np.sqrt(squares + (np.square(linear.bias.dense().ravel()) if linear.bias else 0))
    sizes = (sizes * (np.abs(np.resize(norm.weight.dense(), len(sizes))) if norm else 1)).reshape(-1, head_size)
    return float((sizes.max(axis=1) / np.maximum(np.median(sizes, axis=1), 1e-30)).max())
