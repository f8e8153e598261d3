"""Readers for attention: the grouped-query attention of most families, and DeepSeek's multi-head latent attention."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shoal.checkpoints import blocks
from shoal.checkpoints.tensor import Tensor
from shoal.models import maths
from shoal.models.building.builder import Name, Scope, linear_rows, take_values
from shoal.models.building.rope import rope_type, yarn_mscale
from shoal.models.parts import Activation, Attention, Heads, LatentAttention, Linear, Norm

QUERY, KEY, VALUE = ("self_attn.q_proj", "attn_q"), ("self_attn.k_proj", "attn_k"), ("self_attn.v_proj", "attn_v")
FUSED_QKV, OUTPUT = ("self_attn.qkv_proj", "attn_qkv"), ("self_attn.o_proj", "attn_output")
QUERY_NORM, KEY_NORM = ("self_attn.q_norm", "attn_q_norm"), ("self_attn.k_norm", "attn_k_norm")

# The halves of MLA's kv_b_proj, which mlx-lm and llama.cpp's converter store separately.
_KEY_UP, _VALUE_UP = ("self_attn.embed_q", "attn_k_b"), ("self_attn.unembed_out", "attn_v_b")
_MAX_LATENT_SIZE = 512


def read_heads(
    layer: Scope, *, windowed: bool = False, rotary: bool = True, norms: bool = False, **changes: Any
) -> Heads:
    """A layer's heads, as the config describes them. `norms` reads QK norms, and `changes` sets fields of `Heads`."""
    config, builder = layer.config, layer.builder
    config.require("attn_logit_softcapping", changes.get("score_cap"))
    config.require("clip_qkv", None)
    config.require("rope_interleaved", False)
    count = changes.pop("count", None) or config.count("num_attention_heads")
    kv_count = changes.pop("kv_count", None) or config.count("num_key_value_heads", count)
    size = changes.pop("size", None) or config.count("head_dim", builder.width // count)
    config.check_heads(count, kv_count, size)
    window = config.count("sliding_window") if windowed and config.get("sliding_window") else None
    heads = Heads(
        count=count,
        kv_count=kv_count,
        size=size,
        scale=maths.inverse_sqrt(config.number("query_pre_attn_scalar", size)),
        rope=builder.rope(size, "sliding_attention" if window else "full_attention") if rotary else None,
        window=window,
        query_norm=layer.norm(QUERY_NORM, size) if norms else None,
        key_norm=layer.norm(KEY_NORM, size) if norms else None,
    )
    return replace(heads, **changes)


def is_windowed(layer: Scope, default: bool) -> bool:
    """Whether a layer has a sliding window, according to layer_types. `default` applies if the config lacks that."""
    types = ("sliding_attention", "full_attention") if default else ("full_attention", "sliding_attention")
    return layer.builder.layer_type(layer.index, *types) == "sliding_attention"


def read_attention(
    layer: Scope,
    heads: Heads,
    *,
    interleaved: bool = False,
    gguf_interleaved: bool = False,
    gated: bool = False,
    names: tuple[Name, Name, Name, Name] = (QUERY, KEY, VALUE, OUTPUT),
    inputs: int | None = None,
) -> Attention:
    """Read attention from separate Q, K and V tensors or a fused one.

    `interleaved` says that the rows of Q and K are ordered for GPT-J's RoPE, and `gguf_interleaved` that they are in
    GGUF files. `gated` says that the rows of each head's query are followed by those of its output gate. `inputs` is
    the width of separate Q, K and V, if that is not the model's.
    """
    queries, keys, gate = heads.count * heads.size, heads.kv_count * heads.size, None
    query, key, value = _projections(layer, names[:3], (queries * (2 if gated else 1), keys, keys), inputs)
    if gated:
        rows = np.arange(2 * queries).reshape(heads.count, 2, heads.size)
        query, gate = (linear_rows(query, rows[:, half].ravel().tolist()) for half in (0, 1))
    if interleaved or (gguf_interleaved and layer.builder.is_gguf):
        rotary_size = 2 * len((heads.rope or layer.builder.rope(heads.size)).frequencies)
        query, key = (to_neox_order(each, heads.size, rotary_size) for each in (query, key))
        order = partial(take_values, _neox_order(heads.size, rotary_size))
        query_norm, key_norm = (
            x and replace(x, weight=x.weight.computed(order)) for x in (heads.query_norm, heads.key_norm)
        )
        heads = replace(heads, query_norm=query_norm, key_norm=key_norm)
    output = layer.linear(names[3], layer.builder.width, queries)
    return Attention(heads=heads, query=query, key=key, value=value, gate=gate, output=output)


def with_gate(layer: Scope, attention: Attention, name: str, activation: Activation = "sigmoid") -> Attention:
    """Attention with an output gate of its own, whose tensor shows whether it has just one value for each head."""
    heads, names = attention.heads, (name, "attn_gate")
    outputs = heads.count if layer.outputs(names) == heads.count else heads.count * heads.size
    return replace(attention, gate=layer.linear(names, outputs), gate_activation=activation)


def _projections(layer: Scope, names: tuple[Name, ...], sizes: tuple[int, ...], inputs: int | None) -> list[Linear]:
    if not layer.has(FUSED_QKV):
        return [layer.linear(name, size, inputs) for name, size in zip(names, sizes, strict=True)]
    tensors, parts = layer.builder.tensors, layer.fused(FUSED_QKV, *sizes)
    biases = [f"{layer.name(name)}.bias" for name in names]  # which some GGUF files keep apart from fused weights
    return [
        Linear(part.weight, tensors.take(bias, part.weight.rows)) if bias in tensors and not part.bias else part
        for part, bias in zip(parts, biases, strict=True)
    ]


def to_neox_order(linear: Linear, head_size: int, rotary_size: int) -> Linear:
    """Reorder each head's outputs from GPT-J's RoPE, which rotates adjacent pairs, to NeoX's, which `Rope` uses."""
    order = _neox_order(head_size, rotary_size)
    return linear_rows(linear, [head + row for head in range(0, linear.weight.rows, head_size) for row in order])


def _neox_order(head_size: int, rotary_size: int) -> tuple[int, ...]:
    return (*range(0, rotary_size, 2), *range(1, rotary_size, 2), *range(rotary_size, head_size))


def read_latent_attention(layer: Scope) -> LatentAttention:
    config = layer.config
    count, rank = config.count("num_attention_heads"), config.count("kv_lora_rank")
    plain, rotary, value = (config.count(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    config.check_heads(count, 1, rotary)
    if rank > _MAX_LATENT_SIZE or rank % 2:
        raise config.invalid("kv_lora_rank", f"an even size up to {_MAX_LATENT_SIZE}")
    query_down, query, query_rope = _queries(layer, count, plain, rotary)
    latent, key_rope = layer.fused(("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"), rank, rotary)
    if config.get("rope_interleave"):
        query_rope, key_rope = (to_neox_order(each, rotary, rotary) for each in (query_rope, key_rope))
    key_up, value_up = _up_projections(layer, count, rank, plain, value)
    mscale = _mscale(layer)
    scale = maths.inverse_sqrt(plain + rotary) * (mscale * mscale)
    rope = layer.builder.rope(rotary)
    return LatentAttention(
        heads=Heads(count=count, kv_count=1, size=rotary + rank, scale=scale, rope=rope, latent_size=rank),
        query_down=query_down,
        query=query,
        query_rope=query_rope,
        latent=latent,
        latent_norm=_low_rank_norm(layer, ("self_attn.kv_a_layernorm", "attn_kv_a_norm"), rank),
        key_rope=key_rope,
        key_up=key_up,
        value_up=value_up,
        output=layer.linear(OUTPUT, layer.builder.width, count * value),
    )


def _mscale(layer: Scope) -> float:
    """YaRN's correction to all dimensions of a head. `Rope.scale` has the correction to the rotated ones alone."""
    settings = layer.builder.rope_config()
    if not layer.builder.is_gguf:
        settings.require("partial_rotary_factor", 1)
    if rope_type(settings) == "default" or not settings.get("mscale_all_dim"):
        return 1.0
    return yarn_mscale(settings.number("factor"), settings.number("mscale_all_dim"))


def _queries(layer: Scope, count: int, plain: int, rotary: int) -> tuple[tuple[Linear, Norm] | None, Linear, Linear]:
    """The queries' low-rank down-projection if there is one, and the projections to their plain and rotary parts."""
    size, down = plain + rotary, None
    if layer.config.get("q_lora_rank"):
        rank = layer.config.count("q_lora_rank")
        norm = _low_rank_norm(layer, ("self_attn.q_a_layernorm", "attn_q_a_norm"), rank)
        down = layer.linear(("self_attn.q_a_proj", "attn_q_a"), rank), norm
        whole = layer.linear(("self_attn.q_b_proj", "attn_q_b"), count * size, rank)
    else:
        whole = layer.linear(QUERY, count * size)
    first, second = _split_heads(count, plain, rotary)
    return down, linear_rows(whole, first), linear_rows(whole, second)


def _up_projections(layer: Scope, count: int, rank: int, plain: int, value: int) -> tuple[Tensor, Tensor]:
    if layer.has(_KEY_UP):
        key_up, value_up = layer.weight(_KEY_UP, count, rank, plain), layer.weight(_VALUE_UP, count, value, rank)
        layer.builder.tensors.skip(layer.name("attn_kv_b."))  # some files keep the tensor that these were cut from
        return key_up.row_slice(0, count * rank), value_up.row_slice(0, count * value)
    both = layer.weight(("self_attn.kv_b_proj", "attn_kv_b"), count * (plain + value), rank)
    keys, values = (both.take_rows(rows) for rows in _split_heads(count, plain, value))
    key_up = replace(keys, shape=(count, plain, rank)).transposed().row_slice(0, count * rank)
    if both.format not in blocks.FLOAT_FORMATS and plain % 32 == 0:  # transposing has made it float32
        key_up = key_up.quantised("Q8_0")
    return key_up, values


def _split_heads(count: int, first: int, second: int) -> tuple[list[int], list[int]]:
    """The rows of all heads' first parts, and those of their second parts."""
    size = first + second
    rows = range(count * size)
    return [row for row in rows if row % size < first], [row for row in rows if row % size >= first]


def _low_rank_norm(layer: Scope, name: Name, size: int) -> Norm:
    # transformers hard-codes this norm's epsilon, and llama.cpp uses the model's.
    norm = layer.norm(name, size)
    return norm if layer.builder.is_gguf else replace(norm, epsilon=1e-6)
