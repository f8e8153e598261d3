"""Translates a GGUF file's metadata to the keys of transformers' config.json, so that one function builds both."""

from typing import Any

from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.rope import UNROTATED

GGUF_SOFTMAX, GGUF_SIGMOID = 1, 2  # values of expert_gating_func

_MAX_LAYERS = 4096
_ROPE_TENSORS = {"divisors": "rope_freqs", "long_factor": "rope_factors_long", "short_factor": "rope_factors_short"}
_ROPE_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}


def plain_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    """`gguf_config` for a family with no soft cap on its logits, no shared experts, and values as wide as its keys."""
    config = gguf_config(keys, tensors)
    keys.require("attention.value_length", config["head_dim"])
    for key in ("final_logit_softcapping", "expert_shared_count"):
        keys.require(key, 0)
    return config


def layer_values(keys: CheckpointConfig, key: str, default: int | None = None) -> list[int]:
    """A count for each of the model's layers, from a key that has a list or one value for all."""
    blocks, values = keys.count("block_count"), keys.get(key, default)
    if blocks > _MAX_LAYERS:
        raise keys.invalid("block_count", f"at most {_MAX_LAYERS}")
    values = values if isinstance(values, list) else [values] * blocks
    if len(values) != blocks or not all(isinstance(each, int) and each >= 0 for each in values):
        raise keys.invalid(key, "a count, or one for each layer,")
    return values[: _layer_count(keys)]


def window_types(keys: CheckpointConfig, period: int, *, full_first: bool = False) -> list[str]:
    """layer_types, from a flag for each layer or from a period whose last layer, or first, has no window."""
    key = "attention.sliding_window_pattern"
    windowed = layer_values(keys, key, period)
    if not isinstance(keys.get(key), list):
        windowed = [(index + (not full_first)) % each if each else 1 for index, each in enumerate(windowed)]
    return ["sliding_attention" if each else "full_attention" for each in windowed]


def window_rope(keys: CheckpointConfig, head_size: int, base: float) -> dict[str, Any]:
    """The keys that give the layers with a window a RoPE of their own, with no scaling. `base` is the default."""
    share = (keys.count("rope.dimension_count_swa", keys.get("rope.dimension_count", head_size)) + 0.5) / head_size
    return {
        "rope_local_base_freq": keys.number("rope.freq_base_swa", base),
        "rope_parameters": {"sliding_attention": {"partial_rotary_factor": share}},
    }


def _layer_count(keys: CheckpointConfig) -> int:
    """The model's own layers. Any further blocks are its MTP head."""
    if (layers := keys.count("block_count") - keys.count("nextn_predict_layers", 0, least=0)) < 1:
        raise keys.invalid("nextn_predict_layers", "a number below block_count")
    return layers


def gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    """Translate the keys that mean the same in every family. Where layers differ in a size, this gives the largest."""
    width, heads = keys.count("embedding_length"), max(*layer_values(keys, "attention.head_count"), 1)
    inner = max(layer_values(keys, "feed_forward_length", 0))
    tensors.skip(*(f"blk.{index}." for index in range(_layer_count(keys), keys.count("block_count"))))
    head_size = keys.count("attention.key_length", width // heads)
    keys.require("attention.causal", True)
    for key in ("attn_logit_softcapping", "attention.clamp_kqv"):
        keys.require(key, 0)
    rotary_size, table = keys.count("rope.dimension_count", head_size), tensors.shape("token_embd.weight")
    config = {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": max(layer_values(keys, "attention.head_count_kv", heads)),
        "head_dim": head_size,
        "num_hidden_layers": _layer_count(keys),
        "intermediate_size": inner,
        "vocab_size": max(table[0], 1) if table else 1,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", keys.get("attention.layer_norm_epsilon")),
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": keys.count("attention.sliding_window", 0, least=0) or None,
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "partial_rotary_factor": (rotary_size + 0.5) / head_size,  # the half is lost when `read_rope` rounds down
        "rope_scaling": _scaling(keys, tensors, rotary_size),
    }
    if keys.get("expert_count"):
        config["num_local_experts"] = keys.count("expert_count")
        config["num_experts_per_tok"] = keys.get("expert_used_count")
        config["moe_intermediate_size"] = max(layer_values(keys, "expert_feed_forward_length", inner))
    return config


def _scaling(keys: CheckpointConfig, tensors: TensorLoader, rotary_size: int) -> dict[str, Any]:
    kind = keys.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    keys.require("rope.scaling.yarn_log_multiplier", 0)
    scaling = {name: keys.get(f"rope.scaling.{key}") for name, key in _ROPE_KEYS.items()}
    for name, tensor in _ROPE_TENSORS.items():
        if f"{tensor}.weight" in tensors:
            scaling[name] = tensors.take(f"{tensor}.weight", rotary_size // 2).dense().clip(max=2 * UNROTATED).tolist()
    if "long_factor" in scaling:
        scaling["attention_factor"] = keys.number("rope.scaling.attn_factor", 1.0)
    else:
        keys.require("rope.scaling.attn_factor", 1)
    if kind == "linear" and "long_factor" not in scaling:
        scaling["factor"] = keys.number("rope.scaling.factor", keys.get("rope.scale_linear", 1.0))
    scaling = {name: value for name, value in scaling.items() if value is not None}
    return scaling | {"rope_type": "default" if kind == "none" else kind}
