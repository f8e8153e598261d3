"""Finds a model by the name or path that the user gave, downloads it if need be, and opens its checkpoint."""

import os
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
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
    if not hub.could_be_id(full_name(name)):
        advice = "give a .gguf file, a model folder, a Hugging Face id (OWNER/NAME) or a name from `shoal list`"
        raise ModelNotFoundError(f"no file, folder or downloaded model is named {name!r}; {hint(name) or advice}")
    return None


def full_name(name: str) -> str:
    """The Hugging Face id for an address, or for a downloaded model's name without its owner. Else the name itself.

    A name in Ollama's store keeps its meaning, and no name is treated as a path.
    """
    if hub.MODEL_ID.fullmatch(name) or store.find(name):
        return name
    if "/" in name:
        return hub.id_in(name)
    found = hub.cached_with_short_name(name)
    if len(found) > 1:
        raise ModelNotFoundError(f"several models are named {name}; give one of {', '.join(found)}")
    return found[0] if found else name


def hint(name: str, known: Iterable[str] | None = None) -> str:
    """A question that offers the closest of the `known` names, by default those that are downloaded. Or nothing."""

    def short(each: str) -> str:
        return each.casefold().rpartition("/")[2]

    names, wanted = list(downloaded_models() if known is None else known), short(name[:200])
    starting = [each for each in names if len(wanted) > 2 and short(each).startswith(wanted)]
    close = get_close_matches(wanted, map(short, names), cutoff=0.75)
    found = starting[:3] or [each for each in names if short(each) in close[:1]]
    return f"did you mean {' or '.join(found)}?" if found else ""


def find_downloaded(name: str) -> Path | None:
    """Find a model in the hub's cache, or else in Ollama's store. The name is never treated as a path."""
    name = full_name(name)
    return (hub.find_cached(name) if hub.MODEL_ID.fullmatch(name) else None) or store.find(name)


def downloaded_models() -> dict[str, Path]:
    """Every model in the hub's cache and Ollama's store, by the name that loads it."""
    cached = hub.cached_models()
    return cached | {name: path for name, path in store.models().items() if name not in cached}


def download(name: str, *, weights: bool = True) -> Path:
    """Download the newest revision of a Hugging Face id.

    With `weights=False`, safetensors are left on the hub.
    """
    path = resolve(name)
    if weights or not path.is_dir():
        hub.download_weights(path)
    return path


def resolve(name: str) -> Path:
    """`hub.resolve`, which offers a downloaded model in place of one that the hub lacks."""
    try:
        return hub.resolve(full_name(name))
    except ModelNotFoundError as error:
        repository = hub.repository_key(hub.id_in(name))
        if question := hint(name, (each for each in downloaded_models() if hub.repository_key(each) != repository)):
            raise ModelNotFoundError(f"{error}. Or {question}") from None
        raise


def served_name(model: str | os.PathLike[str]) -> str:
    """What clients call a model: its id, its folder's name or its file's stem."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve().name
    return gguf_file.stem(path.name) if path.is_file() else full_name(os.fspath(model))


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
