"""Finds a model by the name or path that the user gave, downloads it if need be, and opens its checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from shoal._errors import CheckpointError, ModelNotFoundError
from shoal.checkpoints import gguf_file, safetensors_folder
from shoal.checkpoints.checkpoint import Checkpoint, reading_files
from shoal.checkpoints.ollama import store
from shoal.checkpoints.ollama.layout import from_ollama_layout
from shoal.checkpoints.remote import hub
from shoal.checkpoints.remote.hub_client import is_in_cache


def locate(model: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The folder, GGUF file or Ollama manifest of a model.

    A model that is on this disk needs no network. Any other goes through `download`.
    """
    name = os.fspath(model)
    return find_local(name) or download(name, weights=weights)


def find_local(name: str) -> Path | None:
    """Find a path or a downloaded model. Returns None for a Hugging Face id that is not downloaded yet."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if found := find_downloaded(name):
        return found
    if not hub.could_be_id(name):
        raise ModelNotFoundError(
            f"no file or folder is named {name!r}; give a .gguf file, a model folder, a Hugging Face id (OWNER/NAME) "
            "or a model that Ollama has pulled (NAME:TAG)"
        )
    return None


def find_downloaded(name: str) -> Path | None:
    """Find a model in the hub's cache, or else in Ollama's store. The name is never treated as a path."""
    return (hub.find_cached(name) if hub.MODEL_ID.fullmatch(name) else None) or store.find(name)


def downloaded_models() -> dict[str, Path]:
    """Every model in the hub's cache and Ollama's store, by the name that loads it."""
    cached = hub.cached_models()
    return cached | {name: path for name, path in store.models().items() if name not in cached}


def download(name: str, *, weights: bool = True) -> Path:
    """Download the newest revision of a Hugging Face id.

    With `weights=False`, safetensors are left on the hub.
    """
    path = hub.resolve(name)
    if weights or not path.is_dir():
        hub.download_weights(path)
    return path


def served_name(model: str | os.PathLike[str]) -> str:
    """What clients call a model: its id, its folder's name or its file's stem."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve().name
    return gguf_file.stem(path.name) if path.is_file() else os.fspath(model)


def open_checkpoint(path: Path, *, partial: bool = False) -> Checkpoint:
    """Open a folder, a GGUF file or an Ollama manifest. No weights are read.

    With `partial`, a model in the hub's cache may lack files of weights, whose headers are then read from the hub.
    """
    partial = partial and is_in_cache(path)
    with reading_files(path):
        if store.is_manifest(path):
            return store.open_manifest(path)
        if not path.is_dir():
            return _open_gguf(path, partial=partial)
        models = {gguf_file.part_names(file.name)[0] for file in path.glob("*.gguf") if gguf_file.is_model(file.name)}
        if models and not (path / "config.json").is_file():
            if len(models) > 1:
                raise CheckpointError(f"{path} holds {len(models)} GGUF models; name one of its files")
            return _open_gguf(path / models.pop())
        return safetensors_folder.open_folder(path, partial=partial)


def _open_gguf(path: Path, *, partial: bool = False) -> Checkpoint:
    checkpoint = from_ollama_layout(gguf_file.open_gguf(path, partial=partial))
    first = checkpoint.path
    return replace(
        checkpoint, mmproj_files=gguf_file.find_mmproj(first) if first.exists() else hub.remote_mmproj(first)
    )
