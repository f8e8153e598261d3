"""A cache's salt: a digest of all that an entry's bytes depend on, besides its tokens."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from shoal._host import change_time
from shoal.backends.contract import Stage
from shoal.backends.disk.folder import CacheFolder, aligned_buffers
from shoal.checkpoints.remote import hub
from shoal.models.spec import Model

_DIGEST_BYTES = 16


def weight_stamps(model: Model, *, by_revision: bool = False) -> dict[Path, str]:
    """A stamp for each of a model's files. It changes if the file is written or replaced, even if its mtime is reset.

    `by_revision` leaves out the hub's files, which a cluster's head may lack. Their paths name a revision instead.
    """
    paths = dict.fromkeys(stored.path for tensor in model.tensors() for stored in tensor.file_tensors())
    statuses = {path: path.stat() for path in paths if not (by_revision and hub.is_snapshot_file(path))}
    return {
        path: repr((str(path.resolve()), each.st_ino, each.st_size, each.st_mtime_ns, change_time(path)))
        for path, each in statuses.items()
    }


def arithmetic_of(stage: Stage) -> str | None:
    """Identifies how a stage computes its entries. None if the stage can't have a disk cache."""
    return stage.cache_copier.arithmetic if stage.cache_copier else None


def cache_salt(model: Model, stamps: dict[Path, str], arithmetic: str, folder: CacheFolder) -> bytes:
    """The salt covers the files' contents, and the model as it was built: its configuration, `quant` and `kv_type`."""
    contents = {path: _content_digest(path, stamp, folder) for path, stamp in stamps.items()}
    model = replace(model, spec=replace(model.spec, vision_refusal=None))  # that message may contain a path
    return hashlib.sha256(repr([arithmetic, *_describe(model, contents)]).encode()).digest()


def part_salt(salt: bytes, part: object) -> bytes:
    """The salt for one placement of a model on a cluster, or for one node's part of it."""
    return hashlib.sha256(salt + repr(part).encode()).digest()


def _content_digest(path: Path, stamp: str, folder: CacheFolder) -> bytes:
    """A digest of a file. It is cached under the file's stamp, so only a model's first load reads the file twice."""
    name = f"{hashlib.sha256(stamp.encode()).hexdigest()[:32]}.digest"
    with suppress(OSError):
        kept = (folder.path / name).read_bytes()[: 2 * _DIGEST_BYTES]
        if kept[_DIGEST_BYTES:] == xxh3_128(kept[:_DIGEST_BYTES]).digest():
            folder.touch([name])
            return kept[:_DIGEST_BYTES]
    content = xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            content.update(chunk)
    (block,) = aligned_buffers([2 * _DIGEST_BYTES])
    block.data[: 2 * _DIGEST_BYTES] = content.digest() + xxh3_128(content.digest()).digest()
    with suppress(OSError):
        folder.write(name, [block])
    return content.digest()


def _describe(part: Any, contents: dict[Path, bytes]) -> Iterator[object]:
    """Describe part of a model. Unlike `repr`, it covers whole arrays and files' contents, and has no addresses."""
    if isinstance(part, Path):
        yield contents.get(part, part)
    elif isinstance(part, np.ndarray):
        yield part.dtype.str, part.shape, xxh3_128(part.tobytes()).digest()
    elif isinstance(part, partial):
        yield from _describe((part.func, part.args, *part.keywords.items()), contents)
    elif is_dataclass(part):
        yield type(part).__name__
        yield from _describe([getattr(part, each.name) for each in fields(part)], contents)
    elif isinstance(part, tuple | list):
        yield len(part)
        for item in part:
            yield from _describe(item, contents)
    else:
        yield getattr(part, "__qualname__", part)
