"""Qwen3.5, dense and as a mixture of experts, and Qwen3-Next: Gated DeltaNet, with gated attention in some layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from shoal.models.building.attention import read_attention, read_heads
from shoal.models.building.builder import (
    MIXER_NORM,
    POST_ATTENTION_NORM,
    Family,
    ModelBuilder,
    MtpNames,
    Scope,
    read_mtp,
)
from shoal.models.building.feed_forward import read_mlp, shared_names
from shoal.models.building.gguf_config import gguf_config, layer_values
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.recurrent import read_gated_delta
from shoal.models.families.qwen import routed_experts
from shoal.models.parts import FeedForward, Heads, Linear, Mixer
from shoal.models.spec import Layer, Model

_CONVOLUTION = "linear_attn.conv1d.weight"
_MTP = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def _build(builder: ModelBuilder, *, sparse: bool, is_next: bool = False) -> Model:
    config = builder.config
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "swish", "silu")
    # mlx-lm's conversions have the 1 added to their norms' weights already. They can be recognised by their
    # convolutions, which have the taps on the middle axis.
    taps = builder.tensors.shape(builder.tensors.prefix(_CONVOLUTION, "") + _CONVOLUTION)
    builder.norm_offset = not (taps and taps[-1] == 1 < config.count("linear_conv_kernel_dim"))

    def layer(scope: Scope) -> Layer:
        is_usually_full = (scope.index + 1) % config.count("full_attention_interval", 4) == 0
        usual = "full_attention" if is_usually_full else "linear_attention"
        is_linear = builder.layer_type(scope.index, usual, "linear_attention", "full_attention") == "linear_attention"
        mixer = read_gated_delta(scope, gguf_tiled=not is_next) if is_linear else _attention(scope, is_next=is_next)
        return _layer(scope, mixer, sparse=sparse)

    return builder.model(layer)


def _mtp(builder: ModelBuilder, model: Model, *, sparse: bool, is_next: bool = False) -> Model | None:
    """The MTP head is one layer of full attention."""
    index = model.spec.layers
    if builder.is_gguf:
        whole = layer = Scope(builder, f"blk.{index}.", index)
    else:
        whole = Scope(builder, builder.tensors.prefix("pre_fc_norm_hidden.weight", "mtp."))
        layer = Scope(builder, whole.name("layers.0."), index)
    return read_mtp(model, whole, _MTP, lambda: [_layer(layer, _attention(layer, is_next=is_next), sparse=sparse)])


def _layer(layer: Scope, mixer: Mixer, *, sparse: bool) -> Layer:
    return Layer(
        mixer_norm=layer.norm(MIXER_NORM),
        mixer=mixer,
        mlp_norm=layer.norm(POST_ATTENTION_NORM),
        mlp=_sparse_mlp(layer) if sparse else read_mlp(layer),
    )


def _attention(layer: Scope, *, is_next: bool) -> Mixer:
    heads = read_heads(layer, norms=True)
    return read_attention(layer, heads if is_next else _with_axes(heads, layer.builder.rope_config()), gated=True)


def _with_axes(heads: Heads, settings: CheckpointConfig) -> Heads:
    """Interleaved M-RoPE: the frequencies go to time, height and width in turn, until each one's section is used up."""
    assert heads.rope
    sections = settings.items("mrope_section") or [11, 11, 10]
    if len(sections) < 3 or not all(type(each) is int for each in sections):
        raise settings.invalid("mrope_section", "a list of three integers")
    axes = tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(len(heads.rope.frequencies)))
    return replace(heads, rope=replace(heads.rope, axes=axes))


def _sparse_mlp(layer: Scope) -> FeedForward:
    if not (experts := routed_experts(layer)):
        return read_mlp(layer)
    gate = layer.squeezed(("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"), 1, layer.builder.width)
    shared = read_mlp(layer, layer.config.count("shared_expert_intermediate_size"), shared_names("mlp.shared_expert"))
    return replace(experts, shared=shared, shared_gate=Linear(gate))


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config, value_heads = gguf_config(keys, tensors), keys.count("ssm.time_step_rank")
    if keys.get("attention.recurrent_layers") is not None:
        flags = layer_values(keys, "attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in flags]
    config["rope_scaling"] |= {"mrope_section": keys.get("rope.dimension_sections")}
    return config | {
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length") or config["intermediate_size"],
    }


_COMMON = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_DENSE = _COMMON | {"intermediate_size": 12288, "num_key_value_heads": 4}
_SPARSE = _COMMON | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
_NEXT = _SPARSE | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
}
# The vision tower, and the MTP head, which `_mtp` reads separately.
_UNUSED = ("model.visual.", "visual.", "vision_tower.", "mtp.", "model.mtp.", "language_model.mtp.")


def _family(defaults: dict[str, Any], gguf: str, *wrappers: str, sparse: bool, is_next: bool = False) -> Family:
    build, mtp = partial(_build, sparse=sparse, is_next=is_next), partial(_mtp, sparse=sparse, is_next=is_next)
    return Family(build, defaults, gguf, _gguf_config, wrappers, _UNUSED, mtp=mtp)


FAMILIES = {
    "qwen3_5_text": _family(_DENSE, "qwen35", "qwen3_5", sparse=False),
    "qwen3_5_moe_text": _family(_SPARSE, "qwen35moe", "qwen3_5_moe", sparse=True),
    "qwen3_next": _family(_NEXT, "qwen3next", sparse=True, is_next=True),
}
