"""From what the user typed to an opened checkpoint."""

import os
from pathlib import Path

from shoal._errors import CheckpointError, ModelNotFoundError
from shoal.checkpoints import gguf_file, hub, safetensors_folder
from shoal.checkpoints.checkpoint import Checkpoint


def locate(model: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The folder or GGUF file of a model, downloaded if need be. A cached model needs no network."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if not hub.MODEL_ID.fullmatch(name) or (name.endswith(".gguf") and ":" not in name):
        raise ModelNotFoundError(
            f"no file or folder is named {name!r}; give a .gguf file, a model folder or a Hugging Face id (OWNER/NAME)"
        )
    return hub.find_cached(name) or hub.download(name, weights=weights)


def served_name(model: str | os.PathLike[str]) -> str:
    """What clients call a model: its id, its folder's name or its file's stem."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve().name
    return gguf_file.stem(path.name) if path.is_file() else os.fspath(model)


def open_checkpoint(path: Path, *, partial: bool = False) -> Checkpoint:
    """If `partial`, shards may be missing from a folder in the hub's cache, as after `locate(weights=False)`."""
    try:
        if not path.is_dir():
            return gguf_file.open_gguf(path)
        models = {gguf_file.part_names(file.name)[0] for file in path.glob("*.gguf")}
        if models and not (path / "config.json").is_file():
            if len(models) > 1:
                raise CheckpointError(f"{path} holds {len(models)} GGUF models; name one of its files")
            return gguf_file.open_gguf(path / models.pop())
        return safetensors_folder.open_folder(
            path, hub.read_remote_prefix if partial and hub.is_cached_path(path / "config.json") else None
        )
    except OSError as error:
        raise CheckpointError(f"can't read {error.filename or path}: {error.strerror or error}") from None
