"""Gemma 4: E2B and E4B with their per-layer embeddings, the dense models and the mixture of experts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import constant
from shoal.models.building.attention import (
    FUSED_QKV,
    KEY,
    KEY_NORM,
    OUTPUT,
    QUERY,
    QUERY_NORM,
    VALUE,
    is_windowed,
    read_attention,
    read_heads,
)
from shoal.models.building.builder import MIXER_NORM, POST_ATTENTION_NORM, Family, ModelBuilder, Scope
from shoal.models.building.feed_forward import read_activation, read_experts, read_mlp
from shoal.models.building.gguf_config import gguf_config, layer_values, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.rope import rope_type
from shoal.models.parts import Attention, DenseAndExperts, Heads, Linear, Mlp, Norm, TopKRouting
from shoal.models.spec import EMBEDDING_GEMMA_2, Dense, DenseHead, Layer, LayerEmbeddings, LayerInput, Model

_PER_LAYER_KEYS = "head_dim", "num_key_value_heads", "intermediate_size"
_MLP_NORM = "pre_feedforward_layernorm", "ffn_norm"


def build_gemma4(builder: ModelBuilder, borrow_kv: Callable[[Heads], Heads] | None = None) -> Model:
    """`borrow_kv` is for an assistant, whose layers all read another model's KV. It points their heads at that."""
    config = builder.config
    config.require("use_bidirectional_attention", None, False, "vision")
    layers, input_size = config.count("num_hidden_layers"), config.count("hidden_size_per_layer_input", 0, least=0)
    first_shared = layers - config.count("num_kv_shared_layers", 0, least=0)
    # The index and heads of the latest layer with a KV cache of its own, by whether it has a sliding window.
    kv_sources: dict[bool, tuple[int, Heads]] = {}

    def layer(scope: Scope) -> Layer:
        windowed = is_windowed(scope, (scope.index + 1) % 6 > 0) and scope.index < layers - 1
        own, is_shared = _layer_config(scope, windowed), scope.index >= first_shared
        heads = _heads(scope, own, windowed)
        if borrow_kv:
            mixer = _shared_attention(scope, borrow_kv(heads))
        elif is_shared:
            mixer = _shared_attention(scope, _sharing(scope, heads, kv_sources.get(windowed)))
        else:
            mixer, kv_sources[windowed] = _attention(scope, heads), (scope.index, heads)
        is_wide = is_shared and config.get("use_double_wide_mlp")
        dense = read_mlp(scope, own.count("intermediate_size") * (2 if is_wide else 1))
        is_sparse = scope.has("ffn_gate_inp") if builder.is_gguf else config.get("enable_moe_block")
        scalar = "layer_scalar", "layer_output_scale.weight"
        return Layer(
            mixer_norm=scope.norm(MIXER_NORM),
            mixer=mixer,
            after_mixer=scope.norm(POST_ATTENTION_NORM),
            mlp_norm=None if is_sparse else scope.norm(_MLP_NORM),
            mlp=_with_experts(scope, dense) if is_sparse else dense,
            after_mlp=scope.norm(("post_feedforward_layernorm", "post_ffw_norm")),
            input=_layer_input(scope, input_size) if input_size else None,
            output_scale=scope.tensor(scalar, 1) if scope.shape(scalar) else None,
        )

    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None
    model = builder.model(layer, embedding_scale=math.sqrt(builder.width), logit_cap=cap)
    return replace(model, layer_embeddings=_layer_embeddings(builder, layers, input_size) if input_size else None)


def _layer_config(layer: Scope, windowed: bool) -> CheckpointConfig:
    """The config with one layer's sizes, from per_layer_config or from the older global_* keys."""
    config = layer.config
    if config.get("per_layer_config") is not None:
        listed = config.section("per_layer_config")
        own = listed.section(next((key for key in listed.names() if key.isdecimal() and int(key) == layer.index), ""))
        for key in own.names():
            config.merged({"per_layer_config": key}).require("per_layer_config", *_PER_LAYER_KEYS)
        return config.merged(config, own)
    if windowed:
        return config
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.merged(config, sizes)


def _heads(layer: Scope, own: CheckpointConfig, windowed: bool) -> Heads:
    rope = layer.builder.rope_config("sliding_attention" if windowed else "full_attention")
    if rope_type(rope) == "default" and not layer.builder.is_gguf:  # transformers would rotate the whole head
        rope.require("partial_rotary_factor", 1)
    size, kv_count = own.count("head_dim"), own.count("num_key_value_heads")
    norm = layer.norm(QUERY_NORM, size)
    heads = read_heads(layer, windowed=windowed, size=size, kv_count=kv_count, scale=1.0, query_norm=norm)
    return replace(heads, bidirectional_pictures=windowed and own.get("use_bidirectional_attention") == "vision")


def _attention(layer: Scope, heads: Heads) -> Attention:
    unweighted = Norm(constant(1, heads.size), layer.config.number("rms_norm_eps"))
    heads = replace(heads, key_norm=layer.norm(KEY_NORM, heads.size), value_norm=unweighted)
    if layer.builder.is_gguf:
        has_values = layer.has(VALUE) or layer.has(FUSED_QKV)
    else:
        has_values = bool(heads.window) or not layer.config.get("attention_k_eq_v")
    if has_values:
        return read_attention(layer, heads)
    query, key = layer.linear(QUERY, heads.count * heads.size), layer.linear(KEY, heads.kv_count * heads.size)
    return Attention(heads=heads, query=query, key=key, value=key, output=_output(layer, heads))


def _sharing(layer: Scope, heads: Heads, source: tuple[int, Heads] | None) -> Heads:
    if not source or (source[1].kv_count, source[1].size) != (heads.kv_count, heads.size):
        raise layer.config.invalid("num_kv_shared_layers", "a count that leaves each kind of layer a cache to read")
    return replace(heads, kv_layer=source[0])


def _shared_attention(layer: Scope, heads: Heads) -> Attention:
    queries, keys = heads.count * heads.size, heads.kv_count * heads.size
    query = layer.fused(FUSED_QKV, queries, keys, keys)[0] if layer.has(FUSED_QKV) else layer.linear(QUERY, queries)
    # The published files have these tensors, which nothing reads.
    layer.builder.tensors.skip(*(f"{layer.name(name)}." for name in (KEY, VALUE, KEY_NORM)))
    return Attention(heads=heads, query=query, key=None, value=None, output=_output(layer, heads))


def _output(layer: Scope, heads: Heads) -> Linear:
    return layer.linear(OUTPUT, layer.builder.width, heads.count * heads.size)


def over_root_of_size(vector: Floats) -> Floats:
    return vector / math.sqrt(len(vector))


def _with_experts(layer: Scope, dense: Mlp) -> DenseAndExperts:
    config, count = layer.config, layer.config.count("num_experts")
    active = config.count("top_k_experts")
    if active > count:
        raise config.invalid("top_k_experts", "at most the number of experts")
    inner = config.count("moe_intermediate_size", config.get("expert_intermediate_size"))
    scales = "router.per_expert_scale", "ffn_down_exps.scale"
    has_scales = not layer.builder.is_gguf or layer.shape(scales)
    routing = TopKRouting(active=active, expert_scales=layer.tensor(scales, count) if has_scales else None)
    router_scale = layer.tensor(("router.scale", "ffn_gate_inp.scale"), layer.builder.width)
    return DenseAndExperts(
        dense_norm=layer.norm(_MLP_NORM),
        dense=dense,
        after_dense=layer.norm(("post_feedforward_layernorm_1", "post_ffw_norm_1")),
        router_norm=Norm(router_scale.computed(over_root_of_size), config.number("rms_norm_eps")),
        experts_norm=layer.norm(("pre_feedforward_layernorm_2", "pre_ffw_norm_2")),
        experts=read_experts(layer, count, routing, inner=inner, module="", router="router.proj"),
        after_experts=layer.norm(("post_feedforward_layernorm_2", "post_ffw_norm_2")),
    )


def _layer_input(layer: Scope, size: int) -> LayerInput:
    module = "ple_block." if layer.has("ple_block.per_layer_projection") else ""  # EmbeddingGemma 2's
    return LayerInput(
        gate=layer.linear((f"{module}per_layer_input_gate", "inp_gate"), size),
        activation=read_activation(layer),
        output=layer.linear((f"{module}per_layer_projection", "proj"), layer.builder.width, size),
        norm=layer.norm((f"{module}post_per_layer_input_norm", "post_norm")),
    )


def _layer_embeddings(builder: ModelBuilder, layers: int, size: int) -> LayerEmbeddings:
    root, rows = builder.root, builder.config.count("vocab_size_per_layer_input", builder.vocabulary)
    if rows < builder.vocabulary:
        raise builder.config.invalid("vocab_size_per_layer_input", "a row for each token")
    table, module = (
        ("embed_tokens_per_layer", "per_layer_token_embd"),
        "ple." if builder.architecture in EMBEDDING_GEMMA_2 else "",
    )
    return LayerEmbeddings(
        table=None if module else root.weight(table, rows, layers * size),
        projection=root.linear((f"{module}per_layer_model_projection", "per_layer_model_proj"), layers * size),
        norm=root.norm((f"{module}per_layer_projection_norm", "per_layer_proj_norm"), size, group=size),
        size=size,
    )


def _embedder(builder: ModelBuilder) -> Model:
    """EmbeddingGemma 2 has no causal mask, and no table of per-layer inputs. It ends with a projection."""
    model = build_gemma4(builder)
    projection = builder.root.linear(("embedding_projection", "output"), builder.config.count("embedding_dim"))
    return replace(model, spec=model.spec.as_encoder(), head=DenseHead((Dense(projection),)))


def _embedder_keys(config: CheckpointConfig) -> dict[str, Any]:
    """Its window is the distance to each side, and `Heads.window` counts the token too."""
    keys = {"sliding_window": config.count("sliding_window") + 1, "tie_word_embeddings": True}
    if config.get("per_layer_config") is not None:
        return keys
    layers, period = config.count("num_hidden_layers"), config.count("sliding_window_pattern", 6)
    kinds = config.items("layer_types") or [
        "sliding_attention" if (i + 1) % period else "full_attention" for i in range(min(layers, 4096))
    ]
    sizes = {
        "head_dim": config.get("global_head_dim", 512),
        "num_key_value_heads": config.get("num_global_key_value_heads", 1),
    }
    full = (index for index, kind in enumerate(kinds) if kind == "full_attention" or index == layers - 1)
    return keys | {"layer_types": kinds, "per_layer_config": {str(index): sizes for index in full}}


def _embedder_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    return _gguf_config(keys.without("attention.causal"), tensors) | {
        "sliding_window": keys.count("attention.sliding_window") // 2 + 1,
        "embedding_dim": keys.count("embedding_length_out"),
        "tie_word_embeddings": True,
        "use_bidirectional_attention": None,
    }


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    types = window_types(keys, 6)
    sizes = {"sliding_attention": keys.count("attention.key_length_swa")}
    sizes["full_attention"] = keys.count("attention.key_length")
    for kind, suffix in (("full_attention", ""), ("sliding_attention", "_swa")):
        keys.require(f"attention.value_length{suffix}", sizes[kind])
        keys.require(f"rope.dimension_count{suffix}", sizes[kind])
    kv_counts, inners = (layer_values(keys, key) for key in ("attention.head_count_kv", "feed_forward_length"))
    config = gguf_config(keys, tensors)
    rows = zip([sizes[kind] for kind in types], kv_counts, inners, strict=True)
    return config | {
        "layer_types": types,
        # The file doesn't say. Of the published models, E2B and E4B are causal, and only they have per-layer inputs.
        "use_bidirectional_attention": None if keys.get("embedding_length_per_layer_input") else "vision",
        "per_layer_config": {str(i): dict(zip(_PER_LAYER_KEYS, row, strict=True)) for i, row in enumerate(rows)},
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": config["rope_scaling"],
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10000.0)},
        },
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, least=0),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
    }


_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_VISION_AND_AUDIO = tuple(
    f"{root}{part}."
    for root in ("", "model.")
    for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
)
_EMBEDDER = _DEFAULTS | {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262144,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 512,
    "embedding_dim": 768,
    "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_theta": 1e6}},
}

FAMILIES = {
    "embedding_gemma2_text": Family(
        _embedder,
        _EMBEDDER,
        "gemma-embedding2",
        _embedder_gguf_config,
        ("embedding_gemma2",),
        _VISION_AND_AUDIO,
        _embedder_keys,
    ),
    "gemma4_text": Family(
        build_gemma4,
        _DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
        "gemma4",
        _gguf_config,
        wrappers=("gemma4",),
        unused=_VISION_AND_AUDIO,
    ),
    "gemma4_unified_text": Family(
        build_gemma4,
        _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
        wrappers=("gemma4_unified",),
        unused=_VISION_AND_AUDIO,
    ),
}
