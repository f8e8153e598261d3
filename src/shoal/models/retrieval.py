"""Embedders and rerankers: reads their pooling, dense layers and classifiers.

It also builds those that are made from a language model: Qwen3-Embedding, both EmbeddingGemmas and Qwen3-Reranker.
The others are in `encoders` and `modern_bert`.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import PoolingType

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint, read_json, read_json_list
from shoal.checkpoints.safetensors_folder import open_folder
from shoal.models.building.metadata import CheckpointConfig, TensorLoader, gguf_keys
from shoal.models.parts import Linear
from shoal.models.spec import (
    DEFAULT_INSTRUCTION,
    EMBEDDING_GEMMA_2,
    Classify,
    Dense,
    DenseHead,
    Model,
    PooledEmbedding,
    PoolingMode,
)

GGUF_EMBEDDING_GEMMA = "gemma-embedding"
_GEMMA_2_TOKENS = 8192  # unless `ctx_size` asks for more. Its config allows 262,144, which no single step could hold.

# The prompt that Qwen3-Reranker was trained on.
_QWEN3_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
_QWEN3_TEMPLATE = (
    f'<|im_start|>system\n{_QWEN3_TASK} Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_GGUF_MODES: dict[int, PoolingMode] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"

Build = Callable[[Checkpoint], Model]


def build_decoder(
    checkpoint: Checkpoint, kind: str, tensors: TensorLoader, build: Build, ctx_size: int | None
) -> Model:
    """Build a language model with `build`, and make it an embedder or a reranker if the checkpoint is one."""
    is_gguf, config = checkpoint.kind == "gguf", CheckpointConfig.of(checkpoint)
    if kind == GGUF_EMBEDDING_GEMMA or (kind == "gemma3_text" and config.get("use_bidirectional_attention")):
        return as_embedder(_embedding_gemma(checkpoint, tensors, build, ctx_size), checkpoint, tensors)
    if kind in EMBEDDING_GEMMA_2:
        model = build(checkpoint)
        context = text_length(checkpoint, min(model.spec.context, max(_GEMMA_2_TOKENS, ctx_size or 0)), ctx_size)
        return as_embedder(replace(model, spec=replace(model.spec, context=context)), checkpoint, tensors)
    if _has_pooling(checkpoint):
        config.require("is_causal", True)
        return as_embedder(_headless(checkpoint, tensors, build, ctx_size), checkpoint, tensors)
    name = "cls.output" if is_gguf else "score"
    if kind == "qwen3" and f"{name}.weight" in tensors:
        model = _headless(checkpoint, tensors, build, ctx_size)
        readout, last = read_classifier(checkpoint, tensors, name, model.spec.width, "lasttoken")
        spec = replace(model.spec, readout=replace(readout, template=_rerank_template(checkpoint)))
        return replace(model, spec=spec, head=DenseHead((Dense(last),)))
    model = build(checkpoint)
    if kind == "qwen3" and _is_qwen3_reranker(checkpoint):
        yes, no = _token_ids(checkpoint, model.spec.vocabulary, "yes", "no")
        answer = Classify(mode="lasttoken", relevant=yes, irrelevant=no, template=_QWEN3_TEMPLATE, generates=True)
        return replace(model, spec=replace(model.spec, readout=answer))
    return model


def _headless(
    checkpoint: Checkpoint, tensors: TensorLoader, build: Build, ctx_size: int | None, **settings: Any
) -> Model:
    """Build a language model with no LM head, whether or not the checkpoint has one. `settings` override its config."""
    tensors.skip("output.weight", "lm_head.")
    model = build(replace(checkpoint, metadata={**checkpoint.metadata, "tie_word_embeddings": True, **settings}))
    context = text_length(checkpoint, model.spec.context, ctx_size)
    return replace(model, spec=replace(model.spec, context=context), head=None)


def _embedding_gemma(checkpoint: Checkpoint, tensors: TensorLoader, build: Build, ctx_size: int | None) -> Model:
    """Gemma 3 with no causal mask. The checkpoint's window covers both sides, and `Heads.window` covers one."""
    if checkpoint.kind == "gguf":
        keys = gguf_keys(checkpoint)
        settings = {f"gemma3.{key}": keys.get(key) for key in keys.names() if key != "attention.causal"}
        settings["gemma3.attention.sliding_window"] = keys.count("attention.sliding_window") // 2 + 1
        settings["general.architecture"] = "gemma3"
    else:
        window = CheckpointConfig.of(checkpoint).count("sliding_window", 4096)
        settings = {"use_bidirectional_attention": False, "sliding_window": window // 2 + 1}
    model = _headless(checkpoint, tensors, build, ctx_size, **settings)
    return replace(model, spec=replace(model.spec, architecture=GGUF_EMBEDDING_GEMMA).as_encoder())


def _rerank_template(checkpoint: Checkpoint) -> str:
    """A reranker's prompt. A GGUF file has its own, with the default instruction filled in."""
    key = "tokenizer.chat_template.rerank"
    template = checkpoint.metadata.get(key, _QWEN3_TEMPLATE)
    if not (
        isinstance(template, str) and "{document}" in template and "{query}" in template.partition("{document}")[0]
    ):
        raise CheckpointConfig.of(checkpoint).invalid(key, "a text with {query} and then {document}")
    return template.replace(DEFAULT_INSTRUCTION, "{instruction}")


def _is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    """Its settings and tensors are those of a chat model, so only its name or its chat template can tell."""
    path, metadata = checkpoint.path, checkpoint.metadata
    repository = path.parent.parent.name if path.parent.name == "snapshots" else ""
    names = f"{path.name} {repository} {metadata.get('_name_or_path')} {metadata.get('general.name')}"
    template = path / "chat_template.jinja"
    has_task = template.is_file() and _QWEN3_TASK.encode() in template.read_bytes()
    return has_task or "qwen3-reranker" in names.lower().replace(" ", "-").replace("_", "-")


def _token_ids(checkpoint: Checkpoint, size: int, *words: str) -> list[int]:
    if checkpoint.kind == "gguf":
        tokens = CheckpointConfig.of(checkpoint).items("tokenizer.ggml.tokens")
        ids = [tokens.index(word) if word in tokens else None for word in words]
    else:
        tokenizer = CheckpointConfig(checkpoint.path, read_json(checkpoint.path / "tokenizer.json"))
        vocabulary = tokenizer.section("model").section("vocab")
        ids = [vocabulary.get(word) for word in words]
    found = [each for each in ids if type(each) is int and 0 <= each < size]
    if len(found) < len(words):
        raise CheckpointError(f"{checkpoint.path} lacks the tokens {' and '.join(words)}; download or convert it again")
    return found


def _has_pooling(checkpoint: Checkpoint) -> bool:
    if checkpoint.kind == "gguf":
        return gguf_keys(checkpoint).get("pooling_type") in list(_GGUF_MODES)
    return "Pooling" in _module_types(_modules(checkpoint.path))


def text_length(checkpoint: Checkpoint, positions: int, ctx_size: int | None) -> int:
    """The most tokens that sentence-transformers would read of a text. `ctx_size` raises that, up to `positions`."""
    if checkpoint.kind == "gguf":
        return positions
    longest = read_json(checkpoint.path / "tokenizer_config.json", required=False).get("model_max_length")
    longest = longest if type(longest) is int and 0 < longest < positions else positions
    trained = _settings(checkpoint.path, "sentence_bert_config").count("max_seq_length", longest)
    return min(positions, max(trained, ctx_size or 0))


def as_embedder(model: Model, checkpoint: Checkpoint, tensors: TensorLoader) -> Model:
    """Give a model the checkpoint's pooling and dense layers. The default is mean pooling.

    A projection that the model has for each token's row comes after the pooling, where it gives the same for less work.
    """
    own = list(model.head.layers) if isinstance(model.head, DenseHead) else []
    width = own[-1].linear.weight.rows if own else model.spec.width
    if checkpoint.kind == "gguf":
        pool, layers = _pooling_from_gguf(checkpoint, tensors, width)
    else:
        pool, layers = _pooling_from_folder(checkpoint.path, width)
    if model.spec.causal and pool.mode != "lasttoken":
        raise CheckpointError(
            f"{checkpoint.path} is a decoder with {pool.mode} pooling, and Shoal pools a decoder only by its last token"
        )
    if own and pool.mode == "max":
        raise CheckpointError(f"{checkpoint.path} has max pooling after a projection, which Shoal can't run")
    layers = own + layers
    head = DenseHead(tuple(layers)) if layers or not model.spec.outputs_every_row else None
    pool = replace(pool, dimensions=layers[-1].linear.weight.rows if layers else width, has_head=head is not None)
    return replace(model, spec=replace(model.spec, readout=pool), head=head)


def _pooling_from_gguf(
    checkpoint: Checkpoint, tensors: TensorLoader, width: int
) -> tuple[PooledEmbedding, list[Dense]]:
    """The file doesn't say whether to normalise, and llama.cpp's server always does."""
    kind = gguf_keys(checkpoint).require("pooling_type", *map(int, (PoolingType.NONE, *_GGUF_MODES)))
    layers = []
    for name in ("dense_2", "dense_3"):
        if shape := tensors.shape(f"{name}.weight"):
            layers.append(Dense(tensors.linear(name, shape[0], width)))
            width = shape[0]
    return PooledEmbedding(mode=_GGUF_MODES.get(kind, "mean"), dimensions=width, normalised=True), layers


def _pooling_from_folder(folder: Path, width: int) -> tuple[PooledEmbedding, list[Dense]]:
    if not (modules := _modules(folder)):
        return PooledEmbedding(mode="mean", dimensions=width, normalised=False), []
    kinds = _module_types(modules)
    dense, normalised = kinds.count("Dense"), kinds[-1] == "Normalize"
    expected = ["Transformer", "Pooling", *["Dense"] * dense]
    if kinds not in (expected, [*expected, "Normalize"]):
        raise CheckpointError(
            f"{folder} has the modules {', '.join(kinds)!r:.120}; Shoal runs Transformer, Pooling, Dense and "
            "Normalize, in that order"
        )
    layers = []
    for module in modules[2 : 2 + dense]:
        layers.append(_dense(_module_folder(folder, module), width))
        width = layers[-1].linear.weight.rows
    stored = read_json(_module_folder(folder, modules[1]) / "config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in stored.items() if key.startswith("pooling_mode_") and on]
    mode = stored.get("pooling_mode") or "+".join(_MODES.get(flag, flag) for flag in flags)
    prompts, default = _prompts(folder)
    if any(prompts.values()):
        CheckpointConfig(folder, stored).require("include_prompt", True)
    pool = PooledEmbedding(
        mode=CheckpointConfig(folder, {"pooling_mode": mode}).require("pooling_mode", *_MODES.values()),
        dimensions=width,
        normalised=normalised,
        lower_case=bool(_settings(folder, "sentence_bert_config").get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt=default,
    )
    return pool, layers


def _dense(folder: Path, width: int) -> Dense:
    checkpoint = open_folder(folder)
    config, tensors = CheckpointConfig(folder, checkpoint.metadata), TensorLoader(checkpoint)
    config.require("use_residual", False)
    config.require("module_input_name", "sentence_embedding")
    linear = tensors.linear("linear", config.count("out_features"), width)
    tensors.finish()
    return Dense(linear, tanh=config.require("activation_function", _TANH, _IDENTITY) == _TANH)


def _prompts(folder: Path) -> tuple[dict[str, str], str]:
    """sentence-transformers' prompts by name, and the text of the default one."""
    config = _settings(folder, "config_sentence_transformers")
    stored = config.section("prompts")
    prompts = {name: stored.get(name, "") for name in stored.names()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise config.invalid("prompts", "a text for each name")
    return prompts, prompts.get(config.require("default_prompt_name", None, *prompts), "")


def _settings(folder: Path, name: str) -> CheckpointConfig:
    return CheckpointConfig(folder, read_json(folder / f"{name}.json", required=False))


def _modules(folder: Path) -> list[dict[str, Any]]:
    return read_json_list(folder / "modules.json") if (folder / "modules.json").is_file() else []


def _module_types(modules: list[dict[str, Any]]) -> list[str]:
    return [str(module.get("type")).rpartition(".")[2] for module in modules]


def _module_folder(folder: Path, module: dict[str, Any]) -> Path:
    name = module.get("path")
    if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
        raise CheckpointConfig(folder / "modules.json", module).invalid("path", "the name of a folder beside it")
    return folder / name


def read_classifier(
    checkpoint: Checkpoint, tensors: TensorLoader, name: str, width: int, mode: PoolingMode
) -> tuple[Classify, Linear]:
    """A reranker's readout, which says which label means that a document is relevant, and its last layer."""
    shape = tensors.shape(f"{name}.weight") or (1, width)
    if shape == (width,):  # as GGUF stores a single label's
        weight = tensors.take(f"{name}.weight", width).computed(np.ravel, shape=(1, width))
        bias = tensors.take(f"{name}.bias", 1) if f"{name}.bias" in tensors else None
        return Classify(mode=mode), Linear(weight, bias)
    labels = shape[0]
    if labels not in (1, 2):
        raise CheckpointError(
            f"{checkpoint.path} is a classifier with {labels} labels; Shoal runs rerankers, with 1 or 2"
        )
    if labels == 1:
        readout = Classify(mode=mode)
    elif _first_label(checkpoint) in ("yes", "true", "relevant"):
        readout = Classify(mode=mode, relevant=0, irrelevant=1)
    else:
        readout = Classify(mode=mode, relevant=1, irrelevant=0)
    return readout, tensors.linear(name, labels, width)


def _first_label(checkpoint: Checkpoint) -> str:
    if checkpoint.kind == "gguf":
        return str(next(iter(gguf_keys(checkpoint).items("classifier.output_labels")), "")).lower()
    return str(CheckpointConfig.of(checkpoint).section("id2label").get("0")).lower()
