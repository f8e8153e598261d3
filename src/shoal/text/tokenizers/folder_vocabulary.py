"""Reads the tokenizer of a Hugging Face model folder."""

from pathlib import Path
from typing import Any

import tokenizers

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.checkpoint import read_json
from shoal.text.tokenizers.vocabulary import TokenizerConfig, Vocabulary


def read_folder_vocabulary(folder: Path) -> Vocabulary:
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
    special_tokens = {
        key: text for key, value in (names | config).items() if key.endswith("_token") and (text := _content(value))
    }
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        ends = _ids(model, "eos_token_id") | _ids(generation, "eos_token_id")
        ends = ends or _ids(model.get("text_config") or {}, "eos_token_id")
        suppressed = _ids(generation, "suppress_tokens")
        return Vocabulary(tokenizer, TokenizerConfig(ends, special_tokens, _templates(folder, config), suppressed))
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers has no error class of its own
        raise CheckpointError(f"the tokenizer in {folder} is damaged ({first_line(error)}); copy it again") from None


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _ids(config: dict[str, Any], key: str) -> frozenset[int]:
    """A key may hold one token id, or a list of them."""
    value = config.get(key)
    return frozenset(each for each in (value if isinstance(value, list) else [value]) if type(each) is int)


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if (folder / "chat_template.jinja").is_file():
        return {"default": (folder / "chat_template.jinja").read_text(encoding="utf-8")}
    processors = read_json(folder / "chat_template.json", required=False)
    template = processors.get("chat_template") or config.get("chat_template") or []
    return {"default": template} if isinstance(template, str) else {t["name"]: t["template"] for t in template}
