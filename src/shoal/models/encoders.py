"""BERT and its relatives, as embedders and as cross-encoders: RoBERTa, XLM-RoBERTa, MPNet and nomic-bert."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import Tensor, constant
from shoal.models import maths
from shoal.models.building.builder import linear_rows
from shoal.models.building.metadata import CheckpointConfig, TensorLoader, gguf_keys
from shoal.models.building.rope import read_rope
from shoal.models.parts import Attention, Heads, Linear, Mlp, Norm
from shoal.models.retrieval import as_embedder, read_classifier, text_length
from shoal.models.spec import Dense, DenseHead, Layer, Model, ModelSpec


@dataclass(frozen=True, kw_only=True)
class _EncoderNames:
    """An encoder family's names for its modules. The defaults are BERT's."""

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


_BERT = _EncoderNames()
_ROBERTA = replace(_BERT, pooler="classifier.dense", classifier="classifier.out_proj")
_MPNET = replace(
    _ROBERTA,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    after_attention="attention.LayerNorm",
)
_NOMIC = _EncoderNames(
    embedding_norm="emb_ln",
    layers="encoder.layers",
    output="attn.out_proj",
    after_attention="norm1",
    up="mlp.fc11",
    down="mlp.fc2",
    after_mlp="norm2",
)
_GGUF = _EncoderNames(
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
_BUCKETS = 32  # MPNet's buckets of relative positions: 16 for each direction


def build_encoder(checkpoint: Checkpoint, kind: str, tensors: TensorLoader, ctx_size: int | None) -> Model:
    return _EncoderReader(checkpoint, kind, tensors, ctx_size).model()


def _read_config(checkpoint: Checkpoint, kind: str, tensors: TensorLoader) -> tuple[CheckpointConfig, _EncoderNames]:
    """An encoder's settings under the keys of BERT's config.json, and its modules' names.

    The settings also have `first_position`, and `rope_theta` for a model with no table of positions.
    """
    if checkpoint.kind == "gguf":
        return CheckpointConfig(checkpoint.path, _from_gguf(checkpoint, kind, tensors)), _GGUF
    config = CheckpointConfig.of(checkpoint)
    config.require("is_decoder", False)
    config.require("quantization_config", None)
    if kind == "nomic_bert":
        return config.merged(config, _from_nomic(config), {"first_position": 0}), _NOMIC
    config.require("position_embedding_type", "absolute")
    # RoBERTa and MPNet count positions from after the padding token's id.
    first = {"bert": 0, "mpnet": 2}.get(kind, config.count("pad_token_id", 1, least=0) + 1)
    return config.merged(config, {"first_position": first, "rope_theta": None}), ENCODERS[kind]


def _from_nomic(config: CheckpointConfig) -> dict[str, Any]:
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


def _positions_plus_types(first: int, context: int, type_count: int, positions: Floats, types: Floats) -> Floats:
    """The position table plus a token type's embedding, stacked for the first `type_count` types.

    If `positions` is a vector, every position gets it.
    """
    rows = positions[first : first + context] if positions.ndim == 2 else np.tile(positions, (context, 1))
    return np.concatenate([rows + row for row in np.atleast_2d(types)[:type_count]])


def _bias_by_distance(context: int, buckets: Floats) -> Floats:
    """Expand MPNet's buckets to `Heads.position_bias`.

    Distances under 8 have a bucket each. Each later bucket spans a factor of sqrt(2), and the last takes the rest.
    """
    ahead = np.arange(1 - context, context)
    far = 1 + np.frexp(ahead * ahead)[1]
    bucket = np.where(abs(ahead) < 8, abs(ahead), np.minimum(far, 15)) + 16 * (ahead > 0)
    return np.asarray(buckets[bucket].T)


class _EncoderReader:
    def __init__(self, checkpoint: Checkpoint, kind: str, tensors: TensorLoader, ctx_size: int | None) -> None:
        self._checkpoint, self._kind, self._tensors = checkpoint, kind, tensors
        self._config, self._names = config, names = _read_config(checkpoint, kind, tensors)
        self._width, self._inner = config.count("hidden_size"), config.count("intermediate_size")
        self._root = tensors.prefix(f"{names.words}.weight", "")
        self._first = config.count("first_position", least=0)
        self._positions = config.count("max_position_embeddings", 512, least=self._first + 1)
        self._context = text_length(checkpoint, self._positions - self._first, ctx_size)

    def model(self) -> Model:
        config, names, tensors, root = self._config, self._names, self._tensors, self._root
        heads, layers = self._heads(), config.count("num_hidden_layers")
        spec = ModelSpec(
            architecture=self._kind,
            layers=layers,
            width=self._width,
            mlp_width=self._inner,
            heads=heads.count,
            kv_heads=heads.count,
            vocabulary=config.count("vocab_size"),
            context=self._context,
            causal=False,
            outputs_every_row=True,
            has_fixed_context=True,
            post_norm=True,
        )
        types, classifies = self._types(), f"{names.classifier}.weight" in tensors
        type_count = min(types.rows, 2 if classifies else 1)
        model = Model(
            spec=spec,
            embedding=tensors.take(f"{root}{names.words}.weight", spec.vocabulary, self._width),
            positions=self._position_table(types, type_count),
            embedding_norm=self._norm(root + names.embedding_norm),
            layers=tuple(self._layer(f"{root}{names.layers}.{index}.", heads) for index in range(layers)),
        )
        if classifies:
            model = self._as_reranker(model, has_token_types=type_count > 1)
        else:
            model = as_embedder(model, self._checkpoint, tensors)
        # Pre-training heads and buffers, which nothing reads.
        tensors.skip(f"{root}pooler.", f"{root}embeddings.position_ids", "cls.", "lm_head.")
        return model

    def _heads(self) -> Heads:
        config, count = self._config, self._config.count("num_attention_heads")
        size = self._width // count
        config.check_heads(count, count, size, self._width)
        heads = Heads(count=count, kv_count=count, size=size, scale=maths.inverse_sqrt(size))
        if config.get("rope_theta"):
            base = CheckpointConfig(self._checkpoint.path, {"rope_theta": config.get("rope_theta")})
            return replace(heads, rope=read_rope(base, size, self._context, None)[0])
        if self._kind == "mpnet":
            buckets = self._tensors.take(f"{self._root}encoder.relative_attention_bias.weight", _BUCKETS, count)
            bias = buckets.computed(partial(_bias_by_distance, self._context), shape=(count, 2 * self._context - 1))
            return replace(heads, position_bias=bias)
        return heads

    def _types(self) -> Tensor:
        name = f"{self._root}{self._names.types}.weight"
        if self._kind == "mpnet":
            return constant(0.0, self._width)
        if self._tensors.shape(name) == (self._width,):  # as GGUF stores a single one
            return self._tensors.take(name, self._width)
        return self._tensors.take(name, self._config.count("type_vocab_size", 2), self._width)

    def _position_table(self, types: Tensor, type_count: int) -> Tensor:
        if self._config.get("rope_theta"):
            table = constant(0.0, self._width)
        else:
            table = self._tensors.take(f"{self._root}{self._names.positions}.weight", self._positions, self._width)
        summed = partial(_positions_plus_types, self._first, self._context, type_count)
        return table.computed(summed, types, shape=(type_count * self._context, self._width))

    def _layer(self, prefix: str, heads: Heads) -> Layer:
        names, width, inner = self._names, self._width, self._inner

        def linear(name: str, outputs: int = width, inputs: int = width) -> Linear:
            return self._tensors.linear(prefix + name, outputs, inputs)

        if f"{prefix}{names.fused_qkv}.weight" in self._tensors:
            fused = linear(names.fused_qkv, 3 * width)
            query, key, value = (linear_rows(fused, range(at, at + width)) for at in (0, width, 2 * width))
        else:
            query, key, value = map(linear, names.qkv)
        gate = linear(names.gate, inner) if heads.rope else None  # nomic-bert's SwiGLU
        activation = self._config.activation("hidden_act", "gelu")
        return Layer(
            mixer=Attention(heads=heads, query=query, key=key, value=value, output=linear(names.output)),
            after_mixer=self._norm(prefix + names.after_attention),
            mlp=Mlp(linear(names.up, inner), linear(names.down, width, inner), gate, activation),
            after_mlp=self._norm(prefix + names.after_mlp),
        )

    def _norm(self, name: str) -> Norm:
        tensors, epsilon = self._tensors, self._config.number("layer_norm_eps", 1e-12)
        if f"{name}.gamma" in tensors:  # as in Google's first checkpoints
            return Norm(tensors.take(f"{name}.gamma", self._width), epsilon, tensors.take(f"{name}.beta", self._width))
        return tensors.layer_norm(name, self._width, epsilon)

    def _as_reranker(self, model: Model, *, has_token_types: bool) -> Model:
        pooler = self._names.pooler.format(root=self._root)
        readout, last = read_classifier(self._checkpoint, self._tensors, self._names.classifier, self._width, "cls")
        if self._checkpoint.kind == "gguf" and f"{pooler}.weight" not in self._tensors:
            raise CheckpointError(
                f"{self._checkpoint.path} lacks the pooler that its classifier was trained on, which llama.cpp's "
                "converter leaves out of a BERT reranker; use the model's safetensors"
            )
        head = DenseHead((Dense(self._tensors.linear(pooler, self._width, self._width), tanh=True), Dense(last)))
        spec = replace(model.spec, readout=replace(readout, has_token_types=has_token_types))
        return replace(model, spec=spec, head=head)
