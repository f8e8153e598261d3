"""Compiles the Triton kernels for compute capability 8.0, which needs no GPU. The argument is `few` or `all`."""

import sys
from itertools import product

import triton
from triton.backends.compiler import GPUTarget

from shoal.backends.torch import matmul, paged_attention
from shoal.checkpoints.tensor import constant
from shoal.models.parts import Heads

HEADS = [
    Heads(count=32, kv_count=8, size=128, scale=1, window=128, sinks=constant(0, 32)),
    Heads(count=128, kv_count=1, size=576, scale=1, latent_size=512),
    Heads(count=32, kv_count=4, size=512, scale=1),
]
PLANES = {
    "Q6_K": "u8 i8 u8 fp16",
    "Q4_K": "u8 u8 u8 fp16",
    "Q4_0": "u8 fp16 u8 u8",
    "Q8_0": "i8 fp16 i8 i8",
    "MXFP4": "u8 u8 u8 u8",
    "floats": "bf16 bf16 bf16 bf16",
}


def check(kernel, arrays, scalar, constants):
    kinds = [f"*{kind}" for kind in arrays] + [scalar] + ["constexpr"] * len(constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(arrays))}  # as a launch tells the compiler
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    # Tensor cores, and the shared memory of a consumer's card.
    assert "mma.sync" in compiled.asm["ptx"] and compiled.metadata.shared < 99 << 10, constants
    return compiled


if __name__ == "__main__":
    count = 1 if sys.argv[1] == "few" else None
    for heads in HEADS[:count]:
        check(paged_attention.kernel, ["bf16"] * 5 + ["i32"] * 2, "fp32", paged_attention.constants(heads, 16))
    for format, (rows, has_tiles) in list(product(PLANES, [(16, True), (32, False), (64, False)]))[:count]:
        shape = matmul.constants(format, 2048, 2880 if format == "MXFP4" else 2048, rows, has_tiles=has_tiles)
        check(matmul.kernel, ["bf16", "bf16", *PLANES[format].split(), "i64" if has_tiles else "bf16"], "i32", shape)
