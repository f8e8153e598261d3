"""Identifies the code that generates kernels and graphs, so that a cache never serves another version's output."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from shoal.checkpoints.checkpoint import files_digest

_PACKAGE = Path(__file__).parents[1]
# These supply constants, and read and convert the weights that a graph holds.
_DEPENDENCIES = "numpy", "gguf", "safetensors"


@cache
def source_digest(compiler: str) -> str:
    """Changes with any file of Shoal, and with the version of the package `compiler` or of one in `_DEPENDENCIES`.

    It covers the whole package, because generated code takes helpers and constants from several sub-packages.
    """
    files = sorted(path for path in _PACKAGE.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return " ".join([files_digest(files), *map(version, (compiler, *_DEPENDENCIES))])
