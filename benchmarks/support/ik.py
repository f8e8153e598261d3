"""ik_llama.cpp's bare forward pass, through its llama-batched-bench. docs/performance.md says how to build that."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class IkLlamaCpp:
    program: Path
    path: Path
    threads: int
    repack: bool

    def measure(self, pp: int, tg: int, pl: int) -> dict[str, float]:
        context = -(-pl * (pp + tg) // 256) * 256
        flags = {"-m": self.path, "-t": self.threads, "-c": context, "-npp": pp, "-ntg": tg, "-npl": pl}
        command = [
            self.program,
            *(str(part) for flag in flags.items() for part in flag),
            "-rtr" if self.repack else "--no-mmap",
        ]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        table = [line.split("|")[1:-1] for line in done.stdout.splitlines() if line.startswith("|")]
        if done.returncode or len(table) < 3:
            raise SystemExit(f"{self.program} failed:\n{done.stdout[-2000:]}")
        row = {name.strip(): float(cell) for name, cell in zip(table[0], table[-1], strict=True)}
        return {"speed_pp": row["S_PP t/s"], "speed_tg": row["S_TG t/s"]}
