"""What differs on Windows and macOS."""

import copyreg
import ctypes
import pickle
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
from llvmlite import binding as llvm

from shoal import _host
from shoal._errors import OutOfMemoryError, ShoalError
from shoal._host import macos
from shoal.backends.common import memory
from shoal.checkpoints.remote import hub
from shoal.cluster.data.transfer import make_paths_portable
from shoal.jit import compiler
from shoal.jit.target import host_targets


def test_this_machine_is_read():
    _host.avoid_efficiency_cores()
    assert _host.processor_name() and _host.usable_cores() >= 1 and _host.free_memory() > 10**8


@pytest.mark.parametrize(
    ("levels", "cores"), [({"Performance": 4, "Efficiency": 6}, 4), ({"Super": 6, "Performance": 12}, 18), ({}, 8)]
)
def test_a_macs_cores_are_counted_by_their_kind_and_its_cached_files_are_free(monkeypatch, levels, cores):
    values = {"hw.physicalcpu": sum(levels.values()) or 8, "hw.nperflevels": len(levels), "vm.pagesize": 16384}
    values |= {"vm.page_free_count": 1, "vm.page_pageable_external_count": 20, "vm.page_purgeable_count": 300}
    values |= {f"hw.perflevel{n}.physicalcpu": count for n, count in enumerate(levels.values())}
    sysctls = {name: struct.pack("<I", value) for name, value in values.items()}
    sysctls |= {f"hw.perflevel{n}.name": f"{name}\0".encode() for n, name in enumerate(levels)}
    monkeypatch.setattr(macos, "_sysctl", sysctls.__getitem__)
    assert (macos.usable_cores(), macos.free_memory()) == (cores, 321 * 16384)


def test_a_system_that_forbids_generated_code_is_named(monkeypatch):
    def forbid():
        raise PermissionError

    monkeypatch.setattr(llvm, "check_jit_execution", forbid)
    compiler._check_executable_memory.cache_clear()
    with pytest.raises(ShoalError, match="hardened runtime"):
        compiler.Compiler(host_targets()[0])


def test_a_path_of_either_system_arrives_as_a_name_and_goes_back_as_a_path(monkeypatch):
    monkeypatch.setattr(copyreg, "dispatch_table", {})
    make_paths_portable()
    monkeypatch.setattr(pickle, "dispatch_table", copyreg.dispatch_table)
    parts = "models--a--b", "snapshots", "1", "é.gguf"
    for sent in (PurePosixPath("/hub", *parts), PureWindowsPath("C:/hub", *parts), Path("hub", *parts)):
        data = pickle._dumps(sent)
        arrived = pickle.loads(data)
        assert b"pathlib" not in data and arrived == sent and str(arrived) == str(sent)
        assert isinstance(arrived, Path) == isinstance(Path(), type(sent))
        assert hub.in_this_cache(arrived).parts[-4:] == parts


if sys.platform == "win32":
    import winreg

    from shoal._host import windows

    def is_committed(address):
        information = ctypes.create_string_buffer(48)
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), information, ctypes.c_size_t(48))
        return struct.unpack_from("<32xI", information)[0] == 0x1000

    def test_a_pool_is_committed_only_as_far_as_it_is_used():
        pool = memory.EntryPool(1 << 20, 1 << 20)
        start = pool.address
        assert not is_committed(start)
        pool.entry(9)[:] = 1
        assert [is_committed(start + (entry << 20)) for entry in (0, 9, 20)] == [True, True, False]
        del pool
        assert not is_committed(start)
        with pytest.raises(OutOfMemoryError):
            memory.EntryPool(1 << 40, 1 << 20)

    def test_only_the_cores_of_the_highest_class_count():
        assert windows.fastest_cores(b"".join(struct.pack("<IIBB38x", 0, 48, 0, each) for each in (0, 1, 1, 0, 0))) == 2

    def test_only_an_intel_display_adapter_is_an_intel_gpu(monkeypatch, request):
        path = r"Software\shoal-test"
        monkeypatch.setattr(winreg, "HKEY_LOCAL_MACHINE", winreg.HKEY_CURRENT_USER)
        monkeypatch.setattr(windows, "_DISPLAY_ADAPTERS", path)
        assert not _host.has_intel_gpu()
        request.addfinalizer(lambda: winreg.DeleteKey(winreg.HKEY_CURRENT_USER, path))
        for name, vendor in ("0000", "10DE"), ("0001", "8086"):
            with winreg.CreateKey(winreg.HKEY_CURRENT_USER, rf"{path}\{name}") as key:
                request.addfinalizer(lambda name=name: winreg.DeleteKey(winreg.HKEY_CURRENT_USER, rf"{path}\{name}"))
                winreg.SetValueEx(key, "MatchingDeviceId", 0, winreg.REG_SZ, rf"PCI\VEN_{vendor}&DEV_1234")
            assert _host.has_intel_gpu() == (vendor == "8086")


@pytest.mark.skipif(sys.platform != "linux" or not find_spec("ray"), reason="needs Linux and the cluster extra")
def test_ray_is_set_up_for_a_cluster_of_macs():
    program = """
import os, resource, runpy, sys
from shoal.cluster.control.bootstrap import daemon, ray_process
ray_process.configure("token", None, loopback=False)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
daemon._allow_more_files()
assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1000, 1000)
import ray._private.ray_constants as constants
sys.platform = "darwin"
on_a_mac = runpy.run_path(constants.__file__)
assert on_a_mac["IS_WINDOWS_OR_OSX"] and on_a_mac["ENABLE_RAY_CLUSTER"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
