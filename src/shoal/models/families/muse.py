"""Muse Glimmer: norms with no weights on the embedding, queries and keys, gated attention, and RoPE only in windows."""

from dataclasses import replace
from typing import Any

from shoal.checkpoints.tensor import constant
from shoal.models.building.attention import is_windowed, read_attention, read_heads, with_gate
from shoal.models.building.builder import Family, ModelBuilder, Scope, sandwich_layer
from shoal.models.building.feed_forward import read_mlp
from shoal.models.building.gguf_config import gguf_config, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Heads, Norm
from shoal.models.spec import Layer, Model


def _build(builder: ModelBuilder) -> Model:
    config = builder.config

    def layer(scope: Scope) -> Layer:
        builder.norm_offset = True
        mixer = read_attention(scope, _heads(scope), gguf_interleaved=True)
        usual = sandwich_layer(scope, with_gate(scope, mixer, "self_attn.gate_proj"), read_mlp(scope))
        builder.norm_offset = False  # for the final norm
        assert usual.after_mixer and usual.after_mlp
        first, second = (
            replace(x, epsilon=config.number("post_norm_eps")) for x in (usual.after_mixer, usual.after_mlp)
        )
        return replace(usual, after_mixer=first, after_mlp=second)

    cap = config.number("final_logit_softcapping")
    model = builder.model(layer, logit_scale=config.number("output_multiplier"), logit_cap=cap)
    return replace(model, embedding_norm=Norm(constant(1, builder.width), config.number("rms_norm_eps")))


def _heads(layer: Scope) -> Heads:
    config, count = layer.config, layer.config.count("num_hidden_layers")
    is_usually_windowed = (count - 1 - layer.index) % 4 > 0
    windowed = rotary = is_windowed(layer, is_usually_windowed)
    if not layer.builder.is_gguf:
        base, bases = layer.builder.rope_config().number("rope_theta"), config.items("layer_rope_theta")
        if bases and (len(bases) != count or bases[layer.index] not in (0, base)):
            raise config.invalid("layer_rope_theta", "0 or rope_theta for each layer")
        rotary = bool(bases[layer.index]) if bases else is_usually_windowed
    # llama.cpp's converter writes the constants as the norms' weights.
    heads = read_heads(layer, windowed=windowed, rotary=rotary, norms=layer.builder.is_gguf)
    if layer.builder.is_gguf:
        return heads
    query, key = (
        Norm(constant(x, heads.size), config.number("rms_norm_eps")) for x in (config.number("qk_scale_factor"), 1)
    )
    return replace(heads, query_norm=query, key_norm=key)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = gguf_config(keys, tensors)
    keys.require("rope.freq_base_swa", config["rope_theta"])
    return config | {
        "layer_types": window_types(keys, 4),
        "output_multiplier": keys.number("logit_scale"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


_DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "qk_scale_factor": 3.87,
    "output_multiplier": 0.19611613513818404,
    "final_logit_softcapping": 20.0,
}
_TOWER = tuple(f"{root}vision_{part}." for root in ("", "model.") for part in ("tower", "adapter", "projection"))

FAMILIES = {"muse_glimmer_text": Family(_build, _DEFAULTS, "muse-glimmer", _gguf_config, ("muse_glimmer",), _TOWER)}
