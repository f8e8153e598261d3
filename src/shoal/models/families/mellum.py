"""Mellum 2: Qwen3's mixture of experts, with windows that have a RoPE of their own."""

from typing import Any

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import read_mlp
from shoal.models.building.gguf_config import GGUF_SOFTMAX, plain_gguf_config, window_rope, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.families.deepseek import is_sparse
from shoal.models.families.qwen import routed_experts
from shoal.models.spec import Layer, Model


def _build(builder: ModelBuilder) -> Model:
    def layer(scope: Scope) -> Layer:
        mixer = read_attention(scope, read_heads(scope, windowed=is_windowed(scope, False), norms=True))
        return pre_norm_layer(scope, mixer, (is_sparse(scope) and routed_experts(scope)) or read_mlp(scope))

    return builder.model(layer)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    keys.require("expert_gating_func", GGUF_SOFTMAX)
    config = plain_gguf_config(keys, tensors)
    return (config | window_rope(keys, config["head_dim"], config["rope_theta"])) | {
        "layer_types": window_types(keys, 4) if config["sliding_window"] else None,
        "norm_topk_prob": keys.get("expert_weights_norm", True),
    }


_DEFAULTS = {
    "vocab_size": 98304,
    "hidden_size": 2304,
    "intermediate_size": 7168,
    "num_hidden_layers": 28,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 1024,
    "num_local_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 896,
    "default_rope_parameters": {"full_attention": {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 1e4}},
}

FAMILIES = {"mellum": Family(_build, _DEFAULTS, "mellum", _gguf_config, unused=("mtp.",))}
