"""Qwen2, Qwen3 and Qwen3's mixture of experts, and the text models of Qwen2.5-VL and Qwen3-VL."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import read_experts, read_mlp
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Experts, Heads, TopKRouting
from shoal.models.spec import Layer, Model

_WithAxes = Callable[[Scope, Heads], Heads]

# Where transformers and mlx-vlm keep a vision tower.
TOWER_PREFIXES = "model.visual.", "visual.", "vision_tower."


def _dense(builder: ModelBuilder, *, norms: bool, with_axes: _WithAxes = lambda _, heads: heads) -> Model:
    config = builder.config

    def layer(scope: Scope) -> Layer:
        is_late = scope.index >= config.count("max_window_layers", 28, least=0)
        windowed = is_windowed(scope, is_late and bool(config.get("use_sliding_window")))
        heads = with_axes(scope, read_heads(scope, windowed=windowed, norms=norms))
        return pre_norm_layer(scope, read_attention(scope, heads), read_mlp(scope))

    return builder.model(layer)


def _sparse(builder: ModelBuilder, with_axes: _WithAxes = lambda _, heads: heads) -> Model:
    def layer(scope: Scope) -> Layer:
        heads = read_heads(scope, windowed=is_windowed(scope, bool(scope.config.get("use_sliding_window"))), norms=True)
        return pre_norm_layer(
            scope, read_attention(scope, with_axes(scope, heads)), routed_experts(scope) or read_mlp(scope)
        )

    return builder.model(layer)


def routed_experts(layer: Scope) -> Experts | None:
    """A layer's router and routed experts, or None if it has a dense MLP."""
    config = layer.config
    if layer.index in config.items("mlp_only_layers") or (layer.index + 1) % config.count("decoder_sparse_step", 1):
        return None
    active, normalised = config.count("num_experts_per_tok"), bool(config.get("norm_topk_prob", True))
    count = config.count(config.either("num_experts", "num_local_experts"))
    return read_experts(layer, count, TopKRouting(active=active, normalised=normalised))


def with_interleaved_axes(layer: Scope, heads: Heads, default: list[int]) -> Heads:
    """Interleaved M-RoPE: the frequencies go to time, height and width in turn, until each one's section is used up."""
    assert heads.rope
    sections = _sections(layer, default)
    axes = tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(len(heads.rope.frequencies)))
    return replace(heads, rope=replace(heads.rope, axes=axes))


def _with_sectioned_axes(layer: Scope, heads: Heads) -> Heads:
    """The first M-RoPE: the highest frequencies go to time, the next to height, and the lowest to width."""
    assert heads.rope
    sections, count = _sections(layer, [16, 24, 24]), len(heads.rope.frequencies)
    if sum(sections) != count:
        raise layer.builder.rope_config().invalid("mrope_section", f"a list that adds up to {count}")
    axes = tuple(axis for axis, size in enumerate(sections) for _ in range(size))
    return replace(heads, rope=replace(heads.rope, axes=axes))


def _vl_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = plain_gguf_config(keys, tensors)
    config["rope_scaling"] |= {"mrope_section": keys.get("rope.dimension_sections")}
    return config


def _vl(build: Callable[[ModelBuilder], Model], defaults: dict[str, Any], gguf: str, wrapper: str) -> Family:
    return Family(build, defaults, gguf, _vl_gguf_config, (wrapper,), TOWER_PREFIXES)


def _sections(layer: Scope, default: list[int]) -> list[int]:
    settings = layer.builder.rope_config()
    sections = settings.items("mrope_section") or default
    if len(sections) < 3 or not all(type(each) is int and each >= 0 for each in sections):
        raise settings.invalid("mrope_section", "a list of three integers")
    return sections[:3]


_DEFAULTS = {"max_position_embeddings": 32768}
_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_interleaved = partial(with_interleaved_axes, default=[24, 20, 20])

FAMILIES = {
    "qwen2_5_vl_text": _vl(
        partial(_dense, norms=False, with_axes=_with_sectioned_axes),
        _DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        "qwen2vl",
        "qwen2_5_vl",
    ),
    "qwen3_vl_text": _vl(
        partial(_dense, norms=True, with_axes=_interleaved), _VL | {"head_dim": 128}, "qwen3vl", "qwen3_vl"
    ),
    "qwen3_vl_moe_text": _vl(partial(_sparse, with_axes=_interleaved), _VL, "qwen3vlmoe", "qwen3_vl_moe"),
    "qwen2": Family(partial(_dense, norms=False), _DEFAULTS, gguf="qwen2"),
    "qwen3": Family(partial(_dense, norms=True), _DEFAULTS | {"head_dim": 128}, gguf="qwen3"),
    "qwen3_moe": Family(
        _sparse,
        _DEFAULTS | {"norm_topk_prob": False},
        gguf="qwen3moe",
        gguf_config=lambda keys, tensors: plain_gguf_config(keys, tensors) | {"norm_topk_prob": True},
    ),
}
