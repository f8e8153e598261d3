"""The programs of llama.cpp and ik_llama.cpp. docs/performance.md says how to build them."""

import argparse
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.support.server import HTTP


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path  # the folder
    settings: Sequence[Sequence[str]]  # each is the fastest for some work
    shared_cache: Sequence[str] = ()  # the flags that let sequences share a prefix

    def measure(
        self, path: Path, threads: int, setting: Sequence[str], pp: int, tg: int, pl: int, shared: bool
    ) -> dict[str, float]:
        """A bare forward pass with no sampling, through llama-batched-bench."""
        context = -(-((1 if shared else pl) * pp + pl * tg + 1) // (256 * pl)) * 256 * pl
        flags = ["-m", path, "-t", threads, "-c", context, "-npp", pp, "-ntg", tg, "-npl", pl, *setting]
        command = [self.programs / "llama-batched-bench", *map(str, flags), *["-pps", *self.shared_cache] * shared]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        table = [line.split("|")[1:-1] for line in done.stdout.splitlines() if line.startswith("|")]
        if done.returncode or len(table) < 3:
            raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}")
        row = {name.strip(): float(cell) for name, cell in zip(table[0], table[-1], strict=True)}
        return {"speed_pp": row["S_PP t/s"], "speed_tg": row["S_TG t/s"]}

    @contextmanager
    def serve(self, *flags: object) -> Iterator[str]:
        """The address of a llama-server on loopback."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [self.programs / "llama-server", "--host", "127.0.0.1", *map(str, ["--port", port, *flags])]
        with (
            tempfile.TemporaryDirectory() as folder,  # ik_llama.cpp writes a log where it runs
            (log := Path(folder, "log")).open("w") as file,
            subprocess.Popen(command, stdout=file, stderr=file, cwd=folder) as process,
        ):
            try:
                while process.poll() is None:
                    with suppress(httpx.TransportError):
                        if HTTP.get(f"http://127.0.0.1:{port}/health").is_success:
                            break
                    time.sleep(0.02)
                else:
                    raise SystemExit(f"{command[0]} failed:\n{log.read_text(errors='replace')[-2000:]}")
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    for flag, name in (("--llama", "llama.cpp"), ("--ik", "ik_llama.cpp")):
        parser.add_argument(flag, type=Path, metavar="FOLDER", help=f"the build/bin of {name}")


def chosen_peers(options: argparse.Namespace) -> list[Peer]:
    peers = []
    if options.llama:
        peers.append(Peer("llama.cpp", options.llama.resolve(), [["-fa", "on"], ["-fa", "off"]], ["--kv-unified"]))
    if options.ik:
        peers.append(Peer("ik_llama.cpp", options.ik.resolve(), [["--no-mmap"], ["--run-time-repack"]]))
    return peers
