"""The machine's resources that this process may use: cores, memory and a folder for stored state."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import platformdirs
import psutil

if sys.platform == "win32":
    from shoal._host import windows as _system
elif sys.platform == "darwin":
    from shoal._host import macos as _system
else:
    from shoal._host import linux as _system

processor_name = _system.processor_name
has_intel_gpu = _system.has_intel_gpu


def has_nvidia_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/dev/nvidiactl").exists()


def has_amd_gpu() -> bool:
    """One that ROCm could use, on Linux."""
    return Path("/dev/kfd").exists()


def home() -> Path:
    return Path(os.environ.get("SHOAL_HOME") or platformdirs.user_data_dir("shoal")).expanduser()


def usable_cores() -> int:
    """How many physical cores this process may use. On a hybrid processor, only the performance cores count."""
    return max(_system.usable_cores(), 1)


def avoid_efficiency_cores() -> None:
    """Ask the OS to keep the calling thread on performance cores, even while the process is in the background."""
    if sys.platform == "win32" or sys.platform == "darwin":  # Linux moves a busy thread by itself
        _system.avoid_efficiency_cores()


def free_memory() -> int:
    """Bytes that can be allocated without swapping or exceeding a cgroup's limit or a ulimit."""
    return max(_system.free_memory(), 0)


def is_running(process: int) -> bool:
    return psutil.pid_exists(process)


def trim_memory() -> None:
    """Return freed memory to the system. Only glibc holds on to much of it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def open_direct(path: str, flags: int) -> int:
    """An opener for an unbuffered `open`, which bypasses the page cache. A file that it creates is private."""
    return _system.open_direct(path, flags)


def change_time(path: Path) -> int:
    """A file's ctime. Every write changes it, and unlike the mtime it can't be set back."""
    if sys.platform == "win32":
        return _system.change_time(path)
    return path.stat().st_ctime_ns


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def format_link(delay: float, bandwidth: float) -> str:
    """`delay` is in seconds, and `bandwidth` in bytes per second."""
    bits = 8 * bandwidth
    speed = f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"
    return f"{delay * 1e3:.2f} ms and {speed}"
