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
from shoal.models.families.qwen import TOWER_PREFIXES, routed_experts, with_interleaved_axes
from shoal.models.parts import Attention, FeedForward, Linear, Mixer
from shoal.models.spec import Layer, Model

_CONVOLUTION = "linear_attn.conv1d.weight"
_MTP = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def _build(builder: ModelBuilder, *, sparse: bool, is_next: bool = False) -> Model:
    builder.config.require("output_gate_type", "swish", "silu")
    set_norm_offset(builder)

    def layer(scope: Scope) -> Layer:
        if is_linear(scope, "full_attention"):
            return _layer(scope, read_gated_delta(scope, gguf_tiled=not is_next), sparse=sparse)
        return _layer(scope, gated_attention(scope, is_next=is_next), sparse=sparse)

    return builder.model(layer)


def set_norm_offset(builder: ModelBuilder) -> None:
    """mlx-lm's conversions have the 1 added to their norms' weights. Their convolutions' taps are the middle axis."""
    taps = builder.tensors.shape(builder.tensors.prefix(_CONVOLUTION, "") + _CONVOLUTION)
    builder.norm_offset = not (taps and taps[-1] == 1 < builder.config.count("linear_conv_kernel_dim"))


def is_linear(layer: Scope, *attention: str) -> bool:
    """Whether a layer has Gated DeltaNet. `attention` has the names of the other kind."""
    usual = "linear_attention" if (layer.index + 1) % layer.config.count("full_attention_interval", 4) else attention[0]
    return layer.builder.layer_type(layer.index, usual, "linear_attention", *attention) == "linear_attention"


def mtp_scopes(builder: ModelBuilder, model: Model) -> tuple[Scope, Scope]:
    """The scopes of the MTP head, and of its one layer."""
    index = model.spec.layers
    if builder.is_gguf:
        return Scope(builder, f"blk.{index}.", index), Scope(builder, f"blk.{index}.", index)
    whole = Scope(builder, builder.tensors.prefix("pre_fc_norm_hidden.weight", "mtp."))
    return whole, Scope(builder, whole.name("layers.0."), index)


def _mtp(builder: ModelBuilder, model: Model, *, sparse: bool, is_next: bool = False) -> Model | None:
    """The MTP head is one layer of full attention."""
    whole, layer = mtp_scopes(builder, model)
    return read_mtp(model, whole, _MTP, lambda: [_layer(layer, gated_attention(layer, is_next=is_next), sparse=sparse)])


def _layer(layer: Scope, mixer: Mixer, *, sparse: bool) -> Layer:
    return Layer(
        mixer_norm=layer.norm(MIXER_NORM),
        mixer=mixer,
        mlp_norm=layer.norm(POST_ATTENTION_NORM),
        mlp=sparse_mlp(layer) if sparse else read_mlp(layer),
    )


def gated_attention(layer: Scope, *, is_next: bool = False) -> Attention:
    layer.config.require("attn_output_gate", True)
    heads = read_heads(layer, norms=True)
    return read_attention(layer, heads if is_next else with_interleaved_axes(layer, heads, [11, 11, 10]), gated=True)


def sparse_mlp(layer: Scope) -> FeedForward:
    if not (experts := routed_experts(layer)):
        return read_mlp(layer)
    gate = layer.squeezed(("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"), 1, layer.builder.width)
    shared = read_mlp(layer, layer.config.count("shared_expert_intermediate_size"), shared_names("mlp.shared_expert"))
    return replace(experts, shared=shared, shared_gate=Linear(gate))


def hybrid_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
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


COMMON = {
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
_DENSE = COMMON | {"intermediate_size": 12288, "num_key_value_heads": 4}
_SPARSE = COMMON | {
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
UNUSED = (*TOWER_PREFIXES, "mtp.", "model.mtp.", "language_model.mtp.")


def _family(defaults: dict[str, Any], gguf: str, *wrappers: str, sparse: bool, is_next: bool = False) -> Family:
    build, mtp = partial(_build, sparse=sparse, is_next=is_next), partial(_mtp, sparse=sparse, is_next=is_next)
    return Family(build, defaults, gguf, hybrid_gguf_config, wrappers, UNUSED, mtp=mtp)


FAMILIES = {
    "qwen3_5_text": _family(_DENSE, "qwen35", "qwen3_5", sparse=False),
    "qwen3_5_moe_text": _family(_SPARSE, "qwen35moe", "qwen3_5_moe", sparse=True),
    "qwen3_next": _family(_NEXT, "qwen3next", sparse=True, is_next=True),
}
