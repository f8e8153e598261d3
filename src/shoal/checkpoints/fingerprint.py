"""Tells whether a model's files have changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from shoal.checkpoints.tensor import Tensor


def stamp(tensor: Tensor) -> str:
    """Changes when a tensor's files are rewritten or moved. It reads none of them."""
    files = [(each.path.resolve(), each.path.stat(), each.offset) for each in tensor.file_tensors()]
    places = [(str(path), status.st_size, status.st_mtime_ns, offset) for path, status, offset in files]
    return repr((tensor.name, tensor.format, tensor.shape, places))


def digest(paths: Iterable[Path]) -> str:
    """A SHA-256 of the files' contents, whatever their paths."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
