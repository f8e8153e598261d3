"""Identifies the code that generates kernels and graphs, so that a cache never serves another version's output."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_PACKAGE = Path(__file__).parents[1]
# These compile kernels, supply constants, and read and convert the weights that a graph holds.
_DEPENDENCIES = "llvmlite", "numpy", "gguf", "safetensors", "xxhash"


@cache
def source_digest(*compilers: str) -> str:
    """Changes with any module of Shoal, and with the version of a package in `compilers` or `_DEPENDENCIES`.

    It covers the whole package, because generated code takes helpers and constants from several sub-packages.
    """
    digests = sorted(xxh3_128_digest(path.read_bytes()) for path in _PACKAGE.rglob("*.py"))
    return " ".join([xxh3_128_hexdigest(b"".join(digests)), *map(version, (*compilers, *_DEPENDENCIES))])
