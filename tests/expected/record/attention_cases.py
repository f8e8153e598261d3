"""Families whose every mixer is attention."""

from tests.expected.record import edits
from tests.expected.record.case import VOCABULARY, Case, GgufLayout, Published

_COMMON = VOCABULARY | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _wrapped(kind, architecture, text, **towers):
    return {"model_type": kind, "architectures": [architecture], "text_config": text} | towers


# Gemma 4

_GEMMA_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA_BASE = {
    "model_type": "gemma4_text",
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_parameters": _GEMMA_ROPE,
    "rms_norm_eps": 1e-6,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
_GEMMA = (
    _COMMON
    | _GEMMA_BASE
    | {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 40,
        "final_logit_softcapping": 4.0,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
    }
)
_GEMMA_EDGE = _GEMMA | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 260,
}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 4,
    "use_clipped_linears": True,
}
# Its scores have no scale but that of these norms, and its embedding is scaled up.
_GEMMA_RANGES = {r"[qk]_norm": (0.3, 0.7), r"layer_scalar|layer_output_scale": (0.6, 0.9), r"norm_\d": (0.5, 1.5)}


def _gemma(text, **towers):
    return _wrapped("gemma4", "Gemma4ForConditionalGeneration", text, **towers)


_GEMMA_CASES = {
    "gemma4_e2b": Case(
        _gemma(_GEMMA_EDGE | {"num_key_value_heads": 1, "use_double_wide_mlp": True}, vision_config=_GEMMA_TOWER),
        ranges=_GEMMA_RANGES,
        edit=edits.with_unread_kv(3),
        gguf={"default": GgufLayout(), "fused": GgufLayout(edit=edits.fuse_qkv)},
    ),
    "gemma4_e4b": Case(_GEMMA_EDGE | {"architectures": ["Gemma4ForCausalLM"]}, ranges=_GEMMA_RANGES, native=True),
    "gemma4_dense": Case(_gemma(_GEMMA | _K_AS_V), ranges=_GEMMA_RANGES, native=True),
    "gemma4_moe": Case(
        _gemma(_GEMMA | _K_AS_V | _GEMMA_EXPERTS),
        ranges=_GEMMA_RANGES | {r"router\.scale|gate_inp\.scale": (4, 12)},
        gguf={"default": GgufLayout(), "split": GgufLayout(edit=edits.gemma_split_experts)},
    ),
    "gemma4_unified": Case(
        _wrapped(
            "gemma4_unified",
            "Gemma4UnifiedForConditionalGeneration",
            _GEMMA | _K_AS_V | {"model_type": "gemma4_unified_text"},
            vision_config={"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        ),
        ranges=_GEMMA_RANGES,
    ),
}

# gpt-oss

_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_OSS_BASE = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "swiglu_limit": 7.0}
_OSS = (
    _COMMON
    | _OSS_BASE
    | {
        "head_dim": 32,
        "sliding_window": 40,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_theta": 1000,
        "rope_scaling": _OSS_YARN | {"original_max_position_embeddings": 256, "factor": 4.0},
    }
)
# Gates large enough for the clamp, and sinks that take a good part of the attention.
_OSS_RANGES = {
    r"sinks": (1, 5),
    r"gate_up_proj_scales": (123, 126),
    r"down_proj_scales": (115, 118),
    r"(gate_up_proj|(gate|up)_exps\.weight)$": (-1, 1),
    r"(down_proj|down_exps\.weight)$": (-0.01, 0.01),
    r"(attn_[qk]|[qk]_proj)\.weight": (-0.2, 0.2),
}


_OSS_CASES = {
    # llama.cpp truncates YaRN's ramp whatever the file says, so only this case is compared with it.
    "gpt_oss_truncated": Case(
        _OSS | {"rope_scaling": _OSS["rope_scaling"] | {"truncate": True}},
        ranges=_OSS_RANGES,
        native=True,
        gguf={"default": GgufLayout(), "fused": GgufLayout(edit=edits.fuse_qkv)},
    ),
    "gpt_oss_mxfp4": Case(
        _OSS | {"quantization_config": {"quant_method": "mxfp4"}}, ranges=_OSS_RANGES, edit=edits.as_mxfp4, gguf={}
    ),
}

# DeepSeek V3 and GLM-4.7-Flash

_LATENT = _COMMON | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
}
_DEEPSEEK_YARN = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK_BASE = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "scoring_func": "sigmoid"}
_DEEPSEEK = (
    _LATENT
    | _DEEPSEEK_BASE
    | {
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "rope_theta": 1e4,
        "rope_scaling": _DEEPSEEK_YARN | {"original_max_position_embeddings": 128, "factor": 8},
    }
)
_GLM_BASE = {
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "partial_rotary_factor": 1.0,
    "rope_theta": 1e6,
    "rope_scaling": None,
}
_LATENT_RANGES = {
    r"correction_bias|probs_b": (-0.2, 0.2),
    r"q_b|attn_q\.|q_proj": (-0.15, 0.15),
    r"(exps|experts\.\d+\.down_proj)\.weight|experts\.down_proj": (-0.15, 0.15),
}


_LATENT_CASES = {
    "deepseek_v3": Case(
        _DEEPSEEK,
        ranges=_LATENT_RANGES,
        gguf={
            "default": GgufLayout(),
            "kv_b": GgufLayout(edit=edits.one_kv_b),
            "fused": GgufLayout(edit=edits.fused_experts),
            "softmax": GgufLayout(edit=edits.softmax_routers),
        },
    ),
    # GGUF has no place for the order of the rotated dimensions or for mscale.
    "deepseek_v3_variant": Case(
        _DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2, "norm_topk_prob": False}
        | {"rope_scaling": _DEEPSEEK["rope_scaling"] | {"mscale_all_dim": 0.5}, "attention_bias": True},
        ranges=_LATENT_RANGES,
        native=True,
        gguf={},
    ),
    # The published config has no scoring_func, and llama.cpp then knows the model by its size.
    "glm4_moe_lite": Case(
        _LATENT | _GLM_BASE | {"scoring_func": "sigmoid", "num_nextn_predict_layers": 1},
        ranges=_LATENT_RANGES,
        edit=edits.with_mtp_layer(2),
        unread=r"model\.layers\.3\.",
    ),
}

# Mistral

_MINISTRAL_ROPE = _DEEPSEEK_YARN | {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL = _COMMON | {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": _MINISTRAL_ROPE | {"original_max_position_embeddings": 64},
}
_PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 16,
    "patch_size": 2,
    "image_size": 8,
}


def _mistral(text, vision=_PIXTRAL, **more):
    return _wrapped("mistral3", "Mistral3ForConditionalGeneration", text, vision_config=vision, **more)


_MISTRAL_CASES = {
    "ministral3": Case(
        _mistral(_MINISTRAL | {"tie_word_embeddings": True}),
        gguf={"default": GgufLayout(), "fused": GgufLayout(edit=edits.fuse_qkv)},
    ),
    "devstral2": Case(
        _MINISTRAL
        | {"architectures": ["Ministral3ForCausalLM"]}
        | {"rope_parameters": _MINISTRAL["rope_parameters"] | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}},
        native=True,
    ),
    "mistral_small": Case(
        _mistral(
            _COMMON | {"model_type": "mistral", "head_dim": 32, "rope_theta": 1e9, "sliding_window": None},
            tie_word_embeddings=False,
        ),
        native=True,
    ),
}

_MISTRAL4_ROPE = _MINISTRAL["rope_parameters"] | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
_MISTRAL4 = _LATENT | {"model_type": "mistral4", "first_k_dense_replace": 0, "rope_parameters": _MISTRAL4_ROPE}
_MISTRAL_CASES |= {
    # llama.cpp's converter leaves the queries' growth out, though llama.cpp reads it.
    "mistral4": Case(
        _mistral(_MISTRAL4, tie_word_embeddings=False),
        ranges=_LATENT_RANGES,
        native=True,
        gguf={"default": GgufLayout(edit=edits.with_growing_queries(0.5, 64))},
    ),
}

# GLM-4.5, MiniMax M2 and Laguna

_ROUTED_RANGES = {key: value for key, value in _LATENT_RANGES.items() if "q_b" not in key}
_ROUTED = _COMMON | {"head_dim": 32, "num_experts_per_tok": 3}
_GLM45_BASE = {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "num_nextn_predict_layers": 1}
_GLM45_BASE |= {"partial_rotary_factor": 0.5, "rope_theta": 1e6, "attention_bias": True, "first_k_dense_replace": 1}
_GLM45 = _ROUTED | _GLM45_BASE | {"n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 32}
_MINIMAX_BASE = {"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"], "scoring_func": "sigmoid"}
_MINIMAX_BASE |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "rope_theta": 5000000}
_LAGUNA_BASE = {"model_type": "laguna", "architectures": ["LagunaForCausalLM"], "moe_routed_scaling_factor": 2.5}
_LAGUNA_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "beta_fast": 16.0}
_LAGUNA = (_ROUTED | _LAGUNA_BASE) | {
    "num_experts": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "sliding_window": 40,
    "gating": True,
    "layer_types": [_FULL, _SLIDING, _SLIDING],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "num_attention_heads_per_layer": [4, 6, 6],
    "rope_parameters": {
        _FULL: _LAGUNA_YARN | {"rope_theta": 5e5, "partial_rotary_factor": 0.5, "beta_slow": 1.0},
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
    },
}
_ROUTED_CASES = {
    "glm4_moe": Case(
        _GLM45 | {"use_qk_norm": True, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
        ranges=_ROUTED_RANGES,
        edit=edits.with_mtp_layer(2),
        unread=r"model\.layers\.3\.",
    ),
    "minimax_m2": Case(
        _ROUTED | _MINIMAX_BASE | {"num_local_experts": 8, "intermediate_size": 32, "rotary_dim": 16},
        ranges=_ROUTED_RANGES,
    ),
    "glm4": Case(_COMMON | {"model_type": "glm4", "architectures": ["Glm4ForCausalLM"], "head_dim": 32}, native=True),
    "mellum": Case(
        (_ROUTED | {"model_type": "mellum", "architectures": ["MellumForCausalLM"], "sliding_window": 40})
        | {"num_experts": 8, "moe_intermediate_size": 32, "layer_types": [_SLIDING, _SLIDING, _FULL]}
        | {
            "rope_parameters": {
                _FULL: _LAGUNA_YARN | {"rope_theta": 5e5, "beta_fast": 32.0},
                _SLIDING: _GEMMA_ROPE[_SLIDING],
            }
        },
        ranges=_ROUTED_RANGES,
    ),
    "laguna": Case(_LAGUNA, ranges=_ROUTED_RANGES),
    # GGUF has no place for the routers' cap.
    "laguna_variant": Case(
        _LAGUNA | {"gating": "per-element", "moe_router_logit_softcapping": 1.0, "layer_types": [_FULL] * 3},
        ranges=_ROUTED_RANGES,
        native=True,
        gguf={},
    ),
}

# Gemma 2 and Muse Glimmer

_GEMMA2_BASE = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}
_GEMMA2 = _COMMON | _GEMMA2_BASE | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40}
_MUSE = _COMMON | {"model_type": "muse_glimmer_text", "head_dim": 32, "sliding_window": 40, "num_hidden_layers": 4}
_MUSE_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def _muse(text, **more):
    return _wrapped("muse_glimmer", "MuseGlimmerForConditionalGeneration", text, **more)


_CAPPED_CASES = {
    "gemma": Case(
        _COMMON | {"model_type": "gemma", "architectures": ["GemmaForCausalLM"], "head_dim": 32, "hidden_act": "gelu"},
        ranges={r"layernorm\.weight|model\.norm": (-0.5, 0.5)},
    ),
    "gemma2": Case(
        _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
        ranges={r"layernorm\.weight|model\.norm": (-0.5, 0.5)},
    ),
    "muse_glimmer": Case(
        _muse(
            _MUSE | {"qk_scale_factor": 1.7, "output_multiplier": 1.5, "final_logit_softcapping": 4.0},
            vision_config=_MUSE_TOWER | {"patch_size": 2, "pos_emb_height": 4, "pos_emb_width": 4},
            out_hidden_size=64,
            projector_hidden_size=16,
        ),
        ranges={r"layernorm\.weight": (-0.5, 0.5)},
    ),
}

# Qwen2.5-VL and Qwen3-VL

_VL_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
_VL3_TOWER = _VL_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_VL3_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
_VL3 = _COMMON | {"head_dim": 32, "rope_theta": 5e6, "rope_scaling": _VL3_ROPE}
_VL3_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
_VL25_BASE = {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"], "rope_theta": 1e6}


def _qwen3_vl(kind, architecture, text, tower):
    return _wrapped(
        kind, f"{architecture}ForConditionalGeneration", text | {"model_type": f"{kind}_text"}, vision_config=tower
    )


_VL_CASES = {
    # Its published config.json has the text model's settings at the top.
    "qwen2_5_vl": Case(
        (_COMMON | _VL25_BASE)
        | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "tie_word_embeddings": False}
        | {"vision_config": _VL_TOWER | {"fullatt_block_indexes": [1]}}
    ),
    "qwen3_vl": Case(_qwen3_vl("qwen3_vl", "Qwen3VL", _VL3, _VL3_TOWER)),
    "qwen3_vl_moe": Case(
        _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe", _VL3 | _VL3_EXPERTS, _VL3_TOWER),
        edit=edits.with_transposed_experts,
        seed=1,
    ),
}

CASES = _GEMMA_CASES | _OSS_CASES | _LATENT_CASES | _MISTRAL_CASES | _ROUTED_CASES | _CAPPED_CASES | _VL_CASES

# The published sizes

_QUOTED = "the sizes in config.json, as other engines' public tests quote them"
_DEFAULTS = "the defaults of transformers' config class, which are this model's"


def _real_gemma(layers, period, width, inner, heads, kv_heads, window, **more):
    return _gemma(
        _GEMMA_BASE
        | {
            "layer_types": [_SLIDING if (index + 1) % period else _FULL for index in range(layers)],
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": inner,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "sliding_window": window,
            "head_dim": 256,
            "global_head_dim": 512,
            "vocab_size": 262144,
            "final_logit_softcapping": 30.0,
        }
        | more
    )


_PER_LAYER = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
_A4B = _K_AS_V | _GEMMA_EXPERTS | {"num_global_key_value_heads": 2, "num_experts": 128, "top_k_experts": 8}
_SMALL = {"vocab_size": 131072, "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
_SMALL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "sliding_window": None}
_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
_DEVSTRAL_ROPE = _MINISTRAL_ROPE | {"rope_theta": 1e8, "factor": 48.0, "original_max_position_embeddings": 8192}

PUBLISHED = {
    "gemma-4-E2B": Published(
        _real_gemma(35, 5, 1536, 6144, 8, 1, 512, **_PER_LAYER, num_kv_shared_layers=20, use_double_wide_mlp=True),
        _QUOTED,
        edits.with_unread_kv(15),
    ),
    "gemma-4-E4B": Published(
        _real_gemma(42, 6, 2560, 10240, 8, 2, 512, **_PER_LAYER, num_kv_shared_layers=18),
        _QUOTED,
        edits.with_unread_kv(24),
    ),
    "gemma-4-31B": Published(
        _real_gemma(60, 6, 5376, 21504, 32, 16, 1024, **_K_AS_V | {"num_global_key_value_heads": 4}), _QUOTED
    ),
    "gemma-4-26B-A4B": Published(
        _real_gemma(30, 6, 2816, 2112, 16, 8, 1024, **_A4B | {"moe_intermediate_size": 704}), _QUOTED
    ),
    "gpt-oss-120b": Published(
        _OSS_BASE | {"num_local_experts": 128, "quantization_config": {"quant_method": "mxfp4"}},
        _DEFAULTS,
        edits.as_mxfp4,
    ),
    "GLM-4.7-Flash": Published(_GLM_BASE | {"num_nextn_predict_layers": 1}, _DEFAULTS, edits.with_mtp_layer(46)),
    # Five of its 61 layers, since the rest are the same again.
    "DeepSeek-V3": Published(
        _DEEPSEEK_BASE
        | {"num_hidden_layers": 5, "max_position_embeddings": 163840, "num_nextn_predict_layers": 1}
        | {"rope_scaling": _DEEPSEEK_YARN | {"original_max_position_embeddings": 4096}}
        | {"quantization_config": _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
        _DEFAULTS,
        lambda tensors: (edits.with_mtp_layer(4)(tensors), edits.as_fp8(128)(tensors)),
    ),
    "Ministral-3-8B": Published(
        _mistral({"model_type": "ministral3"}, tie_word_embeddings=False, quantization_config=_FP8),
        _DEFAULTS,
        edits.as_fp8(None),
    ),
    "Devstral-Small-2": Published(
        _mistral(
            _SMALL | {"model_type": "ministral3", "rope_parameters": _DEVSTRAL_ROPE},
            tie_word_embeddings=False,
            quantization_config=_FP8,
        ),
        _QUOTED,
        edits.as_fp8(None),
    ),
    "Mistral-Small-4": Published(
        _mistral({"model_type": "mistral4", "num_hidden_layers": 4}, tie_word_embeddings=False), _DEFAULTS
    ),
    "GLM-4.5-Air": Published(
        _GLM45_BASE | {"head_dim": 128, "num_hidden_layers": 5}, _DEFAULTS, edits.with_mtp_layer(4)
    ),
    "MiniMax-M2.5": Published(
        _MINIMAX_BASE
        | {
            "num_hidden_layers": 3,
            "rotary_dim": 64,
            "use_mtp": True,
            "num_mtp_modules": 3,
            "shared_intermediate_size": 0,
        }
        | {"quantization_config": _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
        _QUOTED,
        edits.as_fp8(128),
    ),
    "Laguna-XS.2": Published(
        _LAGUNA_BASE
        | {"num_hidden_layers": 4, "layer_types": [_FULL, *[_SLIDING] * 3]}
        | {"num_attention_heads_per_layer": [48, 64, 64, 64]},
        _DEFAULTS,
    ),
    "Qwen2.5-VL-7B": Published(
        _VL25_BASE
        | {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
        | {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}
        | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
        | {"vision_config": {"hidden_size": 1280, "out_hidden_size": 3584}},
        _QUOTED,
    ),
    "Qwen3-VL-30B-A3B": Published(
        _qwen3_vl(
            "qwen3_vl_moe",
            "Qwen3VLMoe",
            {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4, "vocab_size": 151936}
            | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 5e6}
            | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
            | {"rope_scaling": _VL3_ROPE | {"mrope_section": [24, 20, 20]}},
            {"out_hidden_size": 2048, "deepstack_visual_indexes": [8, 16, 24]},
        ),
        _QUOTED,
        edits.with_transposed_experts,
    ),
    "GLM-4-9B": Published({"model_type": "glm4", "architectures": ["Glm4ForCausalLM"]}, _DEFAULTS),
    "Mellum2": Published(
        {"model_type": "mellum", "architectures": ["MellumForCausalLM"], "num_hidden_layers": 4}, _DEFAULTS
    ),
    "gemma-2-2b": Published(_GEMMA2_BASE, _DEFAULTS),
    "Muse-Glimmer-30B": Published(_muse({"model_type": "muse_glimmer_text"}), _DEFAULTS),
    "Mistral-Small-3.1": Published(
        _mistral(_SMALL | {"model_type": "mistral", "rope_theta": 1e9}, tie_word_embeddings=False), _DEFAULTS
    ),
}
