"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse attention and n-grams."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.draft_heads import MTP_HEAD
from shoal.checkpoints.tensor import Tensor, stacked_rows
from shoal.models.building.builder import Family, ModelBuilder, Scope
from shoal.models.building.feed_forward import read_mlp
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.recurrent import read_convolution, read_gated_delta
from shoal.models.families import qwen3_5
from shoal.models.parts import Attention, Indexer, Linear, Mixer, NgramMemory, NgramTable, Norm, StreamMixer
from shoal.models.spec import Bridge, DraftHead, Layer, Model

_MAX_BUDGET = 8192  # positions. The kernel lists them on a thread's stack.
_MAX_TAPS = 64


def _build(builder: ModelBuilder, *, sparse: bool) -> Model:
    config = builder.config
    qwen3_5.set_norm_offset(builder)
    is_sigmoid = (
        config.require(config.either("output_gate_type", "hidden_act"), "silu", "swish", "sigmoid") == "sigmoid"
    )
    if builder.width % 16 or config.count("hc_count") < 2:
        raise config.invalid("hc_count", "two or more streams, with a width that 16 divides,")
    with_ngrams = config.items("ple_layer_ids")  # counted from 1
    if not all(type(each) is int and 0 < each <= config.count("num_hidden_layers") for each in with_ngrams):
        raise config.invalid("ple_layer_ids", "a list of layers")

    def layer(scope: Scope) -> Layer:
        mixer: Mixer
        if qwen3_5.is_linear(scope, "indexed_attention", "full_attention"):
            mixer = replace(
                read_gated_delta(scope, gguf_tiled=True), gate_activation="sigmoid" if is_sigmoid else "silu"
            )
        else:
            mixer = _attention(scope)
        return replace(
            _layer(scope, mixer, sparse=sparse), memory=_memory(scope) if scope.index + 1 in with_ngrams else None
        )

    model = builder.model(layer, final_norm=None, streams=config.count("hc_count"))
    return replace(model, final_mixer=_stream_mixer(builder.root, "hyper_connection_mixer", "output_hc", injects=False))


def _layer(layer: Scope, mixer: Mixer, *, sparse: bool) -> Layer:
    first = _stream_mixer(layer, "attn_hyper_connection", "hc_attn", injects=True)
    second = _stream_mixer(layer, "mlp_hyper_connection", "hc_ffn", injects=True)
    return Layer(
        mixer=mixer, mlp=qwen3_5.sparse_mlp(layer) if sparse else read_mlp(layer), stream_mixers=(first, second)
    )


def _stream_norm(scope: Scope, name: tuple[str, str]) -> Norm:
    return scope.norm(name, scope.config.count("hc_count") * scope.builder.width, group=scope.builder.width)


def _stream_mixer(scope: Scope, module: str, stem: str, *, injects: bool) -> StreamMixer:
    """`module` is its name in safetensors, and `stem` starts its tensors' names in GGUF."""
    streams, rank = scope.config.count("hc_count"), scope.config.count("hc_lowrank")
    width, inject = streams * scope.builder.width, None
    if scope.has(f"{stem}_down_inject"):
        down, inject = scope.fused(f"{stem}_down_inject", rank, streams, inputs=width)
    else:
        down = scope.linear((f"{module}.input_mix_weight_down", f"{stem}_down"), rank, width)
        inject = scope.linear((f"{module}.block_inject_weight", f"{stem}_inject"), streams, width) if injects else None
    up = scope.linear((f"{module}.input_mix_weight_up", f"{stem}_up"), width, rank)
    return StreamMixer(norm=_stream_norm(scope, (f"{module}.hc_norm", f"{stem}_norm")), down=down, up=up, inject=inject)


def _attention(layer: Scope) -> Attention:
    config, attention = layer.config, qwen3_5.gated_attention(layer)
    config.require("indexer_kv_heads", 1)
    count, size = config.count("indexer_n_heads"), config.count("indexer_head_dim")
    block, budget = config.require("indexer_compress_ratio", 4, 2, 8, 16), config.count("indexer_budget")
    assert attention.heads.rope
    rotary = 2 * len(attention.heads.rope.frequencies)
    if attention.heads.size % 32 or rotary % 4:
        raise config.invalid("head_dim", "a multiple of 32, of which a multiple of 4 rotates,")
    if size % 32 or not rotary <= size <= 512:
        raise config.invalid("indexer_head_dim", f"a multiple of 32 from {rotary} to 512")
    if budget % block or budget > _MAX_BUDGET:
        raise config.invalid("indexer_budget", f"a multiple of {block} up to {_MAX_BUDGET:,}")
    if layer.builder.is_gguf:
        query, key = layer.linear("indexer.q_proj", count * size), layer.linear("indexer.k_proj", size)
    else:
        query, key = layer.fused("self_attn.indexer.index_qk_proj", count * size, size)
    query_norm, key_norm = (layer.norm((f"self_attn.indexer.{x}_layernorm", f"indexer.{x}_norm"), size) for x in "qk")
    indexer = Indexer(
        heads=count, size=size, block=block, chosen=budget // block, query_norm=query_norm, key_norm=key_norm
    )
    return replace(attention, heads=replace(attention.heads, indexer=indexer), index=(query, key))


def _memory(layer: Scope) -> NgramMemory:
    config, ngrams = layer.config, _ngrams(layer)
    inputs, width = len(ngrams.sizes) * ngrams.table.columns, config.count("hc_count") * layer.builder.width
    taps, dilation = config.count("ple_conv_kernel_size"), config.count("ngram_size")
    if (taps - 1) * dilation >= _MAX_TAPS:
        raise config.invalid("ple_conv_kernel_size", f"a convolution over at most {_MAX_TAPS} tokens")
    convolution = read_convolution(layer, ("ple.conv1d", "ple_conv1d"), width, taps, "silu")
    weight = convolution.weight.computed(partial(dilated, dilation), shape=(width, (taps - 1) * dilation + 1))
    query, key, conv = (_stream_norm(layer, (f"ple.norm_{x}", f"ple_norm_{x}")) for x in ("query", "key", "conv"))
    return NgramMemory(
        ngrams=ngrams,
        key=layer.linear(("ple.key_proj", "ple_key"), width, inputs),
        value=layer.linear(("ple.value_proj", "ple_value"), layer.builder.width, inputs),
        query_norm=query,
        key_norm=key,
        convolution_norm=conv,
        convolution=replace(convolution, weight=weight),
    )


def dilated(dilation: int, weight: Floats) -> Floats:
    """A convolution's taps, with zeros for the tokens that it skips."""
    spaced = np.zeros((len(weight), (weight.shape[1] - 1) * dilation + 1), np.float32)
    spaced[:, ::dilation] = weight
    return spaced


def _ngrams(layer: Scope) -> NgramTable:
    config, longest = layer.config, layer.config.count("ngram_size", least=2)
    heads = (longest - 1) * config.count("heads_per_ngram")
    size, rest = divmod(config.count("ple_embed_dim", layer.builder.width), heads)
    if rest or size % 32:
        raise config.invalid("ple_embed_dim", f"a multiple of 32 for each of {heads} heads")
    table = _table(layer, size)

    def numbers(name: str, count: int) -> tuple[int, ...]:
        if not layer.builder.is_gguf:
            return tuple(layer.builder.tensors.integers(layer.name(f"ple.ple_embedding.{name}"), count))
        if len(values := config.items(name)) != count or not all(type(x) is int and 0 <= x < 1 << 63 for x in values):
            raise config.invalid(name, f"a list of {count} integers")
        return tuple(values)

    offsets, sizes = numbers("ngram_heads_offsets", heads), numbers("ngram_heads_vocab_sizes", heads)
    if not all(0 <= first < first + rows <= table.rows < 1 << 31 for first, rows in zip(offsets, sizes, strict=True)):
        raise config.invalid("ngram_vocab_size_base", f"a size that fits the n-gram table's {table.rows:,} rows")
    ends = config.get("eos_token_id")
    boundary = config.merged({"eos_token_id": ends[0] if isinstance(ends, list) and ends else ends}).count(
        "eos_token_id", least=0
    )
    return NgramTable(
        table=table, multipliers=numbers("layer_multipliers", longest), offsets=offsets, sizes=sizes, boundary=boundary
    )


def _table(layer: Scope, size: int) -> Tensor:
    """Safetensors usually have it in many shards."""
    scope = layer.builder.root if layer.builder.is_gguf else layer
    name, shards = scope.choose(("ple.ple_embedding.ngram_embedding", "per_layer_token_embd")), list[Tensor]()
    while scope.has(shard := f"{name}.shard_{len(shards)}"):
        shards.append(scope.weight(shard, scope.outputs(shard), size))
    if len({shard.format for shard in shards}) > 1:
        raise layer.config.invalid("dtype", "one type for the whole n-gram table")
    return stacked_rows(shards) if shards else scope.weight(name, scope.outputs(name), size)


def _mtp(builder: ModelBuilder, model: Model, *, sparse: bool) -> Model | None:
    """One layer of sparse attention, which reads all of the target's streams."""
    whole, layer = qwen3_5.mtp_scopes(builder, model)
    width = builder.width
    if not whole.has(("fc_hidden", "nextn.eh_proj")):
        return None
    if builder.is_gguf:
        projection = whole.linear("nextn.eh_proj", width, 2 * width)
    else:
        first, second = (whole.weight(name, width, width) for name in ("fc_embedding", "fc_hidden"))
        projection = Linear(first.computed(side_by_side, second, shape=(width, 2 * width)))
    part = DraftHead(
        name=MTP_HEAD,
        state_width=model.spec.row_width,
        from_target=Bridge(),
        from_itself=Bridge(),
        embedding_norm=whole.norm(("pre_fc_norm_embedding", "nextn.enorm")),
        state_norm=_stream_norm(whole, ("pre_fc_norm_hidden", "nextn.hnorm")),
        projection=projection,
    )
    return Model(
        spec=replace(model.spec, layers=1),
        embedding=model.embedding,
        draft_head=part,
        layers=(_layer(layer, _attention(layer), sparse=sparse),),
        final_mixer=_stream_mixer(whole, "hyper_connection_mixer", "nextn.hc_head", injects=False),
        head=model.head,
    )


def side_by_side(*matrices: Floats) -> Floats:
    return np.hstack(matrices)


def _gguf_config(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    config, key = qwen3_5.hybrid_gguf_config(keys, tensors), "attention.compress_ratios"
    ratios = {each for each in keys.items(key) if type(each) is int and each}
    if len(ratios) != 1:
        raise keys.invalid(key, "one size of block for all layers of attention")
    config |= {
        "output_gate_type": "sigmoid",
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }
    if not keys.items("ple.layers"):
        return config
    longest, heads = keys.count("ple.ngram_size", least=2), keys.count("ple.heads_per_ngram")
    return config | {
        "ple_layer_ids": [each + 1 if type(each) is int else each for each in keys.items("ple.layers")],
        "ple_embed_dim": (longest - 1) * heads * keys.count("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "eos_token_id": keys.count("ple.eos_token_id", least=0),
        "layer_multipliers": keys.items("ple.layer_multipliers"),
        "ngram_heads_offsets": keys.items("ple.head_offsets"),
        "ngram_heads_vocab_sizes": keys.items("ple.head_vocab_sizes"),
    }


_COMMON = qwen3_5.COMMON | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
}
_DENSE = _COMMON | {"intermediate_size": 12288, "indexer_n_heads": 16}
_SPARSE = _COMMON | {
    "indexer_n_heads": 4,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _family(defaults: dict[str, Any], gguf: str | None, wrapper: str, *, sparse: bool) -> Family:
    build, mtp = partial(_build, sparse=sparse), partial(_mtp, sparse=sparse)
    return Family(build, defaults, gguf, _gguf_config, (wrapper,), qwen3_5.UNUSED, mtp=mtp)


# llama.cpp has only Qwen3.8-Flash-Next's architecture.
FAMILIES = {
    "qwen4_text": _family(_DENSE, None, "qwen4", sparse=False),
    "qwen4_moe_text": _family(_SPARSE, None, "qwen4_moe", sparse=True),
    "qwen4_exp_text": _family(_SPARSE, "qwen4exp", "qwen4_exp", sparse=True),
}
