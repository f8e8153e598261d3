"""`shoal serve` in a process of its own, on loopback, with a temporary SHOAL_HOME."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

HTTP = httpx.Client(timeout=900, trust_env=False)  # making one takes longer than a short request


@dataclass
class ServerProcess:
    url: str
    process: psutil.Process
    log: Path

    def faults(self) -> list[str]:
        """The errors and 5xx answers in its log."""
        return re.findall(r"^(?:\S+ )?(?:error:|Traceback|\w+ /\S* 5\d\d ).*", self.log.read_text(), re.MULTILINE)


@contextmanager
def serve(*arguments: object, home: Path | None = None) -> Iterator[ServerProcess]:
    """A `home` of the caller's outlives the server."""
    command = [sys.executable, "-m", "shoal", "serve", *map(str, arguments), "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as temporary,
        (log := Path(temporary, "log")).open("w") as file,
        subprocess.Popen(command, stderr=file, env=os.environ | {"SHOAL_HOME": str(home or temporary)}) as process,
    ):
        try:
            while not (url := re.search(r"serving on (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            yield ServerProcess(url[1], psutil.Process(process.pid), log)
        finally:
            process.terminate()
