"""LFM2 and 2.5, dense and as a mixture of experts, and LFM3: short convolutions, with attention in some layers."""

from collections.abc import Mapping
from typing import Any

from shoal.models.building.attention import KEY, QUERY, VALUE, read_attention, read_heads, with_gate
from shoal.models.building.builder import VISION_PREFIXES, Family, ModelBuilder, Scope
from shoal.models.building.feed_forward import read_experts, read_mlp
from shoal.models.building.gguf_config import GGUF_SIGMOID, gguf_config, layer_values, window_rope, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.recurrent import read_convolution
from shoal.models.parts import Attention, Experts, Mlp, ShortConv, TopKRouting
from shoal.models.spec import Layer, Model

_MLP = ("feed_forward.w1", "ffn_gate"), ("feed_forward.w3", "ffn_up"), ("feed_forward.w2", "ffn_down")
_MLP_IN_MLX = "feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"


def _lfm2(builder: ModelBuilder) -> Model:
    config = builder.config
    config.require("use_pos_enc", True)
    listed = config.items("full_attn_idxs") if config.get("full_attn_idxs") is not None else None

    def layer(scope: Scope) -> Layer:
        usual = "full_attention" if listed is None or scope.index in listed else "conv"
        kind = builder.layer_type(scope.index, usual, "conv", "full_attention", "sliding_attention")
        is_sparse = config.get("num_experts") and scope.index >= config.count("num_dense_layers", least=0)
        return Layer(
            mixer_norm=scope.norm(("operator_norm", "attn_norm")),
            mixer=_short_conv(scope) if kind == "conv" else _attention(scope, windowed=kind == "sliding_attention"),
            mlp_norm=scope.norm("ffn_norm"),
            mlp=_experts(scope) if is_sparse else _mlp(scope),
        )

    return builder.model(layer, final_norm=("embedding_norm", "token_embd_norm"))


def _lfm3(builder: ModelBuilder) -> Model:
    """LFM3 adds windows, a norm after each branch, and a gate for each head."""

    def attention(scope: Scope, *, windowed: bool) -> Attention:
        plain = read_attention(scope, read_heads(scope, windowed=windowed, norms=True))
        name = "self_attn.gate_proj" if scope.has("self_attn.gate_proj") else "self_attn.g_proj"
        return with_gate(scope, plain, name) if scope.has((name, "attn_gate")) else plain

    def layer(scope: Scope) -> Layer:
        usual = {0: "sliding_attention", 2: "full_attention"}.get(scope.index % 4 if scope.index else 1, "conv")
        kind = builder.layer_type(scope.index, usual, "conv", "full_attention", "sliding_attention")
        after = ("post_operator_norm", "post_attention_norm"), ("post_ffn_norm", "post_ffw_norm")
        after_mixer, after_mlp = (scope.norm(name) if scope.has(name) else None for name in after)
        return Layer(
            mixer_norm=scope.norm(("operator_norm", "attn_norm")),
            mixer=_short_conv(scope) if kind == "conv" else attention(scope, windowed=kind == "sliding_attention"),
            after_mixer=after_mixer,
            mlp_norm=scope.norm("ffn_norm"),
            mlp=_mlp(scope),
            after_mlp=after_mlp,
        )

    return builder.model(layer, final_norm=("embedding_norm", "output_norm"))


def _short_conv(layer: Scope) -> ShortConv:
    width, taps = layer.builder.width, layer.config.count("conv_L_cache")
    input_gate, output_gate, inner = layer.fused(("conv.in_proj", "shortconv.in_proj"), width, width, width)
    return ShortConv(
        input=inner,
        input_gate=input_gate,
        output_gate=output_gate,
        convolution=read_convolution(layer, ("conv.conv", "shortconv.conv"), width, taps, None),
        output=layer.linear(("conv.out_proj", "shortconv.out_proj"), width),
    )


def _attention(layer: Scope, *, windowed: bool) -> Attention:
    size = read_heads(layer, rotary=False).size
    query_norm, key_norm = (layer.norm((f"self_attn.{x}_layernorm", f"attn_{x}_norm"), size) for x in "qk")
    heads = read_heads(layer, windowed=windowed, query_norm=query_norm, key_norm=key_norm)
    return read_attention(layer, heads, names=(QUERY, KEY, VALUE, ("self_attn.out_proj", "attn_output")))


def _mlp(layer: Scope) -> Mlp:
    """The width is taken from the tensors, since a config may give it before or after it is scaled and rounded."""
    names = _MLP_IN_MLX if layer.has(_MLP_IN_MLX[0]) else _MLP
    return read_mlp(layer, layer.outputs(names[0]), names)


def _experts(layer: Scope) -> Experts:
    config, count = layer.config, layer.config.count("num_experts")
    bias = "feed_forward.expert_bias", "exp_probs_b.bias"
    routing = TopKRouting(
        active=config.count("num_experts_per_tok"),
        scoring="sigmoid",
        normalised=bool(config.get("norm_topk_prob", True)),
        epsilon=1e-6,
        selection_bias=layer.tensor(bias, count) if config.get("use_expert_bias", True) else None,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    return read_experts(layer, count, routing, module="feed_forward", names=("w1", "w3", "w2"))


def _usual_keys(config: CheckpointConfig) -> Mapping[str, Any]:
    return {
        "rms_norm_eps": config.number("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    }


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = gguf_config(keys, tensors)
    keys.require("expert_gating_func", GGUF_SIGMOID)
    attention = "sliding_attention" if config["sliding_window"] else "full_attention"
    return config | {
        "layer_types": [attention if each else "conv" for each in layer_values(keys, "attention.head_count_kv")],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "num_experts": keys.get("expert_count"),
        "num_dense_layers": keys.count("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
    }


def _lfm3_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = _gguf_config(keys, tensors)
    kinds = zip(config["layer_types"], window_types(keys, 2), strict=True)
    types = [each if each == "conv" else attention for each, attention in kinds]
    return config | window_rope(keys, config["head_dim"], 1e4) | {"layer_types": types}


_DENSE = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}
_SPARSE = _DENSE | {
    "hidden_size": 2048,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}
_LFM3 = {
    "vocab_size": 128000,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "sliding_window": 256,
    "conv_L_cache": 7,
    "default_rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    },
}

FAMILIES = {
    "lfm3": Family(_lfm3, _LFM3, "lfm3", _lfm3_gguf_config, ("lfm3_vl",), VISION_PREFIXES, _usual_keys),
    "lfm2": Family(
        _lfm2, _DENSE, "lfm2", _gguf_config, wrappers=("lfm2_vl",), unused=VISION_PREFIXES, usual_keys=_usual_keys
    ),
    "lfm2_moe": Family(_lfm2, _SPARSE, "lfm2moe", _gguf_config, usual_keys=_usual_keys),
}
