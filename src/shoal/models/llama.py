"""The llama family."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.models.metadata import Settings, Tensors
from shoal.models.spec import Layer, Model, ModelSpec, Rope

# role: (name in safetensors, name in GGUF)
_LAYER_NAMES = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_output"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
_LARGEST_HEAD = 512


def build(checkpoint: Checkpoint) -> Model:
    read = _from_gguf if checkpoint.kind == "gguf" else _from_safetensors
    return read(checkpoint, Tensors(checkpoint))


def _from_safetensors(checkpoint: Checkpoint, tensors: Tensors) -> Model:
    config = Settings(checkpoint.path, checkpoint.metadata)
    config.require("hidden_act", "silu")
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    config.require("rope_interleaved", False)
    config.require("partial_rotary_factor", 1)
    config.require("quantization_config", None)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
    _check_heads(checkpoint, heads, kv_heads, head_size)
    spec = ModelSpec(
        architecture="llama",
        layers=config.count("num_hidden_layers"),
        width=width,
        mlp_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=config.count("vocab_size"),
        context=config.count("max_position_embeddings", 2048),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=_rope_from_config(config, head_size),
    )
    embedding = tensors.take("model.embed_tokens.weight", spec.vocabulary, width)
    tied = config.get("tie_word_embeddings", False)
    model = Model(
        spec,
        embedding,
        tuple(_layer(spec, tensors, f"model.layers.{index}", 0) for index in range(spec.layers)),
        tensors.take("model.norm.weight", width),
        embedding if tied else tensors.take("lm_head.weight", spec.vocabulary, width),
    )
    tensors.finish("rotary_emb.inv_freq", "lm_head.weight")
    return model


def _from_gguf(checkpoint: Checkpoint, tensors: Tensors) -> Model:
    keys = Settings(checkpoint.path, checkpoint.metadata, "llama.")
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_size = keys.count("attention.key_length", width // heads)
    _check_heads(checkpoint, heads, kv_heads, head_size)
    keys.require("expert_count", 0)
    keys.require("rope.dimension_count", head_size)
    keys.require("attention.value_length", head_size)
    frequencies = _frequencies(keys.number("rope.freq_base", 10000.0), head_size)
    if keys.require("rope.scaling.type", "linear", "none") == "linear":
        frequencies /= keys.number("rope.scaling.factor", keys.get("rope.scale_linear", 1.0))
    if "rope_freqs.weight" in tensors:
        frequencies /= tensors.take("rope_freqs.weight", head_size // 2).dense()
    table = checkpoint.tensors.get("token_embd.weight")
    spec = ModelSpec(
        architecture="llama",
        layers=keys.count("block_count"),
        width=width,
        mlp_width=keys.count("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=max(table.rows, 1) if table else 1,
        context=keys.count("context_length"),
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        rope=Rope(tuple(frequencies.tolist())),
    )
    embedding = tensors.take("token_embd.weight", spec.vocabulary, width)
    # GGUF's llama turns neighbouring dimensions together. Reordering the rows gives the halves that `Rope` turns.
    halves = (*range(0, head_size, 2), *range(1, head_size, 2))
    layers = [_layer(spec, tensors, f"blk.{index}", 1) for index in range(spec.layers)]
    model = Model(
        spec,
        embedding,
        tuple(replace(layer, query=layer.query.reordered(halves), key=layer.key.reordered(halves)) for layer in layers),
        tensors.take("output_norm.weight", width),
        tensors.take("output.weight", spec.vocabulary, width) if "output.weight" in tensors else embedding,
    )
    tensors.finish()
    return model


def _check_heads(checkpoint: Checkpoint, heads: int, kv_heads: int, head_size: int) -> None:
    if heads % kv_heads or head_size % 2 or head_size > _LARGEST_HEAD:
        raise CheckpointError(
            f"{checkpoint.path} has {heads} heads of size {head_size} over {kv_heads} key heads; Shoal needs an even "
            f"size up to {_LARGEST_HEAD} and the same number of heads for each key head"
        )


def _layer(spec: ModelSpec, tensors: Tensors, prefix: str, naming: int) -> Layer:
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shapes = {
        "attention_norm": (spec.width,),
        "query": (queries, spec.width),
        "key": (keys, spec.width),
        "value": (keys, spec.width),
        "output": (spec.width, queries),
        "mlp_norm": (spec.width,),
        "gate": (spec.mlp_width, spec.width),
        "up": (spec.mlp_width, spec.width),
        "down": (spec.width, spec.mlp_width),
    }
    return Layer(
        **{
            role: tensors.take(f"{prefix}.{_LAYER_NAMES[role][naming]}.weight", *shape)
            for role, shape in shapes.items()
        }
    )


def _frequencies(base: float, head_size: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, head_size, 2, dtype=np.float64) / head_size)


def _rope_from_config(config: Settings, head_size: int) -> Rope:
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    scaling.require("partial_rotary_factor", 1)
    frequencies = _frequencies(scaling.number("rope_theta", config.number("rope_theta", 10000.0)), head_size)
    kind = scaling.require("rope_type" if scaling.get("rope_type") else "type", "default", "linear", "llama3")
    if kind == "linear":
        frequencies /= scaling.number("factor")
    elif kind == "llama3":
        # Slow dimensions are stretched, fast ones are kept, and those between are blended.
        turns = frequencies * scaling.count("original_max_position_embeddings") / (2 * math.pi)
        kept = np.interp(turns, [scaling.number("low_freq_factor"), scaling.number("high_freq_factor")], [0, 1])
        frequencies *= kept + (1 - kept) / scaling.number("factor")
    return Rope(tuple(frequencies.tolist()))
