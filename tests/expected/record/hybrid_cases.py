"""Families that mix attention with recurrent layers."""

from tests.expected.record.case import VOCABULARY, Case, GgufLayout

_COMMON = VOCABULARY | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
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
_LESS_ONE = {r"^(?!blk|output_norm).*(?<!linear_attn\.)norm\.weight": (-0.5, 0.5)}

CASES = {
    "qwen3_5_text": Case(
        _QWEN35 | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]},
        ranges=_LESS_ONE,
        native=True,
        gguf={"default": GgufLayout(["--no-mtp"])},
    ),
}
CASES["qwen3_5_moe_text"] = Case(
    _QWEN35 | _QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]},
    ranges=_LESS_ONE,
    native=True,
    gguf={"default": GgufLayout(["--no-mtp"])},
)
PUBLISHED = {}
