"""Gemma 3."""

import math
from typing import Any

from shoal.models.building.attention import is_windowed, read_attention, read_heads
from shoal.models.building.builder import VISION_PREFIXES, Family, ModelBuilder, Scope, sandwich_layer
from shoal.models.building.feed_forward import read_mlp
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.spec import Layer, Model


def _build(builder: ModelBuilder) -> Model:
    builder.config.require("use_bidirectional_attention", False)
    builder.norm_offset = True
    bidirectional = builder.architecture == "gemma3"  # as LLaVA's text model, it reads pictures causally

    def layer(scope: Scope) -> Layer:
        windowed = is_windowed(scope, (scope.index + 1) % scope.config.count("sliding_window_pattern", 6) > 0)
        heads = read_heads(scope, windowed=windowed, norms=True, bidirectional_pictures=bidirectional)
        return sandwich_layer(scope, read_attention(scope, heads), read_mlp(scope))

    return builder.model(layer, embedding_scale=math.sqrt(builder.width))


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    # The 27B model scales its scores by width / heads, not head_dim. In GGUF, only its depth identifies it.
    by_width = keys.count("embedding_length") // keys.count("attention.head_count")
    return plain_gguf_config(keys, tensors) | {
        "query_pre_attn_scalar": by_width if keys.count("block_count") == 62 else keys.count("attention.key_length"),
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000.0),
        "sliding_window_pattern": keys.count("attention.sliding_window_pattern", 6),
    }


_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_theta": 1e6,
    "rope_local_base_freq": 10000.0,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}

FAMILIES = {
    "gemma3_text": Family(_build, _DEFAULTS, "gemma3", _gguf_config, wrappers=("gemma3",), unused=VISION_PREFIXES),
}
