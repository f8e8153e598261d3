"""Ministral 3 and Devstral 2: Mistral with YaRN, and a scale of the queries that grows with the position."""

from dataclasses import replace
from typing import Any

from shoal.models.building.builder import ModelBuilder
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.families import llama
from shoal.models.spec import Model

_MISTRAL = llama.FAMILIES["mistral"]


def _build(builder: ModelBuilder) -> Model:
    builder.config.require("is_causal", True)  # refuses the bidirectional embedders that are built on it
    return _MISTRAL.build(builder)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    keys.require("attention.scale", 0)
    multiplier = "rope.scaling.yarn_log_multiplier"
    config = plain_gguf_config(keys.without(multiplier), tensors)
    config["rope_scaling"] |= {
        "mscale": 1.0,
        "mscale_all_dim": keys.get(multiplier),
        "llama_4_scaling_beta": keys.get("attention.temperature_scale"),
    }
    return config


_DEFAULTS = {
    "vocab_size": 131072,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "default_rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}

# Mistral Small is the same wrapper around "mistral", and is "mistral3" or "llama" in GGUF.
FAMILIES = {
    "ministral3": replace(
        _MISTRAL, build=_build, defaults=_DEFAULTS, gguf="mistral3", gguf_config=_gguf_config, wrappers=()
    ),
}
