"""Says which weights and which arithmetic gave an answer, without reading the weights."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from shoal.backends.cpu import NUMERICS_VERSION
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.remote import hub
from shoal.checkpoints.remote.hub_client import hub_location
from shoal.checkpoints.tensor import files_of

_SAMPLED_BYTES = 1 << 16


@dataclass(frozen=True)
class Provenance:
    weights: str  # as `weights_name` gives it
    quantization: str  # the format of most weights, as they run
    kv_type: str
    backend: str
    numerics_version: int = NUMERICS_VERSION
    adapter: str | None = None  # the start of a digest of its files

    @property
    def system_fingerprint(self) -> str:
        weights = hashlib.sha256(self.weights.encode(errors="replace")).hexdigest()[:12]
        parts = [_release(), f"w{weights}", self.quantization.lower(), f"kv{self.kv_type}", self.backend]
        return "-".join([*parts, f"n{self.numerics_version}", *([f"a{self.adapter}"] if self.adapter else [])])

    def fields(self) -> dict[str, Any]:
        return asdict(self) | {"system_fingerprint": self.system_fingerprint}


@cache
def _release() -> str:
    return f"shoal-{version('shoal')}"


def weights_name(checkpoint: Checkpoint) -> str:
    """A download's repository, revision and file. Other files get a digest of their sizes, times and middles."""
    path = checkpoint.path
    if hub.is_snapshot_file(named := path / "config.json" if path.is_dir() else path):
        repository, revision, file = hub_location(named)
        return f"{repository}@{revision}" + ("" if path.is_dir() else f"/{file}")
    digest = hashlib.sha256(repr(checkpoint.metadata).encode(errors="replace") if path.is_dir() else b"")
    for each in files_of(checkpoint.tensors.values()):
        with each.open("rb") as opened:
            status = each.stat()
            opened.seek(status.st_size // 2)
            # Ollama names a file by its digest.
            stamp = each.name if each.name.startswith("sha256-") else status.st_mtime_ns
            digest.update(repr((status.st_size, stamp)).encode() + opened.read(_SAMPLED_BYTES))
    return f"files@{digest.hexdigest()[:40]}"
