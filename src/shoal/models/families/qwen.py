"""Qwen2, Qwen3 and Qwen3's mixture of experts."""

from functools import partial

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import read_experts, read_mlp
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.parts import Experts, TopKRouting
from shoal.models.spec import Layer, Model


def _dense(builder: ModelBuilder, *, norms: bool) -> Model:
    config = builder.config

    def layer(scope: Scope) -> Layer:
        is_late = scope.index >= config.count("max_window_layers", 28, least=0)
        windowed = is_windowed(scope, is_late and bool(config.get("use_sliding_window")))
        heads = read_heads(scope, windowed=windowed, norms=norms)
        return pre_norm_layer(scope, read_attention(scope, heads), read_mlp(scope))

    return builder.model(layer)


def _sparse(builder: ModelBuilder) -> Model:
    def layer(scope: Scope) -> Layer:
        heads = read_heads(scope, windowed=is_windowed(scope, bool(scope.config.get("use_sliding_window"))), norms=True)
        return pre_norm_layer(scope, read_attention(scope, heads), routed_experts(scope) or read_mlp(scope))

    return builder.model(layer)


def routed_experts(layer: Scope) -> Experts | None:
    """A layer's router and routed experts, or None if it has a dense MLP."""
    config = layer.config
    if layer.index in config.items("mlp_only_layers") or (layer.index + 1) % config.count("decoder_sparse_step", 1):
        return None
    active, normalised = config.count("num_experts_per_tok"), bool(config.get("norm_topk_prob", True))
    count = config.count(config.either("num_experts", "num_local_experts"))
    return read_experts(layer, count, TopKRouting(active=active, normalised=normalised))


_DEFAULTS = {"max_position_embeddings": 32768}

FAMILIES = {
    "qwen2": Family(partial(_dense, norms=False), _DEFAULTS, gguf="qwen2"),
    "qwen3": Family(partial(_dense, norms=True), _DEFAULTS | {"head_dim": 128}, gguf="qwen3"),
    "qwen3_moe": Family(
        _sparse,
        _DEFAULTS | {"norm_topk_prob": False},
        gguf="qwen3moe",
        gguf_config=lambda keys, tensors: plain_gguf_config(keys, tensors) | {"norm_topk_prob": True},
    ),
}
