import logging
import re
import runpy

import numpy as np
import pytest

from shoal.backends.cpu.kernels import attention, kv_cache, matmul, microkernel
from shoal.backends.cpu.threads import replay
from shoal.backends.packing.formats import FORMATS, ActivationFormat
from shoal.jit import compiler
from shoal.jit.compiler import Compiler
from shoal.jit.target import host_targets, targets_for

X86, AVX2 = "x86_64-unknown-linux-gnu", "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512vnni"


@pytest.mark.parametrize(
    ("processor", "lowering", "instruction"),
    [
        ((X86, "haswell", AVX2), "AVX2", r"vpmaddubsw\s.*ymm"),
        ((X86, "alderlake", f"{AVX2},+avxvnni"), "AVX-VNNI", r"\{vex\}\s+vpdpbusd\s.*ymm"),
        ((X86, "cascadelake", AVX512), "AVX-512 VNNI", r"vpdpbusd\s.*zmm"),
        ((X86, "sapphirerapids", f"{AVX512},+amx-tile,+amx-int8"), "AMX", r"tdpbsud\s"),
        (("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"), "NEON", r"sdot\s"),
        (("arm64-apple-darwin", "apple-m2", "+neon,+dotprod,+i8mm"), "NEON i8mm", r"smmla"),
        (("aarch64-unknown-linux-gnu", "cortex-a72", "+neon,-dotprod"), "portable", r"fmla\s"),
    ],
)
def test_each_processor_gets_its_own_instructions(processor, lowering, instruction):
    chosen = targets_for(*processor)[0]
    assert chosen.lowering == lowering
    assemble = Compiler(chosen).assembly
    texts = [assemble(microkernel.multiply_panel_pair, format=FORMATS[name]) for name in ("Q4_0", "IQ2_XXS")]
    assert all(re.search(instruction, text) for text in texts)
    texts += [
        assemble(attention.attention, heads=kv_cache.HeadShape(1, 6, 32), mask=attention.Mask(1.0, 8, True)),
        assemble(matmul.gate_up, out_format=ActivationFormat(integer=True), activation="gelu", gated=True, clamp=7.0),
        assemble(attention.attention, heads=kv_cache.HeadShape(4, 12, 40, 32), mask=attention.Mask(1.0, None, True)),
        assemble(replay),
    ]
    # Nothing is linked, so a call to a helper by name would crash.
    assert not re.search(r"\t(callq?|bl)\t[A-Za-z_]|movabsq\s+\$[A-Za-z_]", "".join(texts))


def apply(target, kernel, source, result_type):
    result = np.empty(len(source), result_type)
    Compiler(target).function(kernel)(source.ctypes.data, result.ctypes.data, len(source))
    return result


def widen(v, source, result, count):
    for index in v.range(0, count, 16):
        v.store(result + index * 4, v.load_f16(source + index * 2))


def narrow(v, source, result, count):
    for index in v.range(0, count, 16):
        v.store(result + index * 2, v.to_half(v.load_f32(source + index * 4)))


def power(v, source, result, count):
    for index in v.range(0, count, 16):
        v.store(result + index * 4, v.exp2(v.load_f32(source + index * 4)))


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.lowering)
def test_float16_widens_exactly(target):
    halves = np.arange(65536, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(apply(target, widen, halves, np.float32), halves.astype(np.float32))


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.lowering)
def test_float32_narrows_to_the_nearest_float16(target):
    exact = np.arange(65536, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    ties = np.arange(0, 1 << 32, 1 << 12, dtype=np.uint32)
    values = np.concatenate([exact, ties, ties + 1, ties - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(apply(target, narrow, values, np.float16), values.astype(np.float16))


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.lowering)
def test_exp2_is_accurate_and_exact_at_zero(target):
    values = np.append(np.linspace(-125, 126, 99999, dtype=np.float32), np.float32(0))
    result = apply(target, power, values, np.float32)
    np.testing.assert_allclose(result, np.exp2(values.astype(np.float64)), rtol=4e-7)
    assert result[-1] == 1


def test_kernels_are_compiled_once_and_again_if_their_file_is_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    caplog.set_level(logging.INFO)

    def start():
        monkeypatch.setattr(compiler, "_loaded", {})
        compiler._log_once.cache_clear()
        caplog.clear()
        assert apply(host_targets()[0], power, np.full(16, 3, np.float32), np.float32)[0] == 8
        return "compiling" in caplog.text

    assert [start(), start()] == [True, False]
    (stored,) = tmp_path.rglob("*.o")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert [start(), start()] == [True, False]


def test_a_kernel_outside_the_package_is_compiled_again_when_its_file_changes(tmp_path):
    path = tmp_path / "kernel.py"
    for factor in (2.0, 3.0):
        path.write_text(f"def scale(v, source, result, count): v.store(result, v.load_f32(source) * {factor})")
        kernel = runpy.run_path(str(path))["scale"]
        assert apply(host_targets()[0], kernel, np.ones(16, np.float32), np.float32)[0] == factor


def test_a_home_that_cannot_be_written_only_costs_the_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(compiler, "_loaded", {})
    assert apply(host_targets()[0], power, np.full(16, 3, np.float32), np.float32)[0] == 8
