"""Nemotron-H and Nemotron 3, where each layer is only one of Mamba-2, attention without RoPE, an MLP and experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shoal.models.building.attention import read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, MtpNames, Scope, read_mtp
from shoal.models.building.feed_forward import read_experts
from shoal.models.building.gguf_config import gguf_config, layer_values
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.recurrent import read_mamba2
from shoal.models.parts import Attention, Experts, Mlp, TopKRouting
from shoal.models.spec import Layer, Model

_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_ATTENTION = (
    ("mixer.q_proj", "attn_q"),
    ("mixer.k_proj", "attn_k"),
    ("mixer.v_proj", "attn_v"),
    ("mixer.o_proj", "attn_output"),
)
_OLDER_KEYS = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "head_dim": "attention_head_dim"}


def _build(builder: ModelBuilder) -> Model:
    builder.config.require("sliding_window", None)
    builder.config.require("block_configs", None)
    if not builder.is_gguf:
        builder.root = Scope(builder, builder.tensors.prefix("norm_f.weight", "backbone."))
    return builder.model(_layer, embedding=("embeddings", "token_embd"), final_norm=("norm_f", "output_norm"))


def _layer(layer: Scope) -> Layer:
    config, norm = layer.config, layer.norm(("norm", "attn_norm"))
    match layer.builder.layer_type(layer.index, *_PATTERN.values(), "linear_attention", "full_attention"):
        case "mlp":
            return Layer(mlp_norm=norm, mlp=_mlp(layer, "mixer", ""))
        case "moe":
            return Layer(mlp_norm=norm, mlp=_experts(layer))
        case "attention" | "full_attention":
            return Layer(mixer_norm=norm, mixer=_attention(layer))
    mixer = read_mamba2(
        layer,
        "mixer",
        heads=config.count("mamba_num_heads", 128),
        head_size=config.count("mamba_head_dim", 64),
        groups=config.count("n_groups", 8),
        state_width=config.count("ssm_state_size", 128),
        taps=config.count("conv_kernel", 4),
    )
    return Layer(mixer_norm=norm, mixer=mixer)


def _attention(layer: Scope) -> Attention:
    return read_attention(layer, read_heads(layer, rotary=False), names=_ATTENTION)


def _mtp(builder: ModelBuilder, model: Model) -> Model | None:
    """The MTP head is attention and then experts: two layers in safetensors, and one block in GGUF."""
    if builder.is_gguf:  # it routes with the settings of the model's last layer of experts
        like = max((index for index, layer in enumerate(model.layers) if isinstance(layer.mlp, Experts)), default=0)
        whole = first = second = Scope(builder, f"blk.{model.spec.layers}.", like)
    else:
        whole, first, second = (Scope(builder, f"mtp.layers.{index}") for index in ("", "0.", "1."))

    def layers() -> list[Layer]:
        mixer_norm, mlp_norm = first.norm(("norm", "attn_norm")), second.norm(("norm", "post_attention_norm"))
        return [Layer(mixer_norm=mixer_norm, mixer=_attention(first), mlp_norm=mlp_norm, mlp=_experts(second))]

    return read_mtp(model, whole, MtpNames("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"), layers)


def _mlp(layer: Scope, module: str, gguf_suffix: str) -> Mlp:
    """The width is taken from the tensors, since in pruned models it differs from layer to layer."""
    up, down = ((f"{module}.{role}_proj", f"ffn_{role}{gguf_suffix}") for role in ("up", "down"))
    inner, activation = layer.outputs(up), layer.config.activation("mlp_hidden_act", "relu2")
    return Mlp(layer.linear(up, inner), layer.linear(down, layer.builder.width, inner), None, activation)


def _experts(layer: Scope) -> Experts:
    config, width = layer.config, layer.builder.width
    count, groups = layer.outputs(("mixer.gate", "ffn_gate_inp")), config.count("n_group", 1)
    listed = config.get("active_experts")  # by layer, from GGUF
    active = listed[layer.index] if layer.builder.is_gguf else config.count("num_experts_per_tok", 2)
    active_groups = config.count("topk_group", 1)
    if count % groups or active_groups > groups or (groups > 1 and count < 2 * groups):
        raise config.invalid("n_group", f"at least topk_group, and equal groups of two or more of {count} experts,")
    if not 0 < active <= count // groups * active_groups:
        raise config.invalid("num_experts_per_tok", "at most the number of experts that a token may choose from")
    routing = TopKRouting(
        active=active,
        scoring="sigmoid",
        normalised=bool(config.get("norm_topk_prob", True)),
        epsilon=1e-20,
        selection_bias=layer.tensor(("mixer.gate.e_score_correction_bias", "exp_probs_b.bias"), count),
        groups=groups,
        active_groups=active_groups,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    latent, latent_width = None, config.count("moe_latent_size", 0, least=0)
    if latent_width:
        into = layer.linear(("mixer.fc1_latent_proj", "ffn_latent_down"), latent_width)
        latent = into, layer.linear(("mixer.fc2_latent_proj", "ffn_latent_up"), width, latent_width)
    shared = _mlp(layer, "mixer.shared_experts", "_shexp")
    experts = read_experts(
        layer,
        count,
        routing,
        inner=layer.outputs("ffn_up_exps") if layer.builder.is_gguf else config.count("moe_intermediate_size", 7688),
        module="mixer",
        names=(None, "up_proj", "down_proj"),
        width=latent_width,
        activation=shared.activation,
    )
    return replace(experts, shared=shared, latent=latent)


def _usual_keys(config: CheckpointConfig) -> Mapping[str, Any]:
    types = config.items("layers_block_type") or config.items("layer_types")
    pattern = config.get("hybrid_override_pattern")
    if not types:
        if not (isinstance(pattern, str) and pattern and set(pattern) <= set(_PATTERN)):
            raise config.invalid("hybrid_override_pattern", f"one of {' '.join(_PATTERN)} for each layer")
        types = [_PATTERN[letter] for letter in pattern]
    older = {key: config.get(name) for key, name in _OLDER_KEYS.items() if config.get(name) and not config.get(key)}
    return older | {
        "head_dim": config.get("head_dim", older.get("head_dim", 128)),
        "layer_types": types,
        "num_hidden_layers": len(types),
        "rms_norm_eps": config.number("layer_norm_epsilon", 1e-5),
    }


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    sizes = zip(layer_values(keys, "feed_forward_length"), layer_values(keys, "attention.head_count_kv"), strict=True)

    def layer_type(inner: int, kv_heads: int) -> str:
        if inner:
            return "moe" if keys.get("expert_count") else "mlp"
        return "attention" if kv_heads else "mamba"

    return gguf_config(keys, tensors) | {
        "layer_types": [layer_type(inner, kv_heads) for inner, kv_heads in sizes],
        "mamba_num_heads": keys.count("ssm.time_step_rank"),
        "mamba_head_dim": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
        "n_groups": keys.count("ssm.group_count"),
        "ssm_state_size": keys.count("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
        "active_experts": layer_values(keys, "expert_used_count", 0),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "moe_latent_size": keys.get("moe_latent_size"),
    }


_DEFAULTS = {"vocab_size": 131072, "num_key_value_heads": 8, "max_position_embeddings": 4096}

FAMILIES = {
    "nemotron_h": Family(
        _build,
        _DEFAULTS,
        "nemotron_h",
        _gguf_config,
        unused=("mtp.",),
        usual_keys=_usual_keys,
        gguf_aliases=("nemotron_h_moe",),
        mtp=_mtp,
    )
}
