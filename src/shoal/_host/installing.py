"""The command that adds one of Shoal's extras to this installation, however that was made."""

import shlex
import subprocess
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path


def install_command(extra: str) -> str:
    """It names the extra's own packages, so it needs neither a checkout nor Shoal's address."""
    from packaging.requirements import Requirement  # only an error needs it

    wanted = (each for each in map(Requirement, requires("shoal") or ()) if each.marker)
    packages = [
        f"{each.name}{f'[{names}]' if (names := ','.join(each.extras)) else ''}{each.specifier}"
        for each in wanted
        if each.marker and each.marker.evaluate({"extra": extra})
    ]
    if Path(sys.prefix, "pipx_metadata.json").exists():
        words = ["pipx", "inject", Path(sys.prefix).name]
    elif find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install"]
    else:
        words = ["uv", "pip", "install", "--python", sys.executable]
    if sys.platform == "win32":
        return " ".join([subprocess.list2cmdline(words), *(f'"{each}"' for each in packages)])
    return shlex.join([*words, *packages])
