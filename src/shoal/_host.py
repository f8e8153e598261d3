"""What this process may use of the machine: cores, memory and a folder for stored state."""

import math
import os
from collections.abc import Iterator, Set
from functools import cache
from pathlib import Path

import platformdirs
import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_MEMBERSHIP = Path("/proc/self/cgroup")
_THREAD_ADDRESS_SPACE = 72 << 20  # a stack and a malloc arena, for each thread that has yet to start


def home() -> Path:
    return Path(os.environ.get("SHOAL_HOME") or platformdirs.user_data_dir("shoal")).expanduser()


def usable_cores() -> int:
    """Physical cores within this process's affinity mask and its cgroups' CPU quotas."""
    cores = len(physical_cores()) if hasattr(os, "sched_getaffinity") else psutil.cpu_count(logical=False) or 1
    for folder in _cgroup_folders("cpu"):
        fields = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(field.isdigit() for field in fields):
            cores = min(cores, math.ceil(int(fields[0]) / int(fields[1])))
    return max(cores, 1)


def physical_cores() -> list[set[int]]:
    """The logical CPUs of each physical core within the affinity mask. Linux only."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_siblings(cpu), set()).add(cpu)
    return list(cores.values())


def busy_seconds(cpus: Set[int]) -> float:
    """The time that some logical CPUs have spent running any process. Linux only."""
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = (line.split(maxsplit=4) for line in _read(Path("/proc/stat")).splitlines())
    return sum(int(ticks) for row in rows if row and row[0] in names for ticks in row[1:4]) / os.sysconf("SC_CLK_TCK")


def numa_nodes() -> list[int]:
    """The NUMA nodes of the CPUs within the affinity mask. Linux only."""
    links = (link for cpu in os.sched_getaffinity(0) for link in (_CPUS / f"cpu{cpu}").glob("node[0-9]*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def free_memory() -> int:
    """Bytes that can be allocated without swapping or passing a cgroup's limit, `ulimit -v` or `ulimit -d`."""
    free = psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (space := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, space - taken - _THREAD_ADDRESS_SPACE * (2 * usable_cores() + 6))
    for folder in _cgroup_folders("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # The cgroup's own usage figure includes file cache, which the kernel gives back on demand.
            usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            free = min(free, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(free, 0)


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def format_link(delay: float, bandwidth: float) -> str:
    """`delay` is in seconds, and `bandwidth` in bytes a second."""
    bits = 8 * bandwidth
    return f"{delay * 1e3:.2f} ms and " + (f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s")


@cache
def _siblings(cpu: int) -> str:
    return _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 2 and version 1 hierarchies."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
