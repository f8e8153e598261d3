"""The first Gemma, and Gemma 2, which caps attention's scores as well as its logits."""

import math
from dataclasses import replace
from typing import Any

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer, sandwich_layer
from shoal.models.building.feed_forward import read_mlp
from shoal.models.building.gguf_config import gguf_config, window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.spec import Layer, Model


def _first(builder: ModelBuilder) -> Model:
    builder.config.require("use_bidirectional_attention", False)
    builder.norm_offset = True

    def layer(scope: Scope) -> Layer:
        mlp = read_mlp(scope)
        if mlp.activation == "gelu":  # which its published configs say, and mean the approximation by
            mlp = replace(mlp, activation="gelu_tanh")
        return pre_norm_layer(scope, read_attention(scope, read_heads(scope)), mlp)

    return builder.model(layer, embedding_scale=math.sqrt(builder.width))


def _build(builder: ModelBuilder) -> Model:
    config = builder.config
    config.require("use_bidirectional_attention", False)
    builder.norm_offset = True
    score_cap, logit_cap = (
        config.number(key) if config.get(key) else None for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )

    def layer(scope: Scope) -> Layer:
        heads = read_heads(scope, windowed=is_windowed(scope, scope.index % 2 == 0), score_cap=score_cap)
        return sandwich_layer(scope, read_attention(scope, heads), read_mlp(scope))

    return builder.model(layer, embedding_scale=math.sqrt(builder.width), logit_cap=logit_cap)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = gguf_config(keys.without("attn_logit_softcapping"), tensors)
    keys.require("rope.freq_base_swa", config["rope_theta"])
    # The 27B model scales its scores by width / heads, not head_dim. In GGUF, only its depth identifies it.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": by_width if config["num_hidden_layers"] == 46 else config["head_dim"],
        "layer_types": window_types(keys, 2),
        "sliding_window": config["sliding_window"] or _DEFAULTS["sliding_window"],
        **{key: keys.get(key, _DEFAULTS[key]) for key in ("attn_logit_softcapping", "final_logit_softcapping")},
    }


_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_FIRST = {
    "vocab_size": 256000,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}

FAMILIES = {"gemma": Family(_first, _FIRST, "gemma"), "gemma2": Family(_build, _DEFAULTS, "gemma2", _gguf_config)}
