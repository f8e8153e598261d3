"""MiniMax M2 to M2.7: sigmoid routers, and norms over all of a layer's queries and keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shoal.models.building.attention import KEY_NORM, QUERY_NORM, read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import read_experts
from shoal.models.building.gguf_config import GGUF_SIGMOID, plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Experts, TopKRouting
from shoal.models.spec import Layer, Model


def _build(builder: ModelBuilder) -> Model:
    fixed = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
    for key, value in (fixed | {"shared_intermediate_size": 0, "sliding_window": None}).items():
        builder.config.require(key, value)
    if any(kind != 1 for kind in builder.config.items("attn_type_list")):
        raise builder.config.invalid("attn_type_list", "1, which is full attention, for each layer")
    return builder.model(_layer)


def _layer(layer: Scope) -> Layer:
    heads = read_heads(layer)
    norms = layer.norm(QUERY_NORM, heads.count * heads.size), layer.norm(KEY_NORM, heads.kv_count * heads.size)
    return pre_norm_layer(layer, replace(read_attention(layer, heads), joint_norms=norms), _experts(layer))


def _experts(layer: Scope) -> Experts:
    count, module = (
        layer.config.count("num_local_experts"),
        "block_sparse_moe" if layer.has("block_sparse_moe.gate") else "mlp",
    )
    bias = layer.tensor((f"{module}.e_score_correction_bias", "exp_probs_b.bias"), count)
    routing = TopKRouting(active=layer.config.count("num_experts_per_tok"), scoring="sigmoid", selection_bias=bias)
    return read_experts(layer, count, routing, module=module, names=("w1", "w3", "w2"))


def _usual_keys(config: CheckpointConfig) -> Mapping[str, Any]:
    if not config.get("rotary_dim") or config.get("partial_rotary_factor"):
        return {}
    return {"partial_rotary_factor": (config.count("rotary_dim") + 0.5) / config.count("head_dim")}


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    keys.require("expert_gating_func", GGUF_SIGMOID)
    return plain_gguf_config(keys, tensors)


_DEFAULTS = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}

FAMILIES = {"minimax_m2": Family(_build, _DEFAULTS, "minimax-m2", _gguf_config, usual_keys=_usual_keys)}
