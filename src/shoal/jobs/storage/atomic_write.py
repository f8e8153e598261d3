"""Replaces a file atomically."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success. Nobody else may write `path` meanwhile."""
    partial = path.with_name(f".{path.name}.shoal-partial")
    try:
        with partial.open("w+b") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> Path:
    """Windows refuses while anyone has the file open, as another thread or a virus scanner may for a moment."""
    for _ in range(100 * (sys.platform == "win32")):
        with suppress(PermissionError):
            return partial.replace(path)
        time.sleep(0.02)
    return partial.replace(path)
