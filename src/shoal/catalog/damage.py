"""Finds the models in the hub's cache whose files are cut off, garbled or gone.

It reads headers and JSON files. It doesn't hash weights, which would take minutes.
"""

from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shoal._errors import CheckpointError
from shoal.checkpoints import gguf_file, safetensors_folder
from shoal.checkpoints.checkpoint import read_json, read_json_list
from shoal.checkpoints.remote import hub


def damaged_models(runnable: Collection[str], *, needs_all_parts: bool = False) -> dict[str, list[Path]]:
    """The damaged files of each model that has any. The weights of the `runnable` models have been read already.

    With `needs_all_parts`, a missing shard counts too, unless its download is known to be unfinished.
    """
    models, unfinished = {}, hub.unfinished()
    for name, path in hub.stored_paths().items():
        with suppress(OSError, CheckpointError):  # it is being deleted
            files = damaged_files(path, with_weights=name not in runnable)
            if not files and needs_all_parts and hub.repository_of(name) not in unfinished:
                parts = hub.model_files(path)
                files = [part for part in parts if not part.exists()] if any(map(Path.exists, parts)) else []
            if files:
                models[name] = files
    return models


def damaged_files(path: Path, *, with_weights: bool = True) -> list[Path]:
    """Of a model's folder or GGUF file. A file that has not been downloaded yet is not damaged."""
    files = [path / name for name in hub.CONFIG_FILES] if path.is_dir() else list(gguf_file.find_mmproj(path))
    if with_weights:
        files += path.glob("*.safetensors") if path.is_dir() else hub.model_files(path)
    return [file for file in files if _is_damaged(file)]


def _is_damaged(file: Path) -> bool:
    if not file.exists():
        return file.is_symlink()  # whose blob is gone
    status = file.stat()
    return not _seems_whole(file, (status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=4096)
def _seems_whole(file: Path, _version: Hashable) -> bool:
    try:
        if file.suffix == ".gguf":
            with suppress(gguf_file.UnsupportedGgufError):
                gguf_file.check_file(file)
        elif file.suffix == ".safetensors":
            safetensors_folder.read_header(file)
        elif file.name == "modules.json":
            read_json_list(file)
        elif file.suffix == ".json":
            read_json(file)
    except CheckpointError:
        return False
    except OSError:  # its permissions, which a download would not mend
        pass
    return True
