"""Counts the instructions that the Arm lowerings spend on a block of 16 x 32 weights. It runs on any processor.

python -m benchmarks.instructions
"""

import re
from unittest.mock import patch

from shoal.backends.cpu.kernels.microkernel import multiply_panel_pair
from shoal.backends.packing.formats import FORMATS
from shoal.jit import compiler
from shoal.jit.target import Target, targets_for


def count(target: Target, format: str) -> tuple[int, int]:
    """For one token, with the unpacking, and for a tile of four tokens on a block that is already unpacked."""
    text = compiler.Compiler(target).assembly(multiply_panel_pair, format=FORMATS[format])
    blocks = [re.findall(r"^\t([a-z][\w.]*)", block, re.MULTILINE) for block in re.split(r"\n\.LBB", text)]
    multiplying = [block for block in blocks if "sdot" in block or "smmla" in block]
    one_token = min(len(block) for block in multiplying if "prfm" in block)
    return one_token, max(len(block) for block in multiplying if "prfm" not in block)


def main() -> None:
    print("| Format | Lowering | One token | A tile of four |\n|---|---|--:|--:|")
    i8mm, neon, _ = targets_for("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+dotprod,+i8mm")
    with patch.object(compiler, "_keep_source_order"):  # an option for AVX2 hosts, which would reach Arm code too
        for format in ("Q4_0", "Q4_K", "Q6_K", "Q8_0"):
            for target in (neon, i8mm):
                one, four = count(target, format)
                print(f"| {format} | {target.lowering} | {one} | {four} |")


if __name__ == "__main__":
    main()
