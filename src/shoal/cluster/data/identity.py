"""Ties a deployment to the weight files that it started with."""

from dataclasses import dataclass
from pathlib import Path

from shoal._errors import CheckpointError


class WeightsChangedError(CheckpointError):
    """A file is no longer the one that its model was opened from."""


@dataclass(frozen=True)
class FileIdentity:
    path: Path
    size: int
    modified: int  # nanoseconds
    inode: int  # differs in a replacement that has kept the size and the time

    @staticmethod
    def of(path: Path) -> "FileIdentity":
        try:
            status = path.stat()
        except OSError as error:
            raise _changed(path, f"can't be read ({error.strerror})") from None
        return FileIdentity(path, status.st_size, status.st_mtime_ns, status.st_ino)

    def check(self) -> None:
        """On the head, where the file is."""
        if FileIdentity.of(self.path) != self:
            raise _changed(self.path, "has changed")


def _changed(path: Path, how: str) -> WeightsChangedError:
    return WeightsChangedError(
        f"{path} {how} since the model was loaded; move the original back, or unload the model and load it again"
    )
