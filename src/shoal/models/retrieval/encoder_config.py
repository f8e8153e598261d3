"""Each encoder family's names for its tensors, and its settings under the keys of BERT's config.json."""

from dataclasses import dataclass, replace
from typing import Any

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.models.metadata import Config, TensorLoader
from shoal.models.retrieval.pooling import gguf_keys


@dataclass(frozen=True, kw_only=True)
class EncoderNames:
    """BERT's, by default."""

    words: str = "embeddings.word_embeddings"
    positions: str = "embeddings.position_embeddings"
    types: str = "embeddings.token_type_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    layers: str = "encoder.layer"
    # Within a layer:
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    fused_qkv: str = "attn.Wqkv"
    output: str = "attention.output.dense"
    after_attention: str = "attention.output.LayerNorm"
    gate: str = "mlp.fc12"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    after_mlp: str = "output.LayerNorm"
    # A cross-encoder's two layers. Only a name that starts with {root} lies under the encoder's prefix.
    pooler: str = "{root}pooler.dense"
    classifier: str = "classifier"


_BERT = EncoderNames()
_ROBERTA = replace(_BERT, pooler="classifier.dense", classifier="classifier.out_proj")
_MPNET = replace(
    _ROBERTA,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    after_attention="attention.LayerNorm",
)
_NOMIC = EncoderNames(
    embedding_norm="emb_ln",
    layers="encoder.layers",
    output="attn.out_proj",
    after_attention="norm1",
    up="mlp.fc11",
    down="mlp.fc2",
    after_mlp="norm2",
)
_GGUF = EncoderNames(
    words="token_embd",
    positions="position_embd",
    types="token_types",
    embedding_norm="token_embd_norm",
    layers="blk",
    qkv=("attn_q", "attn_k", "attn_v"),
    fused_qkv="attn_qkv",
    output="attn_output",
    after_attention="attn_output_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    after_mlp="layer_output_norm",
    pooler="cls",
    classifier="cls.output",
)
ENCODERS = {"bert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA, "mpnet": _MPNET, "nomic_bert": _NOMIC}
GGUF_ENCODERS = ("bert", "nomic-bert")  # XLM-RoBERTa's files say bert

_NOMIC_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
}
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
}


def read_encoder_config(checkpoint: Checkpoint, kind: str, tensors: TensorLoader) -> tuple[Config, EncoderNames]:
    """Beside BERT's keys, it has `first_position`, and `rope_theta` for a model with no table of positions."""
    if checkpoint.kind == "gguf":
        return Config(checkpoint.path, _from_gguf(checkpoint, kind, tensors)), _GGUF
    config = Config(checkpoint.path, checkpoint.metadata)
    config.require("is_decoder", False)
    config.require("quantization_config", None)
    if kind == "nomic_bert":
        return config.merged(config, _from_nomic(config), {"first_position": 0}), _NOMIC
    config.require("position_embedding_type", "absolute")
    # RoBERTa and MPNet count positions from after the padding token's id.
    first = {"bert": 0, "mpnet": 2}.get(kind, config.count("pad_token_id", 1, least=0) + 1)
    return config.merged(config, {"first_position": first, "rope_theta": None}), ENCODERS[kind]


def _from_nomic(config: Config) -> dict[str, Any]:
    """Nomic's own config.json has GPT-2's keys, and transformers' has BERT's."""
    for key in ("prenorm", "causal", "parallel_block", "rotary_emb_interleaved", "use_rms_norm"):
        config.require(key, False)
    config.require("moe_every_n_layers", 0)
    config.require("rotary_emb_fraction", 1)
    config.require("rotary_emb_scale_base", None)
    config.require("activation_function", "swiglu")
    rope = config.section("rope_parameters")
    rope.require("rope_type", "default", "dynamic")  # which changes nothing within the trained positions
    return {key: config.get(key, config.get(own)) for key, own in _NOMIC_KEYS.items()} | {
        "hidden_act": config.get("hidden_act", "silu"),
        "max_position_embeddings": config.get("max_trained_positions", config.get("max_position_embeddings", 2048)),
        "rope_theta": rope.number("rope_theta", config.get("rotary_emb_base", 1000.0)),
    }


def _from_gguf(checkpoint: Checkpoint, kind: str, tensors: TensorLoader) -> dict[str, Any]:
    keys = gguf_keys(checkpoint)
    keys.require("attention.causal", False)
    keys.require("moe_every_n_layers", 0)
    keys.require("rope.scaling.type", "none")
    values: dict[str, Any] = {key: keys.count(own) for key, own in _GGUF_KEYS.items()} | {
        "vocab_size": (tensors.shape("token_embd.weight") or (1,))[0],
        "type_vocab_size": checkpoint.metadata.get("tokenizer.ggml.token_type_count"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "first_position": 0,  # the converter has cut off the rows before it
    }
    if kind == "nomic-bert":
        values |= {"hidden_act": "silu", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    return values
