"""Chooses a lowering for the processor."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

from shoal._host import macos
from shoal.jit.lowerings import Amx, Avx2, Avx512Vnni, AvxVnni, Neon, NeonI8mm
from shoal.jit.simd import Simd

_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
_LINUX_HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13)}  # AT_HWCAP or AT_HWCAP2, and the bit in arm64's hwcap.h

# Best first: name, lowering, and the features that it needs.
LOWERINGS: dict[str, tuple[type[Simd], frozenset[str]]] = {
    "AMX": (Amx, _AVX512 | {"amx-tile", "amx-int8"}),
    "AVX-512 VNNI": (Avx512Vnni, _AVX512),
    "AVX-VNNI": (AvxVnni, _AVX2 | {"avxvnni"}),
    "AVX2": (Avx2, _AVX2),
    "NEON i8mm": (NeonI8mm, frozenset({"neon", "dotprod", "i8mm"})),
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
        """How far ahead to prefetch weights, in bytes. Zen 4 is slower at 1024, and Zen 5 at 4096."""
        return {"icelake-server": 1024, "znver5": 2048}.get(self.cpu, 512)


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
    if triple.startswith(("arm64", "aarch64")):
        features = ",".join([features, "+neon", *(f"+{name}" for name in _arm_features())]).lstrip(",")
    targets = targets_for(triple, llvm.get_host_cpu_name(), features)
    return [target for target in targets if target.lowering != "AMX" or _may_use_amx()]


def _may_use_amx() -> bool:
    """A Linux process must ask for the tile registers, and may be refused. AMX is untested on other systems."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    arguments = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return platform.system() == "Linux" and ctypes.CDLL(None).syscall(*arguments) == 0


def _arm_features() -> list[str]:
    """The dot-product extensions of an Arm host, which LLVM doesn't detect."""
    if platform.system() == "Linux":
        getauxval = ctypes.CDLL(None).getauxval
        return [name for name, (entry, bit) in _LINUX_HWCAPS.items() if getauxval(ctypes.c_ulong(entry)) >> bit & 1]
    if platform.system() == "Darwin":  # all Apple silicon has the dot product, and from the M2 on, i8mm
        return ["dotprod", "i8mm"] if macos.number("hw.optional.arm.FEAT_I8MM") else ["dotprod"]
    return []
