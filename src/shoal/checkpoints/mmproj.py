"""Finds the `mmproj` files that may hold a GGUF model's vision tower, by their names alone."""

import re
from collections.abc import Iterable
from pathlib import Path

from shoal.checkpoints import gguf_file
from shoal.checkpoints.remote.hub_client import hub_location, is_in_cache

# The first is the fastest and smallest, and is what a tower in safetensors becomes.
_PRECISIONS = ("q8_0", "f16", "bf16", "f32")
_NOT_OF_THE_NAME = re.compile(r"mmproj|model|gguf|ud|(i?q|tq)\d\w*|(b?f|fp)(16|32)|mxfp4\w*")


def is_mmproj(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in name.lower() and not name.startswith(".")


def find(model: Path) -> tuple[Path, ...]:
    """The candidates that are on this disk, the likeliest first."""
    return rank(model, (file for folder in _folders(model) for file in folder.glob("*.gguf") if file.is_file()))


def rank(model: Path, files: Iterable[Path]) -> tuple[Path, ...]:
    """The candidates among `files`, which need not exist. One that is named after another of the models is not."""
    folders, own = _folders(model), _words(model)
    near = [file for file in files if file.parent in folders]
    others = [_words(file) for file in near if gguf_file.is_model(file.name)]

    def order(file: Path) -> tuple[object, ...]:
        parts, words = re.split(r"[-.]", file.name.lower()), _words(file)
        precision = next((rank for rank, each in enumerate(_PRECISIONS) if each in parts), len(_PRECISIONS))
        return folders.index(file.parent), len(words - own), -len(words), precision, file.name

    def is_anothers(file: Path) -> bool:
        words = _words(file)
        return not words <= own and any(words <= other for other in others)

    return tuple(sorted((file for file in near if is_mmproj(file.name) and not is_anothers(file)), key=order))


def _folders(model: Path) -> list[Path]:
    """Nearest first. A repository keeps a split model in a folder named for its format, and the mmproj above that."""
    if is_in_cache(model):
        return list(model.parents[: hub_location(model)[2].count("/") + 1])
    is_nested = bool(model.parent.name) and gguf_file.stem(model.name).lower().endswith(f"-{model.parent.name}".lower())
    return list(model.parents[: 1 + is_nested])


def _words(file: Path) -> set[str]:
    """Those of a file's name that tell which model it is."""
    words = re.split(r"[-. ]|_(?=mmproj|b?f\d\d|i?q\d)|(?<=mmproj)_", gguf_file.stem(file.name).lower())
    return {word for word in words if word and not _NOT_OF_THE_NAME.fullmatch(word)}
