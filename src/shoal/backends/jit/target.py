"""Chooses a lowering for the processor."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

from shoal.backends.jit.lowerings.arm import Neon
from shoal.backends.jit.lowerings.x86 import Avx2, Avx512Vnni, AvxVnni
from shoal.backends.jit.simd import Simd

_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's auxvec.h and arm64 hwcap.h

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
    """A processor, as LLVM describes it, and the lowering to use on it."""

    lowering: str
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"

    @property
    def fused(self) -> bool:
        """Whether the processor multiplies and adds with one rounding."""
        return not self.triple.startswith("x86") or "+fma" in self.features.split(",")

    @property
    def prefetch_distance(self) -> int:
        """Prefetch distance in bytes, measured for each processor: Zen 4 is slower at 1024, and Zen 5 faster."""
        return 1024 if self.cpu in ("icelake-server", "znver5") else 512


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
    if triple.startswith(("arm64", "aarch64")) and _has_dot_product():
        features = f"{features},+neon,+dotprod".lstrip(",")
    return targets_for(triple, llvm.get_host_cpu_name(), features)


def _has_dot_product() -> bool:
    """LLVM leaves this out of an Arm host's features. All Apple silicon has it."""
    if platform.system() == "Linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return platform.system() == "Darwin"
