"""Cores and memory on macOS, from sysctl."""

import ctypes
import os
from contextlib import suppress

_QOS_CLASS_USER_INITIATED, _F_NOCACHE = 0x19, 48


def processor_name() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()


def has_intel_gpu() -> bool:
    """OpenVINO has no GPU plugin for macOS."""
    return False


def usable_cores() -> int:
    """Some chips have two kinds of fast core and no slow one, so a level is judged by its name, not its index."""
    levels = (f"hw.perflevel{level}" for level in range(number("hw.nperflevels")))
    slow = (number(f"{level}.physicalcpu") for level in levels if _sysctl(f"{level}.name").startswith(b"Efficiency"))
    return number("hw.physicalcpu") - sum(slow)


def avoid_efficiency_cores() -> None:
    ctypes.CDLL(None).pthread_set_qos_class_self_np(_QOS_CLASS_USER_INITIATED, 0)


def open_direct(path: str, flags: int) -> int:
    import fcntl  # Windows has none, and the tests import this module there too

    descriptor = os.open(path, flags, 0o600)
    with suppress(OSError):  # some network file systems refuse
        fcntl.fcntl(descriptor, _F_NOCACHE, 1)
    return descriptor


def free_memory() -> int:
    """Free pages, cached files and purgeable memory: what Activity Monitor doesn't count as used.

    psutil adds free and inactive pages. That omits the cache of a model's file that was just read, and includes other
    programs' idle memory, which would have to be compressed or swapped.
    """
    kinds = "free", "pageable_external", "purgeable"
    return number("vm.pagesize") * sum(number(f"vm.page_{kind}_count") for kind in kinds)


def number(name: str) -> int:
    """An integer sysctl's value, or 0 if this version of macOS lacks it."""
    return int.from_bytes(_sysctl(name), "little")


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
