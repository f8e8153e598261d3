import os
import re
import subprocess
import sys

import pytest

from shoal import _host
from tests.support.models import write_folder

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(_host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5000, 5008)))
    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_follow_affinity_and_quotas(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert _host.usable_cores() == cores


def test_free_memory_follows_the_cgroup_and_ignores_its_file_cache(cgroups):
    cgroups("0::/a", {"a/memory.max": "1000", "a/memory.stat": "anon 300\nfile 650"})
    assert _host.free_memory() == 700


def test_a_model_too_large_for_ulimit_v_gets_the_usual_message(tmp_path):
    script = f"""
import psutil, resource, shoal.engine.engine
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30),) * 2)
shoal.Engine({str(write_folder(tmp_path))!r}, ctx_size=1 << 24, kv_tokens=1 << 24)
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.search(r"OutOfMemoryError: \S+ needs .* and ([\d,]+ MB|[012]\.\d GB) is free", error), error
