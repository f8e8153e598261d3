"""Compiles the Triton kernels as real shapes launch them, which needs no GPU, and prints what each takes.

python -m tests.backends.torch.compile_kernels sm_80|sm_90|gfx1100 few|all|matmul|attention|others|families

It fails if one spills registers, or needs more shared memory than a consumer's card has.
"""

import math
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shoal.backends.common.sizing import Capacity
from shoal.backends.packing.formats import FORMATS, GridFormat
from shoal.backends.torch.cuda import CudaStage
from shoal.backends.torch.kernels import attention, matmul, pointwise, recurrent
from shoal.backends.torch.kernels.unpack import Packing
from shoal.backends.torch.triton_framework import TritonFramework
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.tensor import constant
from shoal.models.build import build_model
from shoal.models.parts import Convolution, Heads
from tests.support.tiny_models import recorded

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}
HEADS = {
    "Llama 3": Heads(count=32, kv_count=8, size=128, scale=1),
    "Qwen3.5": Heads(count=16, kv_count=2, size=256, scale=1),
    "gpt-oss": Heads(count=64, kv_count=8, size=64, scale=1, window=128, sinks=constant(0, 64)),
    "SmolLM2": Heads(count=32, kv_count=32, size=64, scale=1),
    "Gemma 4": Heads(count=8, kv_count=1, size=512, scale=1),
    "DeepSeek": Heads(count=128, kv_count=1, size=576, scale=1, latent_size=512),
}
BF16, F32, I32 = torch.bfloat16, torch.float32, torch.int32


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def usage(compiled):
    """Registers, and bytes that are spilled."""
    if "amdgcn" in compiled.asm:
        return (
            int(re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[1])
            for name in ("vgpr_count", "private_segment_fixed_size")
        )
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return (int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))


def matrix(name, rows, inputs, experts=1):
    format, pairs, blocks = FORMATS[name], experts * rows // 32, inputs // 32
    planes, metadata = empty(4, pairs, blocks * format.plane_bytes // 2, dtype=I32), empty(16, dtype=I32)
    metadata = metadata if format.metadata_bytes(8) else None
    grid = empty(16, dtype=I32) if isinstance(format, GridFormat) else None
    return matmul.CardMatrix(Packing.of(format), planes, metadata, grid, inputs, experts)


def matmuls(formats):
    for name in formats:
        inputs = 2880 if name == "MXFP4" else 4096
        dense, experts = matrix(name, 4096, inputs), matrix(name, 1536, inputs, 128)
        for tokens in (1, 32, 64, 512):
            yield f"{name}, {tokens} tokens"
            dense.multiply(empty(tokens, inputs), 4096, None, empty(tokens, 4096), BF16)
        for tokens in (1, 512, 2048):
            yield f"{name} experts, {tokens} tokens"
            dispatch = matmul.Dispatch(empty(tokens, 8, dtype=torch.int64), 128)
            experts.multiply_pairs(empty(tokens, inputs), 1536, empty(16, dtype=F32), dispatch)
        dense.take(empty(1, dtype=I32), BF16)


def attentions(names):
    for name, tokens in product(names, (1, 128, 130, 2048)):
        yield f"{name}, {tokens} tokens"
        heads, shape = HEADS[name], attention.AttentionShape.of(HEADS[name], 16)
        pool, vector, rotations = empty(2, shape.page_values), empty(512, dtype=F32), empty(tokens, 64, dtype=F32)
        x, indices = empty(tokens, heads.count * heads.size), empty(tokens, dtype=I32)
        inputs = [attention.HeadInput(x, vector, 1e-6, rotations)] * 2
        value = attention.HeadInput(None if heads.latent_size else x, None, 0.0, None)
        query = attention.rotate_and_store((*inputs, value), pool, indices, shape)
        tiles = empty(-(-tokens * shape.group // shape.tile_rows(tokens)), 4, dtype=I32)
        attention.attend(query, pool, vector if heads.sinks else None, (tiles, indices, indices), 8192, 0.1, shape)


def others():
    yield "rows"
    for width in (128, 4096, 7168):
        pointwise.rms_norm(empty(2, width), empty(width), 1e-6)
    for activation, clamp in [
        ("silu", None),
        ("gelu", None),
        ("gelu_tanh", None),
        ("quick_gelu", 7.0),
        ("relu2", None),
    ]:
        pointwise.gated(empty(2, 4096), empty(2, 4096), activation, clamp)
    pointwise.gated(empty(2, 4096), empty(2, 1), "sigmoid", None)
    pointwise.sum_parts(empty(2, 8, 2048), empty(2, 8, dtype=F32), None, empty(2, 2048), BF16)
    yield "recurrent layers"
    x, vector, states, runs = empty(2, 8192), empty(16, dtype=F32), empty(2, 16, dtype=F32), empty(1, 17, dtype=I32)
    taps = SimpleNamespace(rows=8192, columns=4)
    recurrent.convolve(x, vector, vector, states, runs, Convolution(taps, None, "silu"))
    recurrent.scan(
        (x, x, x), (vector, vector, None), states, runs, recurrent.ScanLayout(32, 16, 128, 128, 0, 2048, 4096)
    )
    recurrent.scan((x, x, None), (vector,) * 3, states, runs, recurrent.ScanLayout(64, 8, 128, 64, 5120, 4096, 0))


def families():
    """Whole tiny models, for the variants that their parts need. What they compute here is garbage."""
    framework, capacity = TritonFramework(torch.device("cpu"), BF16), Capacity(16, 256, 256)
    recorder = SimpleNamespace(recording=nullcontext, begin=lambda: None, end=lambda: None)
    for name in ["gemma4_e2b", "glm4_moe_lite", "gpt_oss_mxfp4", "lfm2", "nemotron_h_latent", "qwen3_5_moe_text"]:
        yield name
        with tempfile.TemporaryDirectory() as folder:
            model = build_model(open_checkpoint(recorded.write_safetensors(folder, name)), "q8_0")
            CudaStage(model, range(model.spec.layers), capacity, framework, recorder)


def main(target, which):
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target], get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    run, seen, faults, is_amd = JITFunction.run, set(), [], target.startswith("gfx")
    torch.version.hip = "7" if is_amd else None

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        if compiled.name == "attend_tiles" and case.endswith(", 1 tokens") and "gpt-oss" not in case:  # it has a window
            assert math.prod(grid) >= 64, case
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            (registers, spilled), shared = usage(compiled), compiled.metadata.shared
            blocks = math.prod(grid)
            print(
                f"{case}: {compiled.name}, {blocks} blocks, {registers} registers, {spilled} spilled, {shared} shared"
            )
            if spilled or shared > (64 if is_amd else 99) << 10:
                faults.append(case)

    JITFunction.run = compile_only
    groups = {"matmul": matmuls(FORMATS), "attention": attentions(HEADS), "others": others(), "families": families()}
    chosen = {"few": [attentions(["Llama 3"]), matmuls(["Q4_K"])], "all": groups.values()}.get(which)
    for group in chosen or [groups.get(which) or matmuls(which.split(","))]:
        for case in group:  # noqa: B007 - `compile_only` reads it
            pass
    assert seen and not faults, faults


if __name__ == "__main__":
    main(*sys.argv[1:])
