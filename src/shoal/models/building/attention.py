"""Grouped-query attention, as most families have it."""

from dataclasses import replace
from typing import Any

import numpy as np

from shoal.models import maths
from shoal.models.building.builder import Name, Scope, linear_rows
from shoal.models.mixers import Attention, Heads
from shoal.models.primitives import Linear

QUERY, KEY, VALUE = ("self_attn.q_proj", "attn_q"), ("self_attn.k_proj", "attn_k"), ("self_attn.v_proj", "attn_v")
FUSED_QKV, OUTPUT = ("self_attn.qkv_proj", "attn_qkv"), ("self_attn.o_proj", "attn_output")
QUERY_NORM, KEY_NORM = ("self_attn.q_norm", "attn_q_norm"), ("self_attn.k_norm", "attn_k_norm")


def read_heads(
    layer: Scope, *, windowed: bool = False, rotary: bool = True, norms: bool = False, **changes: Any
) -> Heads:
    """As the config describes them. `norms` reads those of queries and keys, and `changes` sets fields of `Heads`."""
    config, builder = layer.config, layer.builder
    for key in ("attn_logit_softcapping", "clip_qkv"):
        config.require(key, None)
    config.require("rope_interleaved", False)
    count = config.count("num_attention_heads")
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
    """By layer_types, or `default` in a config that has none."""
    types = ("sliding_attention", "full_attention") if default else ("full_attention", "sliding_attention")
    return layer.builder.layer_type(layer.index, *types) == "sliding_attention"


def read_attention(
    layer: Scope,
    heads: Heads,
    *,
    gguf_interleaved: bool = False,
    gated: bool = False,
    names: tuple[Name, Name, Name, Name] = (QUERY, KEY, VALUE, OUTPUT),
) -> Attention:
    """From three tensors or a fused one. `gguf_interleaved`: the family's GGUF files order Q and K for GPT-J's RoPE.

    If `gated`, the rows of each head's query are followed by those of its gate.
    """
    queries, keys, gate = heads.count * heads.size, heads.kv_count * heads.size, None
    query, key, value = _projections(layer, names[:3], (queries * (2 if gated else 1), keys, keys))
    if gated:
        rows = np.arange(2 * queries).reshape(heads.count, 2, heads.size)
        query, gate = (linear_rows(query, rows[:, half].ravel().tolist()) for half in (0, 1))
    if gguf_interleaved and layer.builder.is_gguf:
        rotary_size = 2 * len((heads.rope or layer.builder.rope(heads.size)).frequencies)
        query, key = (to_neox_order(each, heads.size, rotary_size) for each in (query, key))
    output = layer.linear(names[3], layer.builder.width, queries)
    return Attention(heads=heads, query=query, key=key, value=value, gate=gate, output=output)


def _projections(layer: Scope, names: tuple[Name, ...], sizes: tuple[int, ...]) -> list[Linear]:
    if not layer.has(FUSED_QKV):
        return [layer.linear(name, size) for name, size in zip(names, sizes, strict=True)]
    tensors, parts = layer.builder.tensors, layer.fused(FUSED_QKV, *sizes)
    biases = [f"{layer.name(name)}.bias" for name in names]  # which some GGUF files keep apart from fused weights
    return [
        Linear(part.weight, tensors.take(bias, part.weight.rows)) if bias in tensors and not part.bias else part
        for part, bias in zip(parts, biases, strict=True)
    ]


def to_neox_order(linear: Linear, head_size: int, rotary_size: int) -> Linear:
    """Reorders each head's outputs, from neighbours that rotate together to the two halves that `Rope` rotates."""
    order = (*range(0, rotary_size, 2), *range(1, rotary_size, 2), *range(rotary_size, head_size))
    return linear_rows(linear, [head + row for head in range(0, linear.weight.rows, head_size) for row in order])
