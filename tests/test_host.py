import json
import os
import re
import subprocess
import sys

import pytest

from shoal import _host
from shoal._errors import OutOfMemoryError
from shoal._host import linux
from shoal.text.constraints import deep_stack
from tests.support.models import write_folder, write_gguf
from tests.support.platforms import needs_linux

pytestmark = needs_linux


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(linux, "_CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "_MEMBERSHIP", tmp_path / "membership")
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


def capacities(*values):
    return {f"system/cpu/cpu{5000 + n}/cpu_capacity": str(value) for n, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu_atom/cpus": "5002-5005,5007\n", "cpu_lowpower/cpus": "5006\n"}, 2),
        ({"cpu_atom/cpus": "5000-5015\n"}, 8),  # the mask has nothing else
        (capacities(414, 414, 414, 414, 1024, 1024, 1024, 1024), 4),
        (capacities(280, 280, 280, 855, 855, 855, 855, 1024), 5),
        (capacities(*[1024] * 8), 8),
    ],
)
def test_efficiency_cores_are_not_counted(cgroups, tmp_path, monkeypatch, files, cores):
    cgroups("0::/", files)
    monkeypatch.setattr(linux, "_DEVICES", tmp_path)
    monkeypatch.setattr(linux, "_efficiency_cpus", linux._efficiency_cpus.__wrapped__)
    assert _host.usable_cores() == cores


def test_free_memory_follows_the_cgroup_and_ignores_its_file_cache(cgroups):
    cgroups("0::/a", {"a/memory.max": "1000", "a/memory.stat": "anon 300\nfile 650"})
    assert _host.free_memory() == 700


@pytest.mark.parametrize(("kind", "used"), [("AS", "vms"), ("DATA", "data")])
def test_a_model_too_large_for_ulimit_gets_the_usual_message_before_its_tokenizer_is_built(tmp_path, kind, used):
    folder = write_folder(tmp_path / "model")
    gguf = write_gguf(tmp_path / "model.gguf", folder, "F32")
    os.truncate(gguf, 1 << 30)  # too large to map, as is the folder's file with one more tensor
    stored = (weights := folder / "model.safetensors").read_bytes()
    data = stored[8 + int.from_bytes(stored[:8], "little") :]
    padding = {"dtype": "U8", "shape": [1 << 30], "data_offsets": [len(data), len(data) + (1 << 30)]}
    header = json.dumps(
        json.loads(stored[8 : -len(data)]) | {"model.layers.0.self_attn.rotary_emb.inv_freq": padding}
    ).encode()
    weights.write_bytes(len(header).to_bytes(8, "little") + header + data)
    os.truncate(weights, weights.stat().st_size + (1 << 30))
    script = f"""
import os, psutil, resource, shoal.library.engine
shoal.engine.load.read_vocabulary = lambda _: os.abort()
resource.setrlimit(resource.RLIMIT_{kind}, (psutil.Process().memory_info().{used} + (300 << 20),) * 2)
for model in {[str(folder), str(gguf)]!r}:
    try:
        shoal.Engine(model)
    except shoal.ShoalError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert len(re.findall(r"needs .* and 0 MB is free", result.stdout)) == 2, result


def test_a_grammar_with_no_address_space_for_its_stack_names_the_limit(monkeypatch):
    monkeypatch.setattr(deep_stack, "_STACK_BYTES", 1 << 60)
    with pytest.raises(OutOfMemoryError, match="raise ulimit -v"):
        deep_stack.call(int)
