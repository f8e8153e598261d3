"""Caches compiled graphs: in memory while a stage uses them, and on disk in SHOAL_HOME/graphs/1 (layout version 1)."""

import hashlib
import logging
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openvino as ov
from filelock import FileLock

from shoal import _host
from shoal._errors import CheckpointError, first_line
from shoal.backends.openvino.graph import restore_head_shapes
from shoal.checkpoints.checkpoint import files_digest
from shoal.jit.source_digest import source_digest

log = logging.getLogger(__name__)

_MAX_UNUSED_SECONDS = 30 * 86400
_FILES = ("graph.xml", "graph.bin")


@dataclass(frozen=True)
class Device:
    name: str
    threads: int
    float16: bool = False  # it computes in float16, where some models' activations overflow

    @property
    def settings(self) -> dict[str, Any]:
        if self.name == "CPU":
            # Attention fused by OpenVINO's Snippets gives wrong values for some row counts.
            precision = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16", "SNIPPETS_MODE": "DISABLE"}
            return precision | {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        precision = {"INFERENCE_PRECISION_HINT": "f16" if self.float16 else "f32", "KV_CACHE_PRECISION": "f16"}
        return precision if self.name.startswith("GPU") else {}


@dataclass(eq=False)
class CompiledGraph:
    model: Any  # `ov.CompiledModel`
    core: Any


@dataclass
class _GraphSlot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    weak_graph: Callable[[], CompiledGraph | None] = lambda: None


_slots: dict[str, _GraphSlot] = {}


def compiled(description: str, device: Device, build: Callable[[], Any]) -> CompiledGraph:
    """The compiled graph, from a cache if possible. Callers wait for each other only if they ask for the same graph.

    `description` must identify all that `build` depends on, other than source code.
    """
    key = _cache_key(description, device)
    slot = _slots.setdefault(key, _GraphSlot())
    with slot.lock:
        if not (found := slot.weak_graph()):
            found = _compile(_host.home() / "graphs" / "1" / key, device, build)
            slot.weak_graph = weakref.ref(found)
        return found


def _cache_key(description: str, device: Device) -> str:
    inputs = description, device, ov.get_version(), source_digest("openvino")
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


def _compile(folder: Path, device: Device, build: Callable[[], Any]) -> CompiledGraph:
    core, settings = ov.Core(), device.settings
    core.get_property("CPU", "FULL_DEVICE_NAME")  # the core can't read paged attention until this plugin is loaded
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        try:
            graph = None if _is_intact(folder) else build()
            if graph is None or _save(graph, folder):
                graph = core.read_model(folder / _FILES[0])  # its weights are mapped, and take no memory of their own
            # The CPU plugin can't load paged attention from its own compiled cache, so it compiles the stored graph.
            if not restore_head_shapes(graph) or device.name != "CPU":
                settings |= {"CACHE_DIR": str(folder / "compiled")}
            return CompiledGraph(core.compile_model(graph, device.name, settings), core)
        except RuntimeError as error:
            reason = first_line(str(error).strip().rpartition("\n")[2])
            raise CheckpointError(
                f"OpenVINO can't compile this model for {device.name} ({reason}); use `backend='cpu'`", "backend"
            ) from None


def _is_intact(folder: Path) -> bool:
    """Whether the stored graph matches its digest. Also marks the graph as used now."""
    try:
        os.utime(folder)
        return (folder / "digest").read_bytes() == files_digest(folder / name for name in _FILES).encode()
    except OSError:
        return False


def _save(graph: Any, folder: Path) -> bool:
    """Store a graph, delete any that have long been unused, and return whether the graph was stored."""
    try:
        for old in folder.parent.iterdir():
            if time.time() - old.stat().st_mtime > _MAX_UNUSED_SECONDS:
                shutil.rmtree(old, ignore_errors=True)
        for name in _FILES:  # another process may have the old one mapped
            (folder / name).unlink(missing_ok=True)
        ov.save_model(graph, folder / _FILES[0], compress_to_fp16=False)
        (folder / "digest").write_text(files_digest(folder / name for name in _FILES))
    except (OSError, RuntimeError) as error:
        (folder / _FILES[1]).unlink(missing_ok=True)
        log.warning("can't keep a graph in %s (%s), so the next start builds it again", folder, first_line(error))
        return False
    return True
