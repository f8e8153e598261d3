"""Families that mix attention with recurrent layers."""

import json
import re

from tests.expected.record.case import VOCABULARY, Case, GgufLayout, Published
from tests.support.tiny_models import recorded

_COMMON = VOCABULARY | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def _of(model_type, architecture, *parts, **keys):
    config = {"model_type": model_type, "architectures": [architecture]}
    return config | {key: value for part in (*parts, keys) for key, value in part.items()}


def _as_quantised(metadata, tensors):
    """llama-quantize leaves out a tensor's outer axes of size 1."""
    for entry in tensors.values():
        entry[1] = entry[1][1:] if entry[1][0] == 1 else entry[1]


_QWEN = _COMMON | {
    "head_dim": 32,
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
}
_MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_QWEN35 = _QWEN | {"rope_parameters": _MROPE | {"rope_type": "default", "rope_theta": 1e4}}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
_QWEN35_MOE = {key: value for key, value in (_QWEN35 | _QWEN_EXPERTS).items() if key != "intermediate_size"}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
_ONE_MTP_LAYER = {"mtp_num_hidden_layers": 1, "attn_output_gate": True}
_LESS_ONE = {r"^(?!blk|output_norm).*(?<!linear_attn\.)norm\.weight": (-0.5, 0.5)}


def _add_qwen_mtp(tensors):
    """A layer of full attention, and what joins its two inputs. transformers neither saves nor loads them."""
    tensors |= {
        f"mtp.layers.0.{name.split('.2.', 1)[1]}": each for name, each in tensors.items() if "layers.2." in name
    }
    tensors |= {f"mtp.{name}.weight": ["F32", [64]] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    tensors["mtp.fc.weight"] = ["F32", [64, 128]]


def _stack_experts(tensors):
    """As Qwen3.5's mixtures are published. transformers saves each expert apart."""
    for first in [name for name in tensors if re.match(r"model\..*\.experts\.0\.up_proj", name)]:
        format, (inner, width) = tensors[first]
        module = first.removesuffix("0.up_proj.weight")
        count = len([tensors.pop(name) for name in list(tensors) if name.startswith(module)]) // 3
        tensors[f"{module}gate_up_proj"] = [format, [count, 2 * inner, width]]
        tensors[f"{module}down_proj"] = [format, [count, width, inner]]


def _qwen35_moe_published(tensors):
    _add_qwen_mtp(tensors)
    _stack_experts(tensors)


def _qwen35_unmerged(metadata, tensors):
    del metadata["qwen35.attention.recurrent_layers"]
    metadata["qwen35.full_attention_interval"][0] = 3
    parts = {"attn_qkv_gate": {"attn_qkv": 320, "attn_gate": 192}, "ssm_beta_alpha": {"ssm_beta": 6, "ssm_alpha": 6}}
    for name in [name for name in tensors if name.split(".")[-2] in parts]:
        del tensors[name]
        merged = name.split(".")[-2]
        tensors |= {name.replace(merged, part): ["F32", [rows, 64]] for part, rows in parts[merged].items()}


def _qwen3_next_first(metadata, tensors):
    for name in [name for name in tensors if "attn_gate" in name]:
        del tensors[name], tensors[name.replace("attn_gate", "attn_qkv")]
        tensors[name.replace("attn_gate", "ssm_in")] = ["F32", [512, 64]]


_FUSED = ["--no-mtp", "--fuse-qkv", "--fuse-gate-up-exps"]
_QWEN_CASES = {
    "qwen3_5": Case(
        _of(
            "qwen3_5",
            "Qwen3_5ForConditionalGeneration",
            text_config=_QWEN35 | _ONE_MTP_LAYER | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
            vision_config=_QWEN_TOWER,
            tie_word_embeddings=True,
        ),
        ranges=_LESS_ONE,
        edit=_add_qwen_mtp,
    ),
    "qwen3_5_text": Case(
        _of("qwen3_5_text", "Qwen3_5ForCausalLM", _QWEN35),
        ranges=_LESS_ONE,
        native=True,
        gguf={
            "default": GgufLayout(["--no-mtp"]),
            "fused": GgufLayout(_FUSED),
            "unmerged": GgufLayout(["--no-mtp"], _qwen35_unmerged),
        },
    ),
    "qwen3_5_moe": Case(
        _of(
            "qwen3_5_moe",
            "Qwen3_5MoeForConditionalGeneration",
            text_config=_QWEN35_MOE | _ONE_MTP_LAYER | {"model_type": "qwen3_5_moe_text"},
            vision_config=_QWEN_TOWER,
        ),
        ranges=_LESS_ONE,
        edit=_qwen35_moe_published,
    ),
    "qwen3_5_moe_text": Case(
        _of("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _QWEN35_MOE),
        ranges=_LESS_ONE,
        native=True,
        gguf={"default": GgufLayout(["--no-mtp"]), "fused": GgufLayout(_FUSED, _as_quantised)},
    ),
    "qwen3_next": Case(
        _of("qwen3_next", "Qwen3NextForCausalLM", _QWEN, _QWEN_EXPERTS, partial_rotary_factor=0.25, rope_theta=1e4),
        ranges=_LESS_ONE,
        edit=_add_qwen_mtp,
        gguf={"default": GgufLayout(), "first": GgufLayout(["--no-mtp"], _qwen3_next_first)},
    ),
    "qwen3_next_variant": Case(
        _of(
            "qwen3_next",
            "Qwen3NextForCausalLM",
            _QWEN,
            _QWEN_EXPERTS,
            linear_value_head_dim=16,
            linear_conv_kernel_dim=3,
            layer_types=["full_attention", "linear_attention"] * 2,
            norm_topk_prob=False,
            mlp_only_layers=[1],
            attention_bias=True,
        ),
        ranges=_LESS_ONE,
        native=True,
        gguf={},
    ),
}

_QWEN4 = {
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 96,
    "indexer_compress_ratio": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "ngram_size": 3,
    "heads_per_ngram": 1,
    "ple_conv_kernel_size": 4,
    "ngram_vocab_size_base": 300,
    "split_ngram_parts": 4,
    "eos_token_id": 47,  # which is among the recorded tokens
}
_QWEN4_RANGES = {
    r"^(?!blk|output_hc).*(?<!linear_attn\.)norm(_\w+)?\.weight": (-0.5, 0.5),
    r"norm(_\w+)?\.weight": (0.5, 1.5),
    r"ngram_embedding|per_layer_token_embd": (-1, 1),
    r"mix_weight_down|inject|hc_\w*down": (-0.4, 0.4),
    r"(?<!indexer\.)(q_proj|attn_q)\.": (-0.5, 0.5),
}


def _add_qwen4_mtp(tensors):
    _stack_experts(tensors)
    for name, entry in list(tensors.items()):
        if "layers.2." in name:
            tensors[f"mtp.layers.0.{name.split('.2.', 1)[1]}"] = entry
        elif "hyper_connection_mixer" in name:
            tensors[f"mtp.{name[name.index('hyper_connection_mixer') :]}"] = entry
    tensors |= {f"mtp.fc_{name}.weight": ["F32", [64, 64]] for name in ("embedding", "hidden")}
    tensors |= {
        f"mtp.pre_fc_norm_{name}.weight": ["F32", [size]] for name, size in (("embedding", 64), ("hidden", 192))
    }


def _qwen4(kind, architecture, text):
    text = text | {"model_type": f"{kind}_text"}
    return _of(kind, f"{architecture}ForConditionalGeneration", text_config=text, vision_config=_QWEN_TOWER)


_QWEN_CASES |= {
    "qwen4_exp": Case(
        _qwen4("qwen4_exp", "Qwen4Exp", _QWEN35_MOE | _QWEN4 | _ONE_MTP_LAYER),
        ranges=_QWEN4_RANGES,
        edit=_add_qwen4_mtp,
        gguf={"default": GgufLayout(raw_config=True)},
    ),
    "qwen4_moe": Case(
        _qwen4("qwen4_moe", "Qwen4Moe", _QWEN35_MOE | _QWEN4 | {"ple_layer_ids": [1, 4], "ngram_size": 2}),
        ranges=_QWEN4_RANGES,
        native=True,
        gguf={},
    ),
    "qwen4": Case(
        _qwen4(
            "qwen4",
            "Qwen4",
            _QWEN35
            | _QWEN4
            | {"ple_layer_ids": [], "output_gate_type": None, "indexer_compress_ratio": 8, "indexer_n_heads": 6}
            | {"layer_types": ["linear_attention", "full_attention"] * 2, "hc_count": 4},
        ),
        ranges=_QWEN4_RANGES,
        native=True,
        gguf={},
    ),
}

_LFM2 = _COMMON | {"conv_L_cache": 3, "norm_eps": 1e-5, "rope_theta": 1e6}
_LFM2_LAYERS = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
_LFM2_WIDTH = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32}
_LFM2_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_dense_layers": 1}
_SIGLIP2 = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _lfm2_window(metadata, tensors):
    metadata["lfm2.attention.sliding_window"] = [24, "UINT32"]


_LFM2_CASES = {
    "lfm2": Case(
        _of("lfm2", "Lfm2ForCausalLM", _LFM2, _LFM2_LAYERS, _LFM2_WIDTH, block_ff_dim=170, tie_embedding=True),
        gguf={"default": GgufLayout(), "window": GgufLayout(["--fuse-qkv"], _lfm2_window)},
    ),
    "lfm2_vl": Case(
        _of(
            "lfm2_vl",
            "Lfm2VlForConditionalGeneration",
            text_config=_LFM2 | _LFM2_WIDTH | {"model_type": "lfm2", "full_attn_idxs": [1, 3], "conv_bias": True},
            vision_config=_SIGLIP2 | {"model_type": "siglip2_vision_model", "patch_size": 2, "num_patches": 4},
            projector_hidden_size=16,
        ),
        gguf={},
    ),
    "lfm3": Case(
        _of(
            "lfm3",
            "Lfm3ForCausalLM",
            _COMMON,
            head_dim=32,
            sliding_window=40,
            layer_types=["conv", "sliding_attention", "full_attention", "conv"],
        ),
        native=True,
    ),
    "lfm2_moe": Case(_of("lfm2_moe", "Lfm2MoeForCausalLM", _LFM2, _LFM2_LAYERS, _LFM2_EXPERTS)),
    "lfm2_moe_variant": Case(
        _of(
            "lfm2_moe",
            "Lfm2MoeForCausalLM",
            _LFM2,
            _LFM2_LAYERS,
            _LFM2_EXPERTS,
            use_expert_bias=False,
            norm_topk_prob=False,
            routed_scaling_factor=1.5,
            tie_word_embeddings=False,
        ),
        native=True,
        gguf={},
    ),
}

_GRANITE = _COMMON | {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.125,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
_GRANITE_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
_GRANITE4 = _of(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    _GRANITE,
    layer_types=["mamba", "attention", "mamba", "mamba"],
    position_embedding_type="nope",
    mamba_n_heads=8,
    mamba_d_head=16,
    mamba_n_groups=1,
    mamba_d_state=32,
    mamba_d_conv=4,
    mamba_expand=2,
    mamba_chunk_size=32,
    shared_intermediate_size=96,
    num_local_experts=0,
    num_experts_per_tok=0,
    tie_word_embeddings=True,
)
_GRANITE_CASES = {
    "granite_hybrid": Case(
        _GRANITE4, gguf={"default": GgufLayout(), "fused": GgufLayout(["--fuse-qkv"], _as_quantised)}
    ),
    "granite_hybrid_moe": Case(_GRANITE4 | _GRANITE_EXPERTS | {"mamba_n_groups": 2}),
    "granite_hybrid_variant": Case(
        _GRANITE4
        | _GRANITE_EXPERTS
        | {"position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_n_groups": 4},
        native=True,
        gguf={},
    ),
    "granite_attention": Case(_GRANITE4 | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}),
    "granite": Case(_of("granite", "GraniteForCausalLM", _GRANITE)),
    "granite_moe": Case(_of("granitemoe", "GraniteMoeForCausalLM", _GRANITE, _GRANITE_EXPERTS)),
    "granite_moe_shared": Case(
        _of("granitemoeshared", "GraniteMoeSharedForCausalLM", _GRANITE, _GRANITE_EXPERTS, shared_intermediate_size=64)
    ),
}

_NEMOTRON = _of(
    "nemotron_h",
    "NemotronHForCausalLM",
    _COMMON,
    num_hidden_layers=5,
    head_dim=32,
    mamba_num_heads=8,
    mamba_head_dim=24,
    n_groups=2,
    ssm_state_size=32,
    conv_kernel=4,
    chunk_size=32,
    layer_norm_epsilon=1e-5,
    mlp_hidden_act="relu2",
)
_NEMOTRON_MOE = _NEMOTRON | {
    "mamba_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 96,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_NEMOTRON_LAYERS = {"layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"]}
_LATENT = {"moe_latent_size": 32, "moe_intermediate_size": 64, "n_group": 4, "topk_group": 2}


def _add_nemotron_mtp(tensors):
    for index, source in enumerate(("backbone.layers.3.", "backbone.layers.4.")):
        tensors |= {name.replace(source, f"mtp.layers.{index}."): each for name, each in tensors.items()}
    tensors |= {f"mtp.layers.{name}.weight": ["F32", [64]] for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    tensors["mtp.layers.0.eh_proj.weight"] = ["F32", [64, 128]]


def _nemotron_pruned(metadata, tensors):
    """The last layer has fewer and wider experts than the other."""
    metadata["nemotron_h_moe.expert_used_count"] = [[0, 3, 0, 0, 2], "ARRAY", "INT32"]
    metadata["nemotron_h_moe.expert_feed_forward_length"] = [[0, 32, 0, 0, 64], "ARRAY", "INT32"]
    shapes = {"ffn_gate_inp.weight": [6, 64], "exp_probs_b.bias": [6]}
    shapes |= {"ffn_up_exps.weight": [6, 64, 64], "ffn_down_exps.weight": [6, 64, 64]}
    tensors |= {f"blk.4.{name}": ["F32", shape] for name, shape in shapes.items()}


_NEMOTRON_CASES = {
    "nemotron_h": Case(_NEMOTRON | {"hybrid_override_pattern": "M-M*-"}, gguf={"default": GgufLayout(raw_config=True)}),
    "nemotron_h_moe": Case(
        _NEMOTRON_MOE | {"hybrid_override_pattern": "MEM*E"},
        gguf={"default": GgufLayout(), "pruned": GgufLayout(["--fuse-qkv"], _nemotron_pruned)},
    ),
    "nemotron_h_latent": Case(
        _NEMOTRON_MOE | _NEMOTRON_LAYERS | _LATENT | {"num_nextn_predict_layers": 1}, edit=_add_nemotron_mtp
    ),
    "nemotron_h_variant": Case(
        _NEMOTRON_MOE
        | _LATENT
        | {"hybrid_override_pattern": "*E-MM", "time_step_limit": [0.3, 0.9], "use_bias": True, "mlp_bias": True},
        native=True,
        gguf={},
    ),
}

CASES = _QWEN_CASES | _LFM2_CASES | _GRANITE_CASES | _NEMOTRON_CASES
CASES["example/bamba"] = Case(
    _of(
        "bamba",
        "BambaForCausalLM",
        _COMMON,
        {key: _GRANITE4[key] for key in _GRANITE4 if key.startswith("mamba_")},
        attn_layer_indices=[2],
    ),
    gguf={},
)

# Each one's config, and where that came from, are read from its manifest.
_NAMES = [
    "Qwen3.5-27B",
    "Qwen3.5-35B-A3B",
    "Qwen3.5-2B",
    "Qwen3-Next-80B-A3B",
    "LFM2-1.2B",
    "LFM2.5-8B-A1B",
    "granite-4.0-h-tiny",
    "granite-4.2-3b",
    "Nemotron-3-Nano-4B",
    "Nemotron-3-Nano-30B-A3B",
    "Nemotron-3-Super-120B-A12B",
    "Nemotron-H-56B",
]
_RECORDS = {name: json.loads((recorded.PUBLISHED / f"{name}.json").read_text()) for name in _NAMES}
PUBLISHED = {
    name: Published(record["config"], record["source"], _stack_experts if name == "Qwen3.5-35B-A3B" else None)
    for name, record in _RECORDS.items()
}
PUBLISHED["LFM3"] = Published(_of("lfm3", "Lfm3ForCausalLM"), "the defaults of transformers' config class")
_FLASH_NEXT = {
    "hidden_size": 2560,
    "num_hidden_layers": 4,  # of 48, since the rest are the same again
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
    "eos_token_id": 248044,
    "output_gate_type": "sigmoid",
    "rope_parameters": _MROPE | {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
_QUOTED = "the sizes in config.json, as other engines' public tests quote them"
PUBLISHED |= {
    "Qwen3.8-Flash-Next": Published(_qwen4("qwen4_exp", "Qwen4Exp", _FLASH_NEXT), _QUOTED, _stack_experts),
    "Qwen4": Published(_qwen4("qwen4", "Qwen4", {}), "the defaults of transformers' config class"),
    "Qwen4-MoE": Published(
        _qwen4("qwen4_moe", "Qwen4Moe", {"num_hidden_layers": 4}),
        "the defaults of transformers' config class",
        _stack_experts,
    ),
}
