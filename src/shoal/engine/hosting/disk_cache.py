"""Gives a model on this machine the disk tier that --disk-cache asks for."""

import logging
from pathlib import Path
from typing import Literal

from shoal import _host
from shoal._errors import RequestError
from shoal.backends.contract import DiskTier, Stage
from shoal.backends.cpu.numerics import NUMERICS_VERSION
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.disk.folder import CacheFolder
from shoal.backends.disk.salt import cache_salt, weight_stamps
from shoal.backends.disk.store import EntryStore
from shoal.backends.disk.tier import StageDiskTier
from shoal.backends.runtime import Runtime
from shoal.backends.source_digest import source_digest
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
    if not (isinstance(stage, CpuStage) and model.spec.causal):  # an encoder reuses no prefixes
        return None
    folder = CacheFolder(_host.home() / "prompt-cache" / "1", size)
    # The source too, since a page's layout or a family's arithmetic can change while every kernel stays the same.
    arithmetic = f"cpu {NUMERICS_VERSION} {stage.target.fused} {source_digest('llvmlite')}"
    try:
        salt = cache_salt(model, stamps, arithmetic, folder)
        if weight_stamps(model) == stamps:
            return StageDiskTier(stage, EntryStore(folder, salt))
    except OSError:
        pass
    log.warning("the model's files changed while it loaded, so it runs without the disk cache")
    return None
