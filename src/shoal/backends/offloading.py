"""Which stages can have a disk tier, and where a machine keeps its files."""

from shoal import _host
from shoal.backends.contract import Stage
from shoal.backends.cpu.numerics import NUMERICS_VERSION
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.disk.folder import CacheFolder
from shoal.backends.source_digest import source_digest


def cache_folder(cap: int) -> CacheFolder:
    return CacheFolder(_host.home() / "prompt-cache" / "1", cap)


def arithmetic_of(stage: Stage) -> str | None:
    """Names what its bits depend on besides the model. None unless it is a `CopyingStage` whose bits repeat."""
    if not isinstance(stage, CpuStage):
        return None
    # The source too, since a page's layout or a family's arithmetic can change while every kernel stays the same.
    return f"cpu {NUMERICS_VERSION} {stage.target.fused} {source_digest('llvmlite')}"
