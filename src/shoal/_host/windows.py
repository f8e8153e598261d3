"""Cores and memory on Windows, and the Win32 calls for virtual memory, threads and files."""

import ctypes
import os
import struct
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path

import psutil

assert sys.platform == "win32"

import msvcrt  # noqa: E402
import winreg  # noqa: E402

_PROCESSOR = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_RELATION_PROCESSOR_CORE, _THREAD_POWER_THROTTLING, _FILE_BASIC_INFO = 0, 3, 0
_STACK_SIZE_IS_A_RESERVATION, _INFINITE = 0x10000, 0xFFFFFFFF
_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _PAGE_READWRITE = 0x1000, 0x2000, 0x8000, 4
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _NO_BUFFERING = 0x80000000, 7, 3, 0x20000000

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.GetCurrentThread.restype = wintypes.HANDLE
_kernel32.SetThreadInformation.argtypes = wintypes.HANDLE, ctypes.c_int, ctypes.c_void_p, wintypes.DWORD
_kernel32.VirtualAlloc.argtypes = ctypes.c_void_p, ctypes.c_size_t, wintypes.DWORD, wintypes.DWORD
_kernel32.VirtualAlloc.restype = ctypes.c_void_p
_kernel32.VirtualFree.argtypes = ctypes.c_void_p, ctypes.c_size_t, wintypes.DWORD
_kernel32.CreateThread.restype = _kernel32.CreateFileW.restype = wintypes.HANDLE
_kernel32.CreateFileW.argtypes = [wintypes.LPCWSTR, *[wintypes.DWORD, wintypes.DWORD, ctypes.c_void_p] * 2]


def processor_name() -> str:
    return _registry_text(_PROCESSOR, "ProcessorNameString").strip()


def has_intel_gpu() -> bool:
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_ADAPTERS) as key:
        adapters = [winreg.EnumKey(key, index) for index in range(winreg.QueryInfoKey(key)[0])]
        ids = (_registry_text(rf"{_DISPLAY_ADAPTERS}\{adapter}", "MatchingDeviceId") for adapter in adapters)
        return any("ven_8086" in id.lower() for id in ids)
    return False


def usable_cores() -> int:
    size = wintypes.DWORD(0)
    _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size))
    return fastest_cores(records.raw)


def fastest_cores(records: bytes) -> int:
    """Count the cores in the highest efficiency class, which is the fastest. Each record describes one core."""
    classes, offset = Counter[int](), 0
    while offset < len(records):
        size, efficiency_class = struct.unpack_from("<4xIxB", records, offset)
        classes[efficiency_class] += 1
        offset += size
    return classes[max(classes)]


def avoid_efficiency_cores() -> None:
    version, execution_speed, off = 1, 1, 0
    state = struct.pack("<3I", version, execution_speed, off)
    _kernel32.SetThreadInformation(_kernel32.GetCurrentThread(), _THREAD_POWER_THROTTLING, state, len(state))


def open_direct(path: str, flags: int) -> int:
    """Only reading bypasses the cache. The file can still be replaced or deleted while it is open."""
    if flags & (os.O_WRONLY | os.O_RDWR):
        return os.open(path, flags, 0o600)
    handle = _kernel32.CreateFileW(
        os.fspath(path), _GENERIC_READ, _SHARE_ALL, None, _OPEN_EXISTING, _NO_BUFFERING, None
    )
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, flags)


def free_memory() -> int:
    return psutil.virtual_memory().available


def reserve(size: int) -> ctypes.Array[ctypes.c_uint8]:
    """Reserve address space, with no memory behind it until `commit`. It is released with the result's last view."""
    if not (address := _kernel32.VirtualAlloc(None, size, _MEM_RESERVE, _PAGE_READWRITE)):
        raise ctypes.WinError(ctypes.get_last_error())
    region = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(region, _kernel32.VirtualFree, address, 0, _MEM_RELEASE).atexit = False
    return region


def commit(address: int, size: int) -> None:
    if not _kernel32.VirtualAlloc(address, size, _MEM_COMMIT, _PAGE_READWRITE):
        raise ctypes.WinError(ctypes.get_last_error())


def run_with_stack(function: Callable[[], None], size: int) -> None:
    """Run `function` on a new Win32 thread with a stack of `size` bytes, and wait for it.

    Python's own threads refuse a stack of 256 MB or more, and commit the whole stack when they start.
    """
    start = ctypes.WINFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
    thread = _kernel32.CreateThread(None, ctypes.c_size_t(size), start, None, _STACK_SIZE_IS_A_RESERVATION, None)
    if not thread:
        raise ctypes.WinError(ctypes.get_last_error())
    _kernel32.WaitForSingleObject(wintypes.HANDLE(thread), wintypes.DWORD(_INFINITE))
    _kernel32.CloseHandle(wintypes.HANDLE(thread))


def change_time(path: Path) -> int:
    """The file's ChangeTime. On Windows, Python's `st_ctime` is the creation time."""
    information = ctypes.create_string_buffer(40)
    with path.open("rb") as file:
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
        _kernel32.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, information, len(information))
    return int.from_bytes(information.raw[24:32], "little")


def _registry_text(path: str, name: str) -> str:
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
        return str(winreg.QueryValueEx(key, name)[0])
    return ""
