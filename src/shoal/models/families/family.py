"""The families of language models, as data. `decoder` reads them, and docs/families.md says how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.models.metadata import Config

LayerRule = Callable[[Config, int], bool]


def _always(config: Config, layer: int) -> bool:
    return True


def _never(config: Config, layer: int) -> bool:
    return False


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family differs from the plain llama. Settings have transformers' names, also when read from GGUF."""

    gguf: str | None = None  # its general.architecture, if it has one of its own
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a config.json leaves out
    gguf_defaults: Callable[[Config], Mapping[str, Any]] = lambda keys: {}  # for what a GGUF file never says
    gguf_pairs: bool = False  # its GGUF files have interleaved RoPE, not NeoX-style
    windowed: LayerRule = _never  # the layers with a sliding window, where layer_types doesn't list them
    rotary: LayerRule = _always
    sparse: LayerRule = _never  # the layers with experts
    head_norms: bool = False  # on queries and keys
    fused: bool = False  # Q, K and V are one tensor, and gate and up another
    sandwich: bool = False  # each branch has a norm after it too
    norm_offset: bool = False  # safetensors hold a norm's weight less 1
    scaled_embedding: bool = False  # by the root of the width


DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def _qwen_window(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config.count("max_window_layers", 28, least=0)


def _qwen_sparse(config: Config, layer: int) -> bool:
    return layer not in config.items("mlp_only_layers") and (layer + 1) % config.count("decoder_sparse_step", 1) == 0


def _smollm3_rotary(config: Config, layer: int) -> bool:
    listed = config.items("no_rope_layers")  # despite its name, 1 marks a layer with RoPE
    return bool(listed[layer] if layer < len(listed) else (layer + 1) % config.count("no_rope_layer_interval", 4))


def _gemma3_from_gguf(keys: Config) -> dict[str, Any]:
    # The 27B model scales its scores by another size than its heads', and only its depth tells it apart.
    by_width = keys.count("embedding_length") // keys.count("attention.head_count")
    return {
        "query_pre_attn_scalar": by_width if keys.count("block_count") == 62 else keys.count("attention.key_length"),
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000.0),
        "sliding_window_pattern": keys.count("attention.sliding_window_pattern", 6),
    }


_QWEN3 = Family(
    gguf="qwen3", defaults={"head_dim": 128, "max_position_embeddings": 32768}, windowed=_qwen_window, head_norms=True
)

# By the model_type of config.json. Llama, Mistral and Mixtral are all "llama" in GGUF.
FAMILIES = {
    "llama": Family(gguf="llama", gguf_pairs=True, sparse=lambda config, _: bool(config.get("num_local_experts"))),
    "mistral": Family(defaults=_MISTRAL | {"sliding_window": 4096}, windowed=_always),
    "mixtral": Family(
        defaults=_MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2},
        windowed=_always,
        sparse=_always,
    ),
    "qwen2": Family(gguf="qwen2", defaults={"max_position_embeddings": 32768}, windowed=_qwen_window),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(
        _QWEN3,
        gguf="qwen3moe",
        defaults={"max_position_embeddings": 32768, "norm_topk_prob": False},
        gguf_defaults=lambda keys: {"norm_topk_prob": True},
        windowed=lambda config, _: bool(config.get("use_sliding_window")),
        sparse=_qwen_sparse,
    ),
    "gemma3_text": Family(
        gguf="gemma3",
        defaults={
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
        },
        gguf_defaults=_gemma3_from_gguf,
        windowed=lambda config, layer: (layer + 1) % config.count("sliding_window_pattern", 6) > 0,
        head_norms=True,
        sandwich=True,
        norm_offset=True,
        scaled_embedding=True,
    ),
    "phi3": Family(
        gguf="phi3", defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, windowed=_always, fused=True
    ),
    "smollm3": Family(
        gguf="smollm3",
        defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
        gguf_pairs=True,
        windowed=lambda config, layer: bool(config.get("use_sliding_window")) and not _smollm3_rotary(config, layer),
        rotary=_smollm3_rotary,
    ),
}
