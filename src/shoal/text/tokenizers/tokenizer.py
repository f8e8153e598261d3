"""The public tokenizer, and the reading of a vocabulary from a model's files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.locate import locate, open_checkpoint
from shoal.checkpoints.ollama.templates import template_for
from shoal.text.tokenizers.gguf_vocabulary import read_gguf_vocabulary
from shoal.text.tokenizers.vocabulary import TokenizerConfig, Vocabulary, check_tokens


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    if checkpoint.kind != "gguf":
        return read_folder_vocabulary(checkpoint.path)
    vocabulary = read_gguf_vocabulary(checkpoint)
    templates = vocabulary.config.templates
    if "default" not in templates and (source := template_for(checkpoint)):
        templates = {"default": source}
    return vocabulary.with_config(preset=checkpoint.preset, templates=templates, chats_start_with_bos=True)


class Tokenizer:
    """A model's tokenizer, without its weights. Make one with `Tokenizer.load`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> "Tokenizer":
        """Load from a Hugging Face id, a folder or a GGUF file. The file needs no weights."""
        path: Path = locate(model, weights=False)
        if (path / "tokenizer.json").is_file():
            return cls(read_folder_vocabulary(path))
        return cls(read_vocabulary(open_checkpoint(path)))

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """With `add_special`, the result includes the tokens that the model expects around a text, such as BOS."""
        return self._vocabulary.encode(text, add_special=add_special)

    def decode(self, tokens: Sequence[int]) -> str:
        """The tokens' text, in which special tokens appear by name."""
        check_tokens(tokens, self._vocabulary.size, "tokens")
        return self._vocabulary.decode(tokens)


def read_folder_vocabulary(folder: Path) -> Vocabulary:
    """Read the tokenizer files of a Hugging Face model folder."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no tokenizer.json; copy it from the model's repository, "
            "or if that has none, use a GGUF file of the model"
        )
    config, names, model, generation = (
        read_json(folder / f"{name}.json", required=False)
        for name in ("tokenizer_config", "special_tokens_map", "config", "generation_config")
    )
    texts = {key: _token_text(value) for key, value in (names | config).items() if key.endswith("_token")}
    special_tokens = {key: text for key, text in texts.items() if text}
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        ends = _token_ids(model, "eos_token_id") | _token_ids(generation, "eos_token_id")
        ends = ends or _token_ids(model.get("text_config") or {}, "eos_token_id")
        suppressed = _token_ids(generation, "suppress_tokens")
        templates = _chat_templates(folder, config)
        return Vocabulary(tokenizer, TokenizerConfig(ends, special_tokens, templates, suppressed))
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers has no error class of its own
        raise CheckpointError(f"the tokenizer in {folder} is damaged ({first_line(error)}); copy it again") from None


def _token_text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _token_ids(config: dict[str, Any], key: str) -> frozenset[int]:
    """The ids under a key, which may hold one id or a list."""
    value = config.get(key)
    values = value if isinstance(value, list) else [value]
    return frozenset(each for each in values if type(each) is int)


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if (folder / "chat_template.jinja").is_file():
        return {"default": (folder / "chat_template.jinja").read_text(encoding="utf-8")}
    processors = read_json(folder / "chat_template.json", required=False)
    template = processors.get("chat_template") or config.get("chat_template") or []
    return {"default": template} if isinstance(template, str) else {t["name"]: t["template"] for t in template}
