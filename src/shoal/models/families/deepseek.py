"""DeepSeek V3, and GLM-4.7-Flash, which shares its architecture: latent attention, sigmoid routers, shared experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shoal.models.building.attention import read_latent_attention
from shoal.models.building.builder import Family, ModelBuilder, MtpNames, Scope, pre_norm_layer, read_mtp
from shoal.models.building.feed_forward import read_experts, read_mlp, shared_names
from shoal.models.building.gguf_config import GGUF_SIGMOID, GGUF_SOFTMAX, gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Experts, FeedForward, TopKRouting
from shoal.models.spec import Layer, Model

_SELECTION_BIAS = "mlp.gate.e_score_correction_bias", "exp_probs_b.bias"

ReadLayer = Callable[[Scope, FeedForward], Layer]  # given its MLP


def build_sparse(builder: ModelBuilder, read_layer: ReadLayer) -> Model:
    """A model with DeepSeek's experts, after a few dense layers."""
    config = builder.config
    config.require("moe_layer_freq", 1)
    config.require("topk_method", "noaux_tc")
    model = builder.model(lambda scope: read_layer(scope, _experts(scope) if is_sparse(scope) else read_mlp(scope)))
    # Layers after the last are the MTP head, which `read_last_as_mtp` reads separately.
    layers = model.spec.layers
    extra = min(config.count("num_nextn_predict_layers", config.get("num_mtp_layers", 1), least=0), layers)
    builder.tensors.skip(*(f"{builder.root.name('layers')}.{layers + i}." for i in range(extra)))
    return model


def read_last_as_mtp(builder: ModelBuilder, model: Model, read_layer: ReadLayer) -> Model | None:
    """The MTP head is stored as one more layer. Its copies of the embedding and the LM head are not read."""
    scope = Scope(builder, f"{builder.root.name(('layers', 'blk'))}.{model.spec.layers}.", model.spec.layers)
    return read_mtp(model, scope, MtpNames(), lambda: [read_layer(scope, _experts(scope))])


def is_sparse(layer: Scope) -> bool:
    config, kinds = layer.config, layer.config.items("mlp_layer_types")
    if kinds and (len(kinds) != config.count("num_hidden_layers") or any(x not in ("dense", "sparse") for x in kinds)):
        raise config.invalid("mlp_layer_types", "dense or sparse for each layer")
    first = config.count("first_k_dense_replace", 0, least=0)
    return bool(kinds[layer.index] == "sparse") if kinds else layer.index >= first


def latent_layer(layer: Scope, mlp: FeedForward) -> Layer:
    return pre_norm_layer(layer, read_latent_attention(layer), mlp)


def _build(builder: ModelBuilder) -> Model:
    if not builder.is_gguf:  # DeepSeek V2 ranks its groups in another way
        builder.config.require("scoring_func", "sigmoid")
    return build_sparse(builder, latent_layer)


def _experts(layer: Scope) -> Experts:
    config = layer.config
    count, inner = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    shared = config.count("n_shared_experts", 0, least=0)
    experts = read_experts(layer, count, _routing(layer, count), inner=inner)
    if not shared:
        return experts
    return replace(experts, shared=read_mlp(layer, shared * inner, shared_names("mlp.shared_experts")))


def _routing(layer: Scope, count: int) -> TopKRouting:
    config = layer.config
    routing = TopKRouting(
        active=config.count("num_experts_per_tok"),
        normalised=bool(config.get("norm_topk_prob")),
        epsilon=1e-20,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    if config.get("scoring_func") == "softmax":
        return routing
    groups, active_groups = config.count("n_group", 1), config.count("topk_group", 1)
    if count % groups or (groups > 1 and count < 2 * groups):
        raise config.invalid("n_group", "a number of equal groups, with two experts or more in each")
    if active_groups > groups or active_groups * (count // groups) < routing.active:
        raise config.invalid("topk_group", "a number of groups that hold enough experts for a token")
    has_bias = not layer.builder.is_gguf or layer.shape(_SELECTION_BIAS)
    bias = layer.tensor(_SELECTION_BIAS, count) if has_bias else None
    return replace(routing, scoring="sigmoid", selection_bias=bias, groups=groups, active_groups=active_groups)


def latent_gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    multiplier = "rope.scaling.yarn_log_multiplier"
    config = gguf_config(keys.without(multiplier), tensors)
    if keys.get(multiplier):  # a tenth of mscale_all_dim, which is equal to mscale in every published model
        config["rope_scaling"] |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * keys.number(multiplier))
    if keys.get("attention.temperature_scale"):
        trained = keys.count("rope.scaling.original_context_length", keys.get("context_length"))
        keys.require("attention.temperature_length", trained)
        config["rope_scaling"]["llama_4_scaling_beta"] = keys.number("attention.temperature_scale")
    # Files with one attn_kv_b have the sizes of the expanded heads under the plain keys.
    key, value = (
        keys.count(f"attention.{name}_length_mla", keys.get(f"attention.{name}_length")) for name in ("key", "value")
    )
    rotary = keys.count("rope.dimension_count")
    config |= {
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": value,
        "partial_rotary_factor": 1.0,
    }
    return config | gguf_routing(keys, tensors, config)


def gguf_routing(keys: CheckpointConfig, tensors: TensorLoader, config: dict[str, Any]) -> dict[str, Any]:
    """Older files lack some keys. A selection bias then implies sigmoid scoring, and V3's sizes imply its groups."""
    first_sparse = keys.count("leading_dense_block_count", 0, least=0)
    has_bias = f"blk.{first_sparse}.{_SELECTION_BIAS[1]}" in tensors
    gating = keys.require("expert_gating_func", 0, GGUF_SOFTMAX, GGUF_SIGMOID)
    is_sigmoid = gating == GGUF_SIGMOID if gating else has_bias
    if not is_sigmoid:  # DeepSeek V2 ranks its groups in another way
        keys.require("expert_group_count", 1, 0)
    is_v3 = (config["num_hidden_layers"], config.get("num_local_experts"), config["vocab_size"]) == (61, 256, 129280)
    return {
        "num_nextn_predict_layers": 0,  # `gguf_config` has left them out
        "first_k_dense_replace": first_sparse,
        "scoring_func": "sigmoid" if is_sigmoid else "softmax",
        "n_routed_experts": config.get("num_local_experts"),
        "n_shared_experts": keys.count("expert_shared_count", 0, least=0),
        "n_group": keys.get("expert_group_count") or (8 if is_v3 else 1),
        "topk_group": keys.get("expert_group_used_count") or (4 if is_v3 else 1),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
    }


_COMMON = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_DEEPSEEK = _COMMON | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_GLM = _COMMON | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
}

_mtp = partial(read_last_as_mtp, read_layer=latent_layer)

# Both are "deepseek2" in GGUF.
FAMILIES = {
    "deepseek_v3": Family(_build, _DEEPSEEK, "deepseek2", latent_gguf_config, mtp=_mtp),
    "glm4_moe_lite": Family(_build, _GLM, mtp=_mtp),
}
