"""The public tokenizer."""

import os
from collections.abc import Sequence
from pathlib import Path

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.locate import locate, open_checkpoint
from shoal.checkpoints.ollama.templates import template_for
from shoal.text.tokenizers.folder_vocabulary import read_folder_vocabulary
from shoal.text.tokenizers.gguf_vocabulary import read_gguf_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary, check_tokens


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    if checkpoint.kind != "gguf":
        return read_folder_vocabulary(checkpoint.path)
    vocabulary = read_gguf_vocabulary(checkpoint)
    templates = vocabulary.config.templates
    if "default" not in templates:
        bos = vocabulary.token_id(vocabulary.config.special_tokens.get("bos_token", ""))
        if source := template_for(checkpoint, adds_bos=vocabulary.encode("")[:1] == [bos]):
            templates = {"default": source}
    return vocabulary.with_config(preset=checkpoint.preset, templates=templates)


class Tokenizer:
    """A model's tokenizer, without its weights. Make one with `Tokenizer.load`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> "Tokenizer":
        """From a Hugging Face id, a folder or a GGUF file, which may hold only a vocabulary."""
        path: Path = locate(model, weights=False)
        if (path / "tokenizer.json").is_file():
            return cls(read_folder_vocabulary(path))
        return cls(read_vocabulary(open_checkpoint(path)))

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """`add_special` adds what the model expects around a text, such as BOS."""
        return self._vocabulary.encode(text, add_special=add_special)

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens appear by name."""
        check_tokens(tokens, self._vocabulary.size, "tokens")
        return self._vocabulary.decode(tokens)
