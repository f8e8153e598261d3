"""Mistral Small 4: DeepSeek's latent attention, softmax routers, and queries that grow with the position."""

from collections.abc import Mapping
from typing import Any

from shoal.models.building.builder import VISION_PREFIXES, Family, ModelBuilder
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.families.deepseek import build_sparse, latent_gguf_config, latent_layer
from shoal.models.spec import Model


def _build(builder: ModelBuilder) -> Model:
    builder.config.require("n_group", 1)
    return build_sparse(builder, latent_layer)


def _usual_keys(config: CheckpointConfig) -> Mapping[str, Any]:
    """Its `partial_rotary_factor` is the rotated part's share of a head, and all of that part rotates."""
    rotary = config.count("qk_rope_head_dim")
    config.section("rope_parameters").require(
        "partial_rotary_factor", rotary / (rotary + config.count("qk_nope_head_dim"))
    )
    given = config.get("rope_parameters")
    return {"scoring_func": "softmax", "rope_parameters": given and given | {"partial_rotary_factor": 1}}


_DEFAULTS = {
    "vocab_size": 131072,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "max_position_embeddings": 1048576,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "default_rope_parameters": {
        "rope_type": "yarn",
        "factor": 128.0,
        "original_max_position_embeddings": 8192,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}

# Its checkpoints are in Mistral 3's wrapper.
FAMILIES = {
    "mistral4": Family(
        _build, _DEFAULTS, "mistral4", latent_gguf_config, unused=VISION_PREFIXES, usual_keys=_usual_keys
    )
}
