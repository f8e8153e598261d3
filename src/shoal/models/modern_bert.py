"""ModernBERT, as an embedder and as a cross-encoder: norms before each branch, RoPE, GeGLU, and two-sided windows."""

from dataclasses import replace
from typing import Any

from gguf import PoolingType

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import constant
from shoal.models import maths
from shoal.models.building.attention import is_windowed
from shoal.models.building.builder import ModelBuilder, Name, Scope
from shoal.models.building.gguf_config import window_types
from shoal.models.building.metadata import CheckpointConfig, TensorLoader, gguf_keys
from shoal.models.parts import Attention, Heads, Mlp, Norm
from shoal.models.retrieval import as_embedder, read_classifier, text_length
from shoal.models.spec import Dense, DenseHead, Layer, Model, ModelSpec

MODERN_BERT, GGUF_MODERN_BERT = "modernbert", "modern-bert"

_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "local_attention": 128,
}
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "norm_eps": "attention.layer_norm_epsilon",
    "hidden_activation": "hidden_activation",
    "classifier_activation": "classifier.activation",
    "local_attention": "attention.sliding_window",
    "global_rope_theta": "rope.freq_base",
    "local_rope_theta": "rope.freq_base_swa",
}


def build_modern_bert(checkpoint: Checkpoint, tensors: TensorLoader, ctx_size: int | None) -> Model:
    config = _read_config(checkpoint, tensors)
    builder = ModelBuilder(GGUF_MODERN_BERT if tensors.is_gguf else MODERN_BERT, config, tensors, None)
    root, top = Scope(builder, tensors.prefix("embeddings.tok_embeddings.weight", "")), Scope(builder, "")
    prefix, width = root.name(("layers", "blk")), builder.width
    layers = tuple(_layer(Scope(builder, f"{prefix}.{i}.", i)) for i in range(config.count("num_hidden_layers")))
    heads, context = (
        config.count("num_attention_heads"),
        text_length(checkpoint, config.count("max_position_embeddings"), ctx_size),
    )
    sizes = len(layers), width, config.count("intermediate_size"), heads, heads, builder.vocabulary, context
    model = Model(
        spec=ModelSpec(builder.architecture, *sizes).as_encoder(),
        embedding=root.weight(("embeddings.tok_embeddings", "token_embd"), builder.vocabulary, width),
        embedding_norm=_norm(root, ("embeddings.norm", "token_embd_norm")),
        layers=layers,
        final_norm=_norm(root, ("final_norm", "output_norm")),
    )
    if not top.has(classifier := ("classifier", "cls.output")):
        tensors.skip("head.", "decoder.", "cls.")  # the pre-training head
        return as_embedder(model, checkpoint, tensors)
    pooling = config.require("classifier_pooling", "cls", "mean")
    readout, last = read_classifier(checkpoint, tensors, top.name(classifier), width, pooling)
    activation, norm = config.activation("classifier_activation", "gelu"), _norm(top, ("head.norm", "cls.norm"))
    first = Dense(top.linear(("head.dense", "cls"), width), activation=activation, norm=norm)
    return replace(model, spec=replace(model.spec, readout=readout), head=DenseHead((first, Dense(last))))


def _read_config(checkpoint: Checkpoint, tensors: TensorLoader) -> CheckpointConfig:
    given = CheckpointConfig.of(checkpoint)
    given.require("quantization_config", None)
    config = given.merged(_DEFAULTS, _from_gguf(gguf_keys(checkpoint), tensors) if tensors.is_gguf else given)
    full, local = config.number("global_rope_theta", 160000.0), config.number("local_rope_theta", 10000.0)
    config.require("rope_scaling", None)
    bases = {"full_attention": {"rope_theta": full}, "sliding_attention": {"rope_theta": local}}
    return config.merged(config, {"default_rope_parameters": bases, "rope_theta": full})


def _from_gguf(keys: CheckpointConfig, tensors: TensorLoader) -> dict[str, Any]:
    keys.require("decision.block_count", 0)
    keys.require("rope.scaling.type", "none")
    values = {name: keys.get(key) for name, key in _GGUF_KEYS.items() if keys.get(key) is not None}
    # Without this key, llama.cpp pools by the mean.
    pooling = keys.require("classifier.pooling_type", int(PoolingType.MEAN), int(PoolingType.CLS))
    return values | {
        "vocab_size": (tensors.shape("token_embd.weight") or (1,))[0],
        "layer_types": window_types(keys, 3, full_first=True),
        "classifier_pooling": "mean" if pooling == PoolingType.MEAN else "cls",
    }


def _layer(layer: Scope) -> Layer:
    config, width, inner = layer.config, layer.builder.width, layer.config.count("intermediate_size")
    count = config.count("num_attention_heads")
    config.check_heads(count, count, size := width // count, width)
    windowed = is_windowed(layer, layer.index % config.count("global_attn_every_n_layers", 3) > 0)
    heads = Heads(
        count=count,
        kv_count=count,
        size=size,
        scale=maths.inverse_sqrt(size),
        rope=layer.builder.rope(size, "sliding_attention" if windowed else "full_attention"),
        window=config.count("local_attention") // 2 + 1 if windowed else None,
    )
    query, key, value = layer.fused(("attn.Wqkv", "attn_qkv"), width, width, width)
    gate, up = layer.fused(("mlp.Wi", "ffn_up"), inner, inner)
    output, down = layer.linear(("attn.Wo", "attn_output"), width), layer.linear(("mlp.Wo", "ffn_down"), width, inner)
    return Layer(
        mixer_norm=_norm(layer, "attn_norm") if layer.index else None,
        mixer=Attention(heads=heads, query=query, key=key, value=value, output=output),
        mlp_norm=_norm(layer, ("mlp_norm", "ffn_norm")),
        mlp=Mlp(up, down, gate, config.activation("hidden_activation", "gelu")),
    )


def _norm(scope: Scope, name: Name) -> Norm:
    """A LayerNorm, which usually has no bias."""
    width, bias = scope.builder.width, f"{scope.choose(name)}.bias"
    offset = scope.tensor(bias, width) if scope.shape(bias) else constant(0, width)
    return Norm(scope.weight(name, width), scope.config.number("norm_eps"), offset)
