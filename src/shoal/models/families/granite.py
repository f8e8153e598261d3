"""Granite 3 and 4: a llama with four multipliers, which may have Mamba-2 layers and experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from shoal.models import maths
from shoal.models.building.attention import read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import DENSE, read_activation, read_experts, read_mlp, shared_names
from shoal.models.building.gguf_config import gguf_config, layer_values
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.recurrent import read_mamba2
from shoal.models.parts import FeedForward, Mamba2, Mixer, Mlp, TopKRouting
from shoal.models.spec import Model

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")  # old and new spellings


def _build(builder: ModelBuilder, *, usual_layer: str) -> Model:
    config = builder.config
    rotary = config.require("position_embedding_type", "nope", "rope") == "rope"

    def mixer(layer: Scope) -> Mixer:
        if builder.layer_type(layer.index, usual_layer, *_MAMBA, *_ATTENTION) in _MAMBA:
            return _mamba(layer)
        heads = read_heads(layer, rotary=rotary, scale=config.number("attention_multiplier", 1.0))
        return read_attention(layer, heads, gguf_interleaved=True)

    return builder.model(
        lambda layer: pre_norm_layer(layer, mixer(layer), _feed_forward(layer)),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def _mamba(layer: Scope) -> Mamba2:
    config, heads = layer.config, layer.config.count("mamba_n_heads", 128)
    is_stated = config.get("mamba_d_head", "auto") != "auto"
    size = config.count("mamba_d_head") if is_stated else config.count("mamba_expand", 2) * layer.builder.width // heads
    return read_mamba2(
        layer,
        "mamba",
        heads=heads,
        head_size=size,
        groups=config.count("mamba_n_groups", 1),
        state_width=config.count("mamba_d_state", 256),
        taps=config.count("mamba_d_conv", 4),
    )


def _feed_forward(layer: Scope) -> FeedForward:
    config, module = layer.config, "block_sparse_moe"
    if not (count := config.count("num_local_experts", 0, least=0)):
        return _shared_mlp(layer) or read_mlp(layer, layer.outputs(DENSE[0]))
    routing = TopKRouting(active=config.count("num_experts_per_tok", 2))
    router = "router" if layer.has(f"{module}.router") else "router.layer"
    experts = read_experts(layer, count, routing, module=module, names=("w1", "w3", "w2"), router=router)
    return replace(experts, shared=_shared_mlp(layer))


def _shared_mlp(layer: Scope) -> Mlp | None:
    """The MLP that every token goes through, beside any routed experts."""
    if layer.has((names := shared_names("shared_mlp"))[0]):
        return read_mlp(layer, layer.outputs(names[0]), names)
    if not layer.has("shared_mlp.input_linear"):
        return None
    inner = layer.config.count("shared_intermediate_size", 1024)
    gate, up = layer.fused("shared_mlp.input_linear", inner, inner)
    return Mlp(up, layer.linear("shared_mlp.output_linear", layer.builder.width, inner), gate, read_activation(layer))


def _usual_keys(config: CheckpointConfig) -> Mapping[str, Any]:
    return {"layer_types": config.get("layer_types", config.get("layers_block_type"))}


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config = gguf_config(keys, tensors)
    kv_heads = layer_values(keys, "attention.head_count_kv", config["num_attention_heads"])
    if not all(kv_heads):
        config |= {
            "mamba_n_heads": keys.count("ssm.time_step_rank"),
            "mamba_d_head": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
            "mamba_n_groups": keys.count("ssm.group_count"),
            "mamba_d_state": keys.count("ssm.state_size"),
            "mamba_d_conv": keys.count("ssm.conv_kernel"),
        }
    return config | {
        "layer_types": ["attention" if each else "mamba" for each in kv_heads],
        "num_local_experts": keys.count("expert_count", 0, least=0),
        # llama.cpp keeps Granite's switch for RoPE in this key.
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "attention_multiplier": keys.get("attention.scale") or maths.inverse_sqrt(max(config["head_dim"], 1)),
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


_ROTARY, _SPARSE = {"position_embedding_type": "rope"}, {"num_local_experts": 8}
_family = partial(Family, partial(_build, usual_layer="attention"), gguf_config=_gguf_config)

# A granitemoehybrid model with no Mamba-2 layer is "granite" or "granitemoe" in GGUF.
FAMILIES = {
    "granite": _family(_ROTARY, "granite"),
    "granitemoe": _family(_ROTARY | _SPARSE, "granitemoe"),
    "granitemoeshared": _family(_ROTARY | _SPARSE),
    "granitemoehybrid": Family(
        partial(_build, usual_layer="mamba"), _SPARSE, "granitehybrid", _gguf_config, usual_keys=_usual_keys
    ),
}
