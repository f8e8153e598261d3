"""Embedders and rerankers that are made from a language model: Qwen3-Embedding, EmbeddingGemma and Qwen3-Reranker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.models.metadata import Config, TensorLoader
from shoal.models.readouts import DEFAULT_INSTRUCTION, Classify, Dense, DenseHead
from shoal.models.retrieval.classifiers import read_classifier
from shoal.models.retrieval.pooling import as_embedder, gguf_keys, names_pooling, trained_length
from shoal.models.spec import Model

GGUF_EMBEDDING_GEMMA = "gemma-embedding"

# The prompt that Qwen3-Reranker was trained on.
_QWEN3_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
_QWEN3_TEMPLATE = (
    f'<|im_start|>system\n{_QWEN3_TASK} Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

Build = Callable[[Checkpoint], Model]


def with_own_readout(checkpoint: Checkpoint, kind: str, tensors: TensorLoader, build: Build) -> Model:
    """`build` gives a checkpoint's language model, which stays one unless the checkpoint says what else it is for."""
    is_gguf, config = checkpoint.kind == "gguf", Config(checkpoint.path, checkpoint.metadata)
    if kind == GGUF_EMBEDDING_GEMMA or (kind == "gemma3_text" and config.get("use_bidirectional_attention")):
        return as_embedder(_embedding_gemma(checkpoint, tensors, build), checkpoint, tensors)
    if names_pooling(checkpoint):
        config.require("is_causal", True)
        return as_embedder(_headless(checkpoint, tensors, build), checkpoint, tensors)
    name = "cls.output" if is_gguf else "score"
    if kind == "qwen3" and f"{name}.weight" in tensors:
        model = _headless(checkpoint, tensors, build)
        readout, last = read_classifier(checkpoint, tensors, name, model.spec.width, "lasttoken")
        spec = replace(model.spec, readout=replace(readout, template=_template(checkpoint)))
        return replace(model, spec=spec, head=DenseHead((Dense(last),)))
    model = build(checkpoint)
    if kind == "qwen3" and _is_qwen3_reranker(checkpoint):
        yes, no = _token_ids(checkpoint, model.spec.vocabulary, "yes", "no")
        answer = Classify(mode="lasttoken", relevant=yes, irrelevant=no, template=_QWEN3_TEMPLATE, generates=True)
        return replace(model, spec=replace(model.spec, readout=answer))
    return model


def _headless(checkpoint: Checkpoint, tensors: TensorLoader, build: Build, **settings: Any) -> Model:
    """Its checkpoint may lack the language model's head, or hold one that nothing reads."""
    tensors.skip("output.weight", "lm_head.")
    model = build(replace(checkpoint, metadata={**checkpoint.metadata, "tie_word_embeddings": True, **settings}))
    return replace(model, spec=replace(model.spec, context=trained_length(checkpoint, model.spec.context)), head=None)


def _embedding_gemma(checkpoint: Checkpoint, tensors: TensorLoader, build: Build) -> Model:
    """Gemma 3 with no causal mask. Its stored window is the width of both sides together."""
    if checkpoint.kind == "gguf":
        keys = gguf_keys(checkpoint)
        settings = {f"gemma3.{key}": keys.get(key) for key in keys.names() if key != "attention.causal"}
        settings["gemma3.attention.sliding_window"] = keys.count("attention.sliding_window") // 2 + 1
        settings["general.architecture"] = "gemma3"
    else:
        window = Config(checkpoint.path, checkpoint.metadata).count("sliding_window", 4096)
        settings = {"use_bidirectional_attention": False, "sliding_window": window // 2 + 1}
    model = _headless(checkpoint, tensors, build, **settings)
    return replace(model, spec=replace(model.spec, architecture=GGUF_EMBEDDING_GEMMA, causal=False))


def _template(checkpoint: Checkpoint) -> str:
    """A GGUF file has its own, with the instruction written in."""
    key = "tokenizer.chat_template.rerank"
    template = checkpoint.metadata.get(key, _QWEN3_TEMPLATE)
    if (
        not isinstance(template, str)
        or "{query}" not in template.partition("{document}")[0]
        or "{document}" not in template
    ):
        raise Config(checkpoint.path, checkpoint.metadata).invalid(key, "a text with {query} and then {document}")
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
        tokens = Config(checkpoint.path, checkpoint.metadata).items("tokenizer.ggml.tokens")
        ids = [tokens.index(word) if word in tokens else None for word in words]
    else:
        vocabulary = (
            Config(checkpoint.path, read_json(checkpoint.path / "tokenizer.json")).section("model").section("vocab")
        )
        ids = [vocabulary.get(word) for word in words]
    found = [each for each in ids if type(each) is int and 0 <= each < size]
    if len(found) < len(words):
        raise CheckpointError(f"{checkpoint.path} lacks the tokens {' and '.join(words)}; download or convert it again")
    return found
