"""Chooses a lowering for the processor."""

import sys
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

from shoal.backends.jit.lowerings import Avx2, Avx512Vnni, AvxVnni, Neon
from shoal.backends.jit.simd import Simd

_AVX2 = frozenset({"avx2", "fma", "f16c"})

# Best first: name, lowering, and the features that it needs.
LOWERINGS: dict[str, tuple[type[Simd], frozenset[str]]] = {
    "AVX-512 VNNI": (Avx512Vnni, _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}),
    "AVX-VNNI": (AvxVnni, _AVX2 | {"avxvnni"}),
    "AVX2": (Avx2, _AVX2),
    "NEON": (Neon, frozenset({"neon", "dotprod"})),
    "portable": (Simd, frozenset()),
}


@dataclass(frozen=True)
class Target:
    lowering: str
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"

    @property
    def fused(self) -> bool:
        """Whether the processor multiplies and adds with one rounding."""
        return not self.triple.startswith("x86") or "+fma" in self.features.split(",")


def targets_for(triple: str, cpu: str, features: str) -> list[Target]:
    """Every lowering that a processor can run, best first."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return [Target(name, triple, cpu, features) for name, (_, needed) in LOWERINGS.items() if needed <= present]


@cache
def host_targets() -> list[Target]:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    if sys.platform == "darwin" and triple.startswith(("arm64", "aarch64")):
        features = "+neon,+dotprod"  # all Apple silicon has both, and LLVM may report neither
    return targets_for(triple, llvm.get_host_cpu_name(), features)
