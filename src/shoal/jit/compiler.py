"""Compiles kernels, and caches their machine code in SHOAL_HOME/kernels."""

import ctypes
import hashlib
import inspect
import logging
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from shoal import _host
from shoal._errors import CheckpointError
from shoal.jit.source_digest import source_digest
from shoal.jit.target import LOWERINGS, Target, host_targets

log = logging.getLogger(__name__)

# Takes a `Simd`, then its run-time arguments as `Value`s; keyword-only arguments are fixed when it is compiled.
Kernel = Callable[..., None]

_MAGIC = b"shoal kernel 1\n"  # then the SHA-256 of the object file, then the object file

_loaded: dict[tuple[Target, str], tuple[int, Any]] = {}  # the address, and the LLVM engine that owns the code
_locks: defaultdict[tuple[Target, str], threading.Lock] = defaultdict(threading.Lock)


class Compiler:
    """Compiles kernels for one target, or loads them from the cache. Addresses stay valid until the process ends."""

    def __init__(self, target: Target) -> None:
        _check_executable_memory()
        self.target = target
        self._folder = _host.home() / "kernels" / _digest(source_digest(), target)

    def address(self, kernel: Kernel, **constants: Hashable) -> int:
        """The address of a kernel's machine code, specialised for `constants`."""
        key = (self.target, f"{kernel.__name__}-{_digest(_definition(kernel), constants)}")
        with _locks[key]:
            if key not in _loaded:
                path = self._folder / f"{key[1]}.o"
                engine = llvm.create_mcjit_compiler(_parse(self.target, ""), _new_machine(self.target))
                engine.add_object_file(
                    llvm.ObjectFileRef.from_data(_read_cached(path) or self._build(path, kernel, constants))
                )
                engine.finalize_object()
                _loaded[key] = engine.get_function_address(kernel.__name__), engine
        return _loaded[key][0]

    def function(self, kernel: Kernel, **constants: Hashable) -> Callable[..., None]:
        """A kernel that Python can call, with integers. It runs without the GIL."""
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _argument_count(kernel, constants))
        return signature(self.address(kernel, **constants))

    def assembly(self, kernel: Kernel, **constants: Hashable) -> str:
        return str(_machine(self.target).emit_assembly(_optimised(self.target, self._emit(kernel, constants))))

    def _build(self, path: Path, kernel: Kernel, constants: dict[str, Hashable]) -> bytes:
        _log_once(self.target)
        code = _object_file(self.target, self._emit(kernel, constants))
        # A rename is atomic, so processes that race need no lock. Without a writable home, every start compiles.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(_MAGIC + hashlib.sha256(code).digest() + code)
            Path(file.name).replace(path)
        return code

    def _emit(self, kernel: Kernel, constants: dict[str, Hashable]) -> str:
        """Run a kernel's Python function, and return its IR."""
        arguments = _argument_count(kernel, constants)
        simd = LOWERINGS[self.target.lowering][0](
            kernel.__name__, arguments, fused=self.target.fused, prefetch_distance=self.target.prefetch_distance
        )
        kernel(simd, *simd.arguments, **constants)
        return simd.finish()


@cache
def host_function(kernel: Kernel, **constants: Hashable) -> Callable[..., None]:
    """`Compiler.function` with this processor's best lowering."""
    return Compiler(host_targets()[0]).function(kernel, **constants)


def _argument_count(kernel: Kernel, constants: dict[str, Hashable]) -> int:
    return len(inspect.signature(kernel).parameters) - len(constants) - 1


def _object_file(target: Target, ir: str) -> bytes:
    return bytes(_machine(target).emit_object(_optimised(target, ir)))


def _optimised(target: Target, ir: str) -> Any:
    module, machine = _parse(target, ir), _machine(target)
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels are vectorised and unrolled as written. The full pipeline would also turn loops into calls to
    # memset, and regroup integer sums in ways that spill registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


@cache
def _check_executable_memory() -> None:
    """LLVM writes code and then makes its pages executable. Where that is forbidden, the first kernel would crash."""
    try:
        llvm.check_jit_execution()
    except OSError:
        raise CheckpointError(
            "this system doesn't let Python run generated code; use a Python that may: on macOS one without the "
            "hardened runtime or with the entitlement allow-unsigned-executable-memory, and on Linux one that SELinux "
            "and systemd's MemoryDenyWriteExecute don't restrict"
        ) from None


@cache
def _log_once(target: Target) -> None:
    log.info("compiling kernels for this processor (%s); later starts skip this", target.lowering)


def _read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[len(_MAGIC) + 32 :]
    return code if stored.startswith(_MAGIC + hashlib.sha256(code).digest()) else None


def _parse(target: Target, text: str) -> Any:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = target.triple
    return module


@cache
def _keep_source_order() -> None:
    """With AVX2's 16 registers, LLVM's reordering spills, and costs a tenth of the speed. This is process-wide."""
    for option in ("-enable-misched=false", "-x86-machine-combiner=false"):
        llvm.set_option("shoal", option)


@cache
def _machine(target: Target) -> Any:
    """The target machine that compiles. Threads can share it, since llvmlite runs one call into LLVM at a time."""
    return _new_machine(target)


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if host_targets()[0].lowering == "AVX2":
        _keep_source_order()
    relocation = "static" if target.triple.startswith("x86") else "default"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, reloc=relocation, jit=True
    )


@cache
def _definition(kernel: Kernel) -> str:
    """A digest of the file that defines a kernel, which may lie outside the package, as a benchmark's does."""
    return _digest(kernel.__module__, Path(inspect.getfile(kernel)).read_bytes())


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
