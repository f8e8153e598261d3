"""shoal doctor"""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any

import psutil

from shoal import _host
from shoal._errors import RequestError, ShoalError
from shoal._host import format_bytes
from shoal.backends import select
from shoal.backends.cpu import NUMERICS_VERSION, recorded_bits
from shoal.backends.cpu.bandwidth import memory_bandwidth
from shoal.cli import print_json
from shoal.cli.flags import Flags, JsonFlag, with_option_flags
from shoal.cli.logs import with_flags
from shoal.jit.target import host_targets
from shoal.options import ComputeOptions

_MIN_MEASURED, _MAX_MEASURED = 128 << 20, 1 << 30  # bytes


@with_option_flags
def doctor(options: Annotated[ComputeOptions, Flags(["threads"])], as_json: JsonFlag = False) -> None:
    """Describe this machine, and check that it computes the same bits as every other. It needs no model."""
    report: dict[str, Any] = {}
    for label, line, values in _findings(options.threads or _host.usable_cores()):
        report |= values
        if not as_json:
            print(f"{label:<19}{line}", flush=True)
    if as_json:
        print_json(report)
    if report["same_bits"] is False:
        raise ShoalError(
            "this machine's answers would differ from other machines', and may be wrong; "
            "keep it out of clusters, and report this output"
        )


def _findings(threads: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's label, its line, and its values for JSON."""
    target, free, total = host_targets()[0], _host.free_memory(), psutil.virtual_memory().total
    own = {"version": version("shoal"), "python": platform.python_version(), "system": platform.platform(terse=True)}
    yield "Shoal", "{version}, on Python {python} and {system}".format(**own), own
    processor = f"{_host.processor_name()} ({target.cpu}, {platform.machine()})"
    yield "Processor", processor, {"processor": processor}
    yield "Kernels", target.lowering, {"kernels": target.lowering}
    yield "Threads", f"{threads}, of {psutil.cpu_count()} logical processors", {"threads": threads}
    yield "Memory", f"{format_bytes(free)} free, of {format_bytes(total)}", {"free_memory": free, "memory": total}
    size = min(free // 2, _MAX_MEASURED)
    rate = memory_bandwidth(threads, size) if size >= _MIN_MEASURED else None
    line = f"{format_bytes(rate)}/s" if rate else "not measured, since too little memory is free"
    yield "Bandwidth", line, {"memory_bandwidth": rate}
    backends = {}
    for name in select.BACKENDS:
        backends[name] = _availability(ComputeOptions(backend=name))
        yield f"Back end {name}", backends[name], {"backends": backends}
    if not target.fused:
        yield "Same bits", "not promised, since this processor has no fused multiply-add", {"same_bits": None}
        return
    matches = {
        name: recorded_bits.computed_bits(name, target, threads) == bits
        for name, bits in recorded_bits.RECORDED.items()
    }
    results = ", ".join(f"{name} {'matches' if is_same else 'DIFFERS'}" for name, is_same in matches.items())
    values = {"same_bits": all(matches.values()), "numerics_version": NUMERICS_VERSION}
    yield "Same bits", f"{results} (numerics version {NUMERICS_VERSION})", values


def _availability(options: ComputeOptions) -> str:
    try:
        return with_flags(select.choose(options).describe())
    except RequestError as error:
        return with_flags(str(error))
