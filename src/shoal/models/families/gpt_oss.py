"""OpenAI's gpt-oss."""

from dataclasses import replace
from typing import Any

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import MIXER_NORM, POST_ATTENTION_NORM, Family, ModelBuilder, Scope, linear_rows
from shoal.models.building.gguf_config import plain_gguf_config, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Experts, Linear, Mlp, TopKRouting
from shoal.models.spec import Layer, Model


def _layer(layer: Scope) -> Layer:
    heads = read_heads(layer, windowed=is_windowed(layer, layer.index % 2 == 0))
    sinks = layer.tensor(("self_attn.sinks", "attn_sinks.weight"), heads.count)
    return Layer(
        mixer_norm=layer.norm(MIXER_NORM),
        mixer=read_attention(layer, replace(heads, sinks=sinks)),
        mlp_norm=layer.norm(POST_ATTENTION_NORM),
        mlp=_experts(layer),
    )


def _build(builder: ModelBuilder) -> Model:
    builder.config.require("swiglu_alpha", 1.702)  # which makes its activation the quick GELU
    return builder.model(_layer)


def _experts(layer: Scope) -> Experts:
    config, width = layer.config, layer.builder.width
    count, inner = config.count("num_local_experts", config.get("num_experts")), config.count("intermediate_size")
    routing = TopKRouting(active=config.count("num_experts_per_tok"))
    if routing.active > count:
        raise config.invalid("num_experts_per_tok", "at most the number of experts")
    if layer.builder.is_gguf or layer.has("mlp.experts.gate_proj"):  # GGUF and mlx-lm store gate and up separately
        gates, ups = (_linears(layer, role, count, inner, width) for role in ("gate", "up"))
    else:
        both = _linears(layer, "gate_up", count, 2 * inner, width)
        gates, ups = ([linear_rows(each, range(first, 2 * inner, 2)) for each in both] for first in (0, 1))
    downs = _linears(layer, "down", count, width, inner)
    clamp = config.number("swiglu_limit")
    mlps = tuple(Mlp(up, down, gate, "quick_gelu", clamp) for gate, up, down in zip(gates, ups, downs, strict=True))
    return Experts(router=layer.linear(("mlp.router", "ffn_gate_inp"), count), routing=routing, experts=mlps)


def _linears(layer: Scope, role: str, count: int, outputs: int, inputs: int) -> list[Linear]:
    """One linear for each expert, from a stack of weights and a stack of biases."""
    name = f"ffn_{role}_exps" if layer.builder.is_gguf else f"mlp.experts.{role}_proj"
    if layer.builder.is_gguf or layer.has(name):
        stack = layer.weight(name, count, outputs, inputs)
    else:  # transformers stores unquantised experts transposed
        stack = layer.tensor(name, count, inputs, outputs).transposed()
    biases = layer.tensor(f"{name}_bias" if layer.shape(f"{name}_bias") else f"{name}.bias", count, outputs)
    return [Linear(each, replace(biases.row_slice(i, 1), shape=(outputs,))) for i, each in enumerate(stack.unstack())]


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = plain_gguf_config(keys, tensors)
    keys.require("rope.freq_base_swa", config["rope_theta"])
    return config | {
        "layer_types": window_types(keys, 2),
        "intermediate_size": config.get("moe_intermediate_size"),
        # The published files are untruncated, but predate the key for that.
        "rope_scaling": {"truncate": False} | config["rope_scaling"],
    }


_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "swiglu_limit": 7.0,
    "rope_theta": 150000.0,
    "default_rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}

FAMILIES = {"gpt_oss": Family(_build, _DEFAULTS, "gpt-oss", _gguf_config)}
