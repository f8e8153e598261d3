"""Laguna: sigmoid routers, a softplus gate on attention, and a number of heads for each layer."""

from dataclasses import replace
from typing import Any

from shoal.models.building.attention import is_windowed, read_attention, read_heads, with_gate
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import read_experts, read_mlp, shared_names
from shoal.models.building.gguf_config import GGUF_SIGMOID, gguf_config, layer_values, window_rope, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.families.deepseek import is_sparse
from shoal.models.parts import Experts, TopKRouting
from shoal.models.spec import Layer, Model


def _build(builder: ModelBuilder) -> Model:
    config, key = builder.config, "num_attention_heads_per_layer"
    config.require("moe_apply_router_weight_on_input", False)
    counts = config.items(key) or [config.count("num_attention_heads")] * config.count("num_hidden_layers")
    if len(counts) != config.count("num_hidden_layers") or not all(type(each) is int and each > 0 for each in counts):
        raise config.invalid(key, "a count for each layer")

    def layer(scope: Scope) -> Layer:
        heads = read_heads(scope, windowed=is_windowed(scope, False), norms=True, count=counts[scope.index])
        mixer = with_gate(scope, read_attention(scope, heads), "self_attn.g_proj", "softplus")
        return pre_norm_layer(scope, mixer, _experts(scope) if is_sparse(scope) else read_mlp(scope))

    return builder.model(layer)


def _experts(layer: Scope) -> Experts:
    config, count = layer.config, layer.config.count(layer.config.either("num_local_experts", "num_experts"))
    owner = "gate" if layer.shape("mlp.gate.e_score_correction_bias") else "experts"
    routing = TopKRouting(
        active=config.count("num_experts_per_tok"),
        scoring="sigmoid",
        normalised=bool(config.get("norm_topk_prob", True)),
        selection_bias=layer.tensor((f"mlp.{owner}.e_score_correction_bias", "exp_probs_b.bias"), count),
        scale=config.number("moe_routed_scaling_factor", 1.0),
    )
    names = shared_names("mlp.shared_experts" if layer.has("mlp.shared_experts.up_proj") else "mlp.shared_expert")
    shared = read_mlp(layer, config.count("shared_expert_intermediate_size"), names)
    cap = config.number("moe_router_logit_softcapping") if config.get("moe_router_logit_softcapping") else None
    return replace(read_experts(layer, count, routing), shared=shared, router_cap=cap)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    keys.require("expert_gating_func", GGUF_SIGMOID, 0)
    config = gguf_config(keys, tensors)
    shared = keys.count("expert_shared_count", 1) * config.get("moe_intermediate_size", 1)
    return (config | window_rope(keys, config["head_dim"], config["rope_theta"])) | {
        "layer_types": window_types(keys, 4, full_first=True) if config["sliding_window"] else None,
        "num_attention_heads_per_layer": layer_values(keys, "attention.head_count"),
        "first_k_dense_replace": keys.count("leading_dense_block_count", least=0),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length") or shared,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "moe_routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
    }


_DEFAULTS = {
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 40,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "first_k_dense_replace": 1,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "default_rope_parameters": {
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
    },
}

FAMILIES = {"laguna": Family(_build, _DEFAULTS, "laguna", _gguf_config)}
