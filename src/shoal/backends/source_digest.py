"""Identifies the code that generates kernels and graphs, so that no cache serves what other code generated."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from shoal.checkpoints.fingerprint import digest

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    "numpy",
    "gguf",
    "safetensors",
)  # they supply constants, and read and convert the weights that a graph holds


@cache
def source_digest(compiler: str) -> str:
    """Changes with any file of Shoal, and with the version of the library `compiler` or of one in `_LIBRARIES`.

    It covers the whole package, because generated code takes helpers and constants from several sub-packages.
    """
    files = sorted(path for path in _PACKAGE.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return " ".join([digest(files), *map(version, (compiler, *_LIBRARIES))])
