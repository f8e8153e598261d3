"""Gives a model the disk tier that --disk-cache asks for, on this machine or on a cluster."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal, cast

from shoal._errors import RequestError
from shoal.backends.contract import ClusterExecutors, CopyingStage, DiskTier, Stage
from shoal.backends.disk.folder import CacheFolder
from shoal.backends.disk.salt import cache_salt, weight_stamps
from shoal.backends.disk.store import EntryStore
from shoal.backends.disk.tier import StageDiskTier
from shoal.backends.offloading import arithmetic_of, cache_folder
from shoal.backends.runtime import Runtime
from shoal.cluster.data.disk.executors import WithDiskTiers
from shoal.models.spec import Model

log = logging.getLogger(__name__)

DiskCacheSize = int | Literal["auto"]  # bytes. auto is the default size where the back end allows, and otherwise none.

_DEFAULT_BYTES = 4_000_000_000


def disk_cache_bytes(size: DiskCacheSize, runtime: Runtime) -> int:
    if runtime.name == "cpu":
        return _DEFAULT_BYTES if size == "auto" else size
    if size not in (0, "auto"):
        raise RequestError(
            f"the {runtime.name} back end has no disk cache; leave out --disk-cache, or use --backend cpu", "disk_cache"
        )
    return 0


def open_disk_tier(stage: Stage, model: Model, size: int, stamps: dict[Path, str]) -> DiskTier | None:
    """`stamps` are from before the stage read its weights."""
    folder, arithmetic = cache_folder(size), arithmetic_of(stage)
    if arithmetic and (salt := _salt(model, stamps, arithmetic, folder)):
        return StageDiskTier(cast(CopyingStage, stage), EntryStore(folder, salt))
    return None


def with_disk_tiers(
    chains: ClusterExecutors, model: Model, size: DiskCacheSize, stamps: dict[Path, str]
) -> ClusterExecutors:
    """`stamps` are from before the model was deployed, and `size` is each node's. A refusal closes the chains."""
    cap, is_demanded = (_DEFAULT_BYTES, False) if size == "auto" else (size, True)
    if not (salt := _salt(model, stamps, "cluster", cache_folder(cap), by_revision=True)):
        return chains
    cached = WithDiskTiers(chains, salt, cap, is_demanded=is_demanded)
    if is_demanded and cached.lacks_tier:
        cached.close()
        raise RequestError(
            "only the cpu back end has a disk cache; leave out --disk-cache, or use --backend cpu on every node",
            "disk_cache",
        )
    return cached


def _salt(
    model: Model, stamps: dict[Path, str], arithmetic: str, folder: CacheFolder, *, by_revision: bool = False
) -> bytes | None:
    if not model.spec.causal:  # an encoder reuses no prefixes
        return None
    with suppress(OSError):
        salt = cache_salt(model, stamps, arithmetic, folder)
        if weight_stamps(model, by_revision=by_revision) == stamps:
            return salt
    log.warning("the model's files changed while it loaded, so it runs without the disk cache")
    return None
