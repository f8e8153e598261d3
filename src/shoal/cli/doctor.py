"""shoal doctor"""

import platform
from importlib.metadata import version
from typing import Annotated

import psutil

from shoal import _host
from shoal._errors import RequestError, ShoalError
from shoal._host import format_bytes
from shoal.backends import select
from shoal.backends.cpu import NUMERICS_VERSION, recorded_bits
from shoal.backends.cpu.bandwidth import memory_bandwidth
from shoal.cli.flags import Flags, with_option_flags
from shoal.cli.logs import with_flags
from shoal.jit.target import host_targets
from shoal.options import ComputeOptions

_MIN_MEASURED, _MAX_MEASURED = 128 << 20, 1 << 30  # bytes


@with_option_flags
def doctor(options: Annotated[ComputeOptions, Flags(["threads"])]) -> None:
    """Describe this machine, and check that it computes the same bits as every other. It needs no model."""
    target, free, threads = host_targets()[0], _host.free_memory(), options.threads or _host.usable_cores()
    _say("Shoal", f"{version('shoal')}, on Python {platform.python_version()} and {platform.platform(terse=True)}")
    _say("Processor", f"{_host.processor_name()} ({target.cpu}, {platform.machine()})")
    _say("Kernels", target.lowering)
    _say("Threads", f"{threads}, of {psutil.cpu_count()} logical processors")
    _say("Memory", f"{format_bytes(free)} free, of {format_bytes(psutil.virtual_memory().total)}")
    if (size := min(free // 2, _MAX_MEASURED)) < _MIN_MEASURED:
        _say("Bandwidth", "not measured, since too little memory is free")
    else:
        _say("Bandwidth", f"{format_bytes(memory_bandwidth(threads, size))}/s")
    for name in select.BACKENDS:
        _say(f"Back end {name}", _availability(ComputeOptions(backend=name)))
    if not target.fused:
        _say("Same bits", "not promised, since this processor has no fused multiply-add")
        return
    found = {name: recorded_bits.computed_bits(name, target, threads) for name in recorded_bits.RECORDED}
    wrong = [name for name, digest in found.items() if digest != recorded_bits.RECORDED[name]]
    results = ", ".join(f"{name} {'DIFFERS' if name in wrong else 'matches'}" for name in found)
    _say("Same bits", f"{results} (numerics version {NUMERICS_VERSION})")
    if wrong:
        raise ShoalError(
            "this machine's answers would differ from other machines', and may be wrong; "
            "keep it out of clusters, and report this output"
        )


def _availability(options: ComputeOptions) -> str:
    try:
        return with_flags(select.choose(options).describe())
    except RequestError as error:
        return with_flags(str(error))


def _say(label: str, value: str) -> None:
    print(f"{label:<19}{value}", flush=True)
