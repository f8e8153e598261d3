"""Runs one call of compiled code on a processor that Bochs emulates, with no operating system.

The guest gets a copy of this process's anonymous memory, at the same addresses. What it changes is copied back.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

PAGE, BOCHS_BLOCK, MIB = 4096, 128 << 10, 1 << 20
# Physical addresses. The first 2 MiB are mapped to themselves, and all of memory again at PHYSICAL.
HEADER, STACK_TOP, ROOT_TABLE, OUTBOX, MEMORY = MIB, 2 * MIB, 2 * MIB, 1792 * MIB, 2048 * MIB
PHYSICAL = 0xFFFF_8000_0000_0000
WRITABLE, HUGE = 3, 0x80

CONFIG = """
romimage: file=rom
vgaromimage: file={root}/usr/share/vgabios/vgabios.bin
optramimage1: file=ram, address={HEADER}
memory: guest=2048, host=2048
cpu: model={cpu}, reset_on_triple_fault=0
pci: enabled=0
display_library: term
sound: driver=dummy
speaker: enabled=0
magic_break: enabled=1
panic: action=fatal
"""


def call(root, cpu, function, argument):
    """function(argument) on Bochs's model `cpu`. `root` holds Debian's packages, unpacked."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pages, copies = _write_memory(folder / "ram", function, argument)
        symbols = [f"--defsym={symbol}={globals()[symbol]}" for symbol in ("HEADER", "STACK_TOP", "ROOT_TABLE")]
        subprocess.run(["as", *symbols, "-o", "rom.o", Path(__file__).with_name("rom.s")], cwd=folder, check=True)
        subprocess.run(["objcopy", "-O", "binary", "-j", ".text", "rom.o", "rom"], cwd=folder, check=True)
        (folder / "config").write_text(CONFIG.format(root=root, cpu=cpu, HEADER=HEADER))
        # Bochs reads the image into consecutive blocks of its own memory, which it assigns in the order of first use.
        commands = [f"xp /1bx {at}" for at in range(HEADER, HEADER + (folder / "ram").stat().st_size, BOCHS_BLOCK)]
        (folder / "commands").write_text("\n".join([*commands, "continue", 'writemem "written" rsi rdi', "quit\n"]))
        libraries = root / "usr/lib/x86_64-linux-gnu"
        bochs = [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{libraries}/pulseaudio"]
        bochs += [root / "usr/bin/bochs-bin", "-q", "-dbg", "-f", "config", "-rc", "commands"]
        environment = {"LTDL_LIBRARY_PATH": str(libraries / "bochs/plugins"), "TERM": "vt100"}
        done = subprocess.run(bochs, cwd=folder, env=environment, input=b"", capture_output=True, timeout=120)
        assert (folder / "written").exists(), (done.stdout[-2000:] + done.stderr[-4000:]).decode(errors="replace")

        ram = np.memmap(folder / "ram", np.uint8, "r")
        for at, after in np.fromfile(folder / "written", [("at", "<i8"), ("bytes", "u1", PAGE)]):
            index = (at - copies) // PAGE
            before = ram[at - HEADER :][:PAGE] if at - HEADER < len(ram) else 0
            here = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE).from_address(int(pages[index]) * PAGE))
            np.copyto(here, after, where=after != before)


def _anonymous_pages():
    """The numbers of the pages that hold data, and of those never touched."""
    pages, entries = [], []
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for span, access, _, _, _, *path in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
            if access[0] == "r" and path in ([], ["[heap]"]):
                first, last = (int(address, 16) // PAGE for address in span.split("-"))
                pages.append(np.arange(first, last))
                entries.append(np.frombuffer(os.pread(pagemap.fileno(), 8 * (last - first), 8 * first), np.uint64))
    pages, touched = np.concatenate(pages), np.concatenate(entries) >> 62 != 0  # present or swapped
    return pages[touched], pages[~touched]


def _page_tables(pages):
    """Tables that map `pages` to consecutive physical ones after the tables. The last level's come last."""
    levels = [np.union1d([0] * (shift > 9), pages >> shift).astype(int) for shift in (36, 27, 18, 9)]
    sizes = [0, len(levels[0]) + 1, *map(len, levels[1:])]  # after the root, a table for PHYSICAL
    starts = np.cumsum(sizes)
    tables = np.zeros((starts[-1], 512), np.uint64)
    for parents, children, start, below in zip(levels, [*levels[1:], pages], starts, starts[1:], strict=False):
        targets = ROOT_TABLE + (below + np.arange(len(children))) * PAGE
        tables[start + np.searchsorted(parents, children >> 9), children & 511] = targets | WRITABLE
    tables[starts[2], 0] = HUGE | WRITABLE
    tables[0, 256] = ROOT_TABLE + PAGE | WRITABLE
    tables[1, : MEMORY >> 30] = np.arange(0, MEMORY, 1 << 30) | HUGE | WRITABLE
    return tables, ROOT_TABLE + starts[3] * PAGE


def _write_memory(path, function, argument):
    """Returns the pages in their physical order, and the first one's physical address."""
    touched, untouched = _anonymous_pages()
    pages = np.concatenate([touched, untouched])
    tables, last_level = _page_tables(pages)
    copies = ROOT_TABLE + tables.nbytes
    assert copies + len(pages) * PAGE <= OUTBOX, "this process has more memory than the guest"
    header = [function, argument, PHYSICAL + int(last_level), PHYSICAL + copies, PHYSICAL + OUTBOX, PHYSICAL]
    with path.open("wb") as ram, Path("/proc/self/mem").open("rb", buffering=0) as own:
        ram.write(np.array(header, np.uint64).tobytes().ljust(ROOT_TABLE - HEADER, b"\0") + tables.tobytes())
        for run in np.split(touched, np.flatnonzero(np.diff(touched) != 1) + 1):
            # What was freed since the pages were listed can't be read, and no kernel needs it.
            for first in run[::256].tolist():
                size = min(256, int(run[-1]) + 1 - first) * PAGE
                try:
                    ram.write(os.pread(own.fileno(), size, first * PAGE).ljust(size, b"\0"))
                except OSError:
                    ram.write(bytes(size))
    return pages, copies
