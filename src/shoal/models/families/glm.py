"""GLM-4, which is dense, and GLM-4.5 to 4.7 and their Air versions, which have DeepSeek's experts."""

from functools import partial
from typing import Any

from shoal.models.building.attention import read_attention, read_heads
from shoal.models.building.builder import MIXER_NORM, POST_ATTENTION_NORM, Family, ModelBuilder, Scope
from shoal.models.building.feed_forward import DENSE, read_activation
from shoal.models.building.gguf_config import gguf_config, plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.families.deepseek import build_sparse, gguf_routing, read_last_as_mtp
from shoal.models.parts import FeedForward, Mlp
from shoal.models.spec import Layer, Model


def _dense_layer(layer: Scope) -> Layer:
    inner = layer.config.count("intermediate_size")
    gate, up = layer.fused(("mlp.gate_up_proj", "ffn_up"), inner, inner)
    return Layer(
        mixer_norm=layer.norm(MIXER_NORM),
        mixer=read_attention(layer, read_heads(layer), interleaved=not layer.config.get("is_in_neox_order")),
        after_mixer=layer.norm(("post_self_attn_layernorm", "post_attention_norm")),
        mlp_norm=layer.norm(("post_attention_layernorm", "ffn_norm")),
        mlp=Mlp(up, layer.linear(DENSE[2], layer.builder.width, inner), gate, read_activation(layer)),
        after_mlp=layer.norm(("post_mlp_layernorm", "post_ffw_norm")),
    )


def _dense_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    """llama.cpp's converter reorders Q and K for the text model of a vision model, which has M-RoPE."""
    return plain_gguf_config(keys, tensors) | {"is_in_neox_order": any(keys.items("rope.dimension_sections"))}


def _build(builder: ModelBuilder) -> Model:
    builder.config.require("scoring_func", "sigmoid")
    return build_sparse(builder, _layer)


def _layer(layer: Scope, mlp: FeedForward) -> Layer:
    mixer = read_attention(layer, read_heads(layer, norms=bool(layer.config.get("use_qk_norm"))))
    return Layer(mixer_norm=layer.norm(MIXER_NORM), mixer=mixer, mlp_norm=layer.norm(POST_ATTENTION_NORM), mlp=mlp)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    has_norms = any(f"blk.{index}.attn_q_norm.weight" in tensors for index in (0, keys.count("block_count") - 1))
    config = gguf_config(keys, tensors)
    return config | gguf_routing(keys, tensors, config) | {"use_qk_norm": has_norms}


_DEFAULTS = {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}
_DENSE = {
    "vocab_size": 151552,
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5,
}

FAMILIES = {
    "glm4": Family(lambda builder: builder.model(_dense_layer), _DENSE, "glm4", _dense_gguf_config),
    "glm4_moe": Family(_build, _DEFAULTS, "glm4moe", _gguf_config, mtp=partial(read_last_as_mtp, read_layer=_layer)),
}
