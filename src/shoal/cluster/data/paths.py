"""Lets the head's paths travel to a node with another operating system, and back."""

import copyreg
import os
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath


def make_paths_portable() -> None:
    """For this whole process. A `PosixPath` can't otherwise be unpickled on Windows, or a `WindowsPath` elsewhere."""
    for kind in PosixPath, PurePosixPath, WindowsPath, PureWindowsPath:
        copyreg.pickle(kind, lambda path: (_arrived, (str(path), isinstance(path, PureWindowsPath))))


def _arrived(text: str, is_windows: bool) -> PurePath:
    """A node uses the head's paths only as names, so it needn't be able to open them."""
    if is_windows == (os.name == "nt"):
        return Path(text)
    return PureWindowsPath(text) if is_windows else PurePosixPath(text)
