"""Cores and memory on Linux, within this process's affinity mask, cgroups and ulimits."""

import errno
import math
import os
import platform
import re
from collections.abc import Iterator, Set
from functools import cache
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_DEVICES = Path("/sys/devices")
_MEMBERSHIP = Path("/proc/self/cgroup")
_THREAD_ADDRESS_SPACE = 72 << 20  # a stack and a malloc arena, for each thread that has yet to start
# Relative to the fastest core. Arm's little cores have under half of its capacity, and middle ones over two thirds.
_MIN_PERFORMANCE_CAPACITY = 0.6


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def has_intel_gpu() -> bool:
    return any(_read(vendor) == "0x8086" for vendor in Path("/sys/class/drm").glob("renderD*/device/vendor"))


def usable_cores() -> int:
    cores = len(performance_cores())
    for folder in _cgroup_folders("cpu"):
        fields = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(field.isdigit() for field in fields):
            cores = min(cores, math.ceil(int(fields[0]) / int(fields[1])))
    return cores


def performance_cores() -> list[set[int]]:
    """The logical CPUs of each performance core in the affinity mask, or of each efficiency core if it has no other."""
    allowed, cores = os.sched_getaffinity(0), dict[str, set[int]]()
    for cpu in sorted(allowed - _efficiency_cpus() or allowed):
        cores.setdefault(_siblings(cpu), set()).add(cpu)
    return list(cores.values())


def busy_seconds(cpus: Set[int]) -> float:
    """The total time that these logical CPUs have spent running any process."""
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = (line.split(maxsplit=4) for line in _read(Path("/proc/stat")).splitlines())
    return sum(int(ticks) for row in rows if row and row[0] in names for ticks in row[1:4]) / os.sysconf("SC_CLK_TCK")


def numa_nodes() -> list[int]:
    """The NUMA nodes of the CPUs within the affinity mask."""
    links = (link for cpu in os.sched_getaffinity(0) for link in _DEVICES.glob(f"system/cpu/cpu{cpu}/node[0-9]*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def open_direct(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a file system without O_DIRECT gives EINVAL
            raise
    return os.open(path, flags, 0o600)


def free_memory() -> int:
    free, process = psutil.virtual_memory().available, psutil.Process()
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
    return free


@cache
def _efficiency_cpus() -> set[int]:
    """The logical CPUs of efficiency cores. Intel lists them in sysfs, and Arm gives each CPU a capacity."""
    runs = [run.split("-") for kind in ("atom", "lowpower") for run in _read(_DEVICES / f"cpu_{kind}/cpus").split(",")]
    listed = {cpu for run in runs if run[0] for cpu in range(int(run[0]), int(run[-1]) + 1)}
    files = _DEVICES.glob("system/cpu/cpu[0-9]*/cpu_capacity")
    capacities = {int(file.parent.name.removeprefix("cpu")): int(_read(file) or 0) for file in files}
    least = _MIN_PERFORMANCE_CAPACITY * max(capacities.values(), default=0)
    return listed or {cpu for cpu, capacity in capacities.items() if capacity < least}


@cache
def _siblings(cpu: int) -> str:
    return _read(_DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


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
