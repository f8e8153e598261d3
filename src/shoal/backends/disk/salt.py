"""A cache's salt: a digest of all that an entry's bytes depend on, besides its tokens."""

import hashlib
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from shoal._errors import CheckpointError
from shoal.backends.contract import Stage
from shoal.backends.disk.folder import CacheFolder, aligned_buffers
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.direct import FileStamp
from shoal.checkpoints.remote import hub
from shoal.checkpoints.tensor import FileTensor, observing_reads
from shoal.models.spec import Model

_DIGEST_BYTES = 16


def arithmetic_of(stage: Stage) -> str | None:
    """Identifies how a stage computes its entries. None if the stage can't have a disk cache."""
    return stage.cache_copier.arithmetic if stage.cache_copier else None


def part_salt(salt: bytes, part: object) -> bytes:
    """The salt for one placement of a model on a cluster, or for one node's part of it."""
    return hashlib.sha256(salt + repr(part).encode()).digest()


class SaltMaker:
    """Makes the salt for a model that is being loaded: its configuration, `quant`, `kv_type` and weights.

    The weights are hashed as the load reads them. Their digest is then kept under their files' stamps, for later loads.
    """

    def __init__(self, model: Model, folder: CacheFolder, *, by_revision: bool = False, by_stamp: bool = False) -> None:
        """Call this before any weight is read.

        `by_revision` leaves the hub's files unread, since a cluster's head may lack them. Their paths name a revision.
        `by_stamp` takes the files' stamps for the digest, since a load that leaves weights on the disk reads only some.
        """
        stored = dict.fromkeys(each for tensor in model.tensors() for each in tensor.file_tensors())
        by_path = {path for path in {each.path for each in stored} if by_revision and hub.is_snapshot_file(path)}
        # For each tensor, the digests of the ranges of rows that have been read.
        self._pieces = {each: dict[tuple[int, int], bytes]() for each in stored if each.path not in by_path}
        model = replace(model, spec=replace(model.spec, vision_refusal=None))  # that message may contain a path
        self._description = xxh3_128_digest(repr(list(_describe(model, by_path))).encode())
        self._folder, self._stamps = folder, self._current_stamps()
        self._name = f"{hashlib.sha256(self._description + self._stamps.encode()).hexdigest()[:32]}.digest"
        self._kept = xxh3_128_digest(self._stamps.encode()) if by_stamp else self._read_kept()

    def hashing_reads(self) -> AbstractContextManager[None]:
        return observing_reads(() if self._kept else self._pieces, self._hash)

    def salt(self, arithmetic: str) -> bytes | None:
        """None if the files have changed since this object was made."""
        try:
            digest = self._kept or self._weights_digest()
            if self._current_stamps() != self._stamps:
                return None
        except (OSError, CheckpointError):
            return None
        if not self._kept:
            (block,) = aligned_buffers([2 * _DIGEST_BYTES])
            block.data[: 2 * _DIGEST_BYTES] = digest + xxh3_128_digest(digest)
            with suppress(OSError):
                self._folder.write(self._name, [block])
        return hashlib.sha256(self._description + digest + arithmetic.encode()).digest()

    def _hash(self, stored: FileTensor, start: int, rows: Bytes) -> None:
        self._pieces[stored][start, start + len(rows)] = xxh3_128_digest(rows.data)

    def _weights_digest(self) -> bytes:
        """First reads any rows that the load has not, so that the digest covers them all."""
        with self.hashing_reads():
            for stored, pieces in self._pieces.items():
                covered = 0
                for start, stop in [*sorted(pieces), (stored.rows, stored.rows)]:
                    for _ in stored.row_slice(covered, max(0, start - covered)).row_chunks():
                        pass
                    covered = max(covered, stop)
        return xxh3_128_digest(repr([sorted(pieces.items()) for pieces in self._pieces.values()]).encode())

    def _current_stamps(self) -> str:
        paths = dict.fromkeys(each.path for each in self._pieces)
        return repr([(str(path.resolve()), *FileStamp.of(path)) for path in paths])

    def _read_kept(self) -> bytes | None:
        with suppress(OSError):
            kept = (self._folder.path / self._name).read_bytes()[: 2 * _DIGEST_BYTES]
            if kept[_DIGEST_BYTES:] == xxh3_128_digest(kept[:_DIGEST_BYTES]):
                self._folder.touch([self._name])
                return kept[:_DIGEST_BYTES]
        return None


def _describe(part: Any, by_path: Container[Path]) -> Iterator[object]:
    """Describe part of a model. Unlike `repr`, it has whole arrays, no addresses, and no paths but `by_path`."""
    if isinstance(part, Path):
        yield part if part in by_path else None
    elif isinstance(part, np.ndarray):
        yield part.dtype.str, part.shape, xxh3_128_digest(part.tobytes())
    elif isinstance(part, partial):
        yield from _describe((part.func, part.args, *part.keywords.items()), by_path)
    elif is_dataclass(part):
        yield type(part).__name__
        yield from _describe([getattr(part, each.name) for each in fields(part)], by_path)
    elif isinstance(part, tuple | list):
        yield len(part)
        for item in part:
            yield from _describe(item, by_path)
    else:
        yield getattr(part, "__qualname__", part)
