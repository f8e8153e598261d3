"""Compiled graphs, kept in memory while a stage uses them, and in SHOAL_HOME/graphs/1 (version 1 of the layout)."""

import hashlib
import logging
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import openvino as ov
from filelock import FileLock

from shoal import _host
from shoal._errors import CheckpointError, first_line
from shoal.backends.openvino.graph import mark_pages
from shoal.checkpoints.fingerprint import digest

log = logging.getLogger(__name__)

_KEPT_SECONDS = 30 * 86400  # since a graph's last use
_FILES = ("graph.xml", "graph.bin")


@dataclass(frozen=True)
class Device:
    name: str
    threads: int

    @property
    def settings(self) -> dict[str, Any]:
        if self.name == "CPU":
            # The attention that Snippets fuse gave wrong values for some numbers of rows.
            exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16", "SNIPPETS_MODE": "DISABLE"}
            return exact | {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        return {"KV_CACHE_PRECISION": "f16"} if self.name.startswith("GPU") else {}


@dataclass(eq=False)
class Compiled:
    model: Any  # `ov.CompiledModel`
    core: Any


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    compiled: Callable[[], Compiled | None] = lambda: None


_entries: dict[str, _Entry] = {}


def compiled(description: str, device: Device, build: Callable[[], Any]) -> Compiled:
    """`description` tells all that `build` depends on. Only those who ask for the same graph wait for each other."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    facts = description, device, ov.get_version(), version("shoal"), sources
    key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    entry = _entries.setdefault(key, _Entry())
    with entry.lock:
        if not (found := entry.compiled()):
            found = _compile(_host.home() / "graphs" / "1" / key, device, build)
            entry.compiled = weakref.ref(found)
        return found


def _compile(folder: Path, device: Device, build: Callable[[], Any]) -> Compiled:
    core, settings = ov.Core(), device.settings
    core.get_property("CPU", "FULL_DEVICE_NAME")  # this plugin, once loaded, lets the core read paged attention
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        try:
            graph = None if _is_whole(folder) else build()
            if graph is None or _save(graph, folder):
                graph = core.read_model(folder / _FILES[0])  # its weights are mapped, and take no memory of their own
            # The CPU can't import paged attention that it has exported, so that is compiled from the stored graph.
            if not mark_pages(graph) or device.name != "CPU":
                settings |= {"CACHE_DIR": str(folder / "compiled")}
            return Compiled(core.compile_model(graph, device.name, settings), core)
        except RuntimeError as error:
            reason = first_line(str(error).strip().rpartition("\n")[2])
            raise CheckpointError(
                f"OpenVINO can't compile this model for {device.name} ({reason}); use --backend cpu"
            ) from None


def _is_whole(folder: Path) -> bool:
    try:
        os.utime(folder)
        return (folder / "digest").read_bytes() == digest(folder / name for name in _FILES).encode()
    except OSError:
        return False


def _save(graph: Any, folder: Path) -> bool:
    try:
        for old in folder.parent.iterdir():
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(old, ignore_errors=True)
        for name in _FILES:  # another process may have the old one mapped
            (folder / name).unlink(missing_ok=True)
        ov.save_model(graph, folder / _FILES[0], compress_to_fp16=False)
        (folder / "digest").write_text(digest(folder / name for name in _FILES))
    except (OSError, RuntimeError) as error:
        (folder / _FILES[1]).unlink(missing_ok=True)
        log.warning("can't keep a graph in %s (%s), so the next start builds it again", folder, first_line(error))
        return False
    return True
