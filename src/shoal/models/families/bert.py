"""BERT encoders, as sentence-transformers saves them."""

from pathlib import Path

from shoal._errors import CheckpointError
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import read_json, read_json_list
from shoal.models.metadata import Config, TensorLoader
from shoal.models.mixers import Attention, Heads
from shoal.models.primitives import Mlp
from shoal.models.readouts import Pool
from shoal.models.spec import Layer, Model, ModelSpec

_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}


def with_first_type(positions: Floats, types: Floats) -> Floats:
    """A single text's tokens all have type 0."""
    summed: Floats = positions + types[0]
    return summed


def build_bert(folder: Path, config: Config, tensors: TensorLoader) -> Model:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("quantization_config", None)
    width, heads, inner = (config.count(key) for key in ("hidden_size", "num_attention_heads", "intermediate_size"))
    config.check_heads(heads, heads, width // heads, width)
    positions, epsilon = config.count("max_position_embeddings", 512), config.number("layer_norm_eps", 1e-12)
    options = Config(folder, read_json(folder / "sentence_bert_config.json", required=False))
    longest = read_json(folder / "tokenizer_config.json", required=False).get("model_max_length")
    longest = longest if type(longest) is int and 0 < longest < positions else positions
    spec = ModelSpec(
        architecture="bert",
        layers=config.count("num_hidden_layers"),
        width=width,
        mlp_width=inner,
        heads=heads,
        kv_heads=heads,
        vocabulary=config.count("vocab_size"),
        context=min(positions, options.count("max_seq_length", longest)),
        causal=False,
        post_norm=True,
        readout=_pooling(folder, width, bool(options.get("do_lower_case"))),
    )
    root = tensors.prefix("embeddings.word_embeddings.weight", "")

    def layer(prefix: str) -> Layer:
        up = tensors.linear(f"{prefix}.intermediate.dense", inner, width)
        return Layer(
            mixer=Attention(
                heads=Heads(count=heads, kv_count=heads, size=width // heads, scale=(width // heads) ** -0.5),
                query=tensors.linear(f"{prefix}.attention.self.query", width, width),
                key=tensors.linear(f"{prefix}.attention.self.key", width, width),
                value=tensors.linear(f"{prefix}.attention.self.value", width, width),
                output=tensors.linear(f"{prefix}.attention.output.dense", width, width),
            ),
            after_mixer=tensors.layer_norm(f"{prefix}.attention.output.LayerNorm", width, epsilon),
            mlp=Mlp(
                up,
                tensors.linear(f"{prefix}.output.dense", width, inner),
                None,
                config.activation("hidden_act", "gelu"),
            ),
            after_mlp=tensors.layer_norm(f"{prefix}.output.LayerNorm", width, epsilon),
        )

    types = tensors.take(f"{root}embeddings.token_type_embeddings.weight", config.count("type_vocab_size", 2), width)
    table = tensors.take(f"{root}embeddings.position_embeddings.weight", positions, width)
    tensors.skip(f"{root}pooler.", f"{root}embeddings.position_ids", "cls.")
    return Model(
        spec=spec,
        embedding=tensors.take(f"{root}embeddings.word_embeddings.weight", spec.vocabulary, width),
        positions=table.computed(with_first_type, types),
        embedding_norm=tensors.layer_norm(f"{root}embeddings.LayerNorm", width, epsilon),
        layers=tuple(layer(f"{root}encoder.layer.{index}") for index in range(spec.layers)),
    )


def _pooling(folder: Path, width: int, lower_case: bool) -> Pool:
    modules = read_json_list(folder / "modules.json")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise CheckpointError(
            f"{folder} has the modules {', '.join(kinds)!r:.120}; Shoal runs Transformer, Pooling and Normalize"
        )
    Config(folder, read_json(folder / "config_sentence_transformers.json", required=False)).require(
        "default_prompt_name", None
    )
    stored = read_json(folder / "1_Pooling/config.json")
    flags = [
        key.removeprefix("pooling_mode_") for key, value in stored.items() if key.startswith("pooling_mode_") and value
    ]
    mode = stored.get("pooling_mode") or "+".join(_MODES.get(flag, flag) for flag in flags)
    return Pool(
        mode=Config(folder, {"pooling_mode": mode}).require("pooling_mode", *_MODES.values()),
        dimensions=width,
        normalised=len(kinds) == 3,
        lower_case=lower_case,
    )
