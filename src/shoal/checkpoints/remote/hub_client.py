"""Talks to the Hugging Face hub, and reads parts of files that are not downloaded yet.

A file on the hub is identified by the path that it has, or will have, in the cache.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shoal._errors import CheckpointError, ModelNotFoundError, first_line
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.tensor import FileTensor

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

PARALLEL_REQUESTS = 8  # for headers; a large model has hundreds of shards

_TIMEOUT_SECONDS = 30
_RETRIES, _RETRY_SECONDS = 5, 1.0  # in a row
_RATE_WINDOW_SECONDS = 300  # the hub's
_CACHED = re.compile(r"(^|/)models--(?P<repository>[^/]+)/snapshots/(?P<revision>[^/]+)/?(?P<file>.*)")

# The names of the files on the hub, for each snapshot folder that this process has resolved.
listings: dict[Path, list[str]] = {}


@dataclass(frozen=True, eq=False)
class HubTensor(FileTensor):
    """A tensor that is read from the hub for as long as its file is not downloaded.

    Building a model, to vet it before the download, reads a few tiny tensors such as rope_freqs.
    """

    def read(self, start: int, stop: int) -> Bytes:
        if self.path.exists() or not is_in_cache(self.path):
            return super().read(start, stop)
        width = blocks.row_bytes(self.format, self.columns)
        data = read_range(self.path, self.offset + start * width, self.offset + stop * width)
        if len(data) != (stop - start) * width:
            raise CheckpointError(f"the hub's {self.path.name} is cut off inside {self.name}; use another repository")
        return np.frombuffer(data, np.uint8).reshape(stop - start, width)


def client() -> Any:
    """huggingface_hub with its telemetry off. It is imported late, since local files don't need it."""
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def is_in_cache(path: Path) -> bool:
    """Whether a path is a snapshot folder in a hub cache, or lies at any depth inside one."""
    return _CACHED.search(path.as_posix()) is not None


def hub_location(path: Path) -> tuple[str, str, str]:
    """The repository, the revision and the file name of a path in a cache."""
    match = _CACHED.search(path.as_posix())
    assert match, path
    return match["repository"].replace("--", "/"), match["revision"], match["file"]


def snapshot_of(path: Path) -> Path:
    """The snapshot folder that holds a file in a cache."""
    return path.parents[hub_location(path)[2].count("/")]


def file_metadata(path: Path) -> Any:
    """A file's HfFileMetadata from the hub. Its size is never None."""
    repository, _, file = hub_location(path)
    with translate_errors(repository, file):
        metadata = with_retries(lambda: client().get_hf_file_metadata(_url(path), timeout=_TIMEOUT_SECONDS))
    if metadata.size is None:
        raise CheckpointError(f"the hub gave no size for {path.name}; check HF_ENDPOINT, or try again later")
    return metadata


def file_size(path: Path) -> int:
    return int(file_metadata(path).size)


def read_range(path: Path, start: int, stop: int) -> bytearray:
    """Bytes [start, stop) of a file on the hub, or fewer if it ends sooner. Nothing is written to the cache."""
    repository, _, file = hub_location(path)
    with translate_errors(repository, file):
        return with_retries(lambda: bytearray().join(stream_range(path, start, stop)))


def stream_range(path: Path, start: int, stop: int | None = None) -> Iterator[bytes]:
    """Stream bytes [start, stop) of a file on the hub, or to its end. The caller must use `translate_errors`."""
    with _range_response(path, start, stop) as response:
        position = start if response.status_code == 206 else 0  # a mirror may ignore Range
        for piece in response.iter_bytes():
            if wanted := piece[max(start - position, 0) : None if stop is None else stop - position]:
                yield wanted
            position += len(piece)
            if stop is not None and position > stop:
                break


def serves_ranges(path: Path) -> bool:
    with _range_response(path, 0, 1) as response:
        return bool(response.status_code == 206)


@contextmanager
def _range_response(path: Path, start: int, stop: int | None) -> Iterator[Any]:
    span = f"bytes={start}-{'' if stop is None else stop - 1}"
    headers = client().utils.build_hf_headers() | {"Range": span, "Accept-Encoding": "identity"}
    timeout = max(_TIMEOUT_SECONDS, client().constants.HF_HUB_DOWNLOAD_TIMEOUT)
    with client().get_session().stream("GET", _url(path), headers=headers, timeout=timeout) as response:
        client().hf_raise_for_status(response)
        yield response


def with_retries(request: Callable[[], _Result]) -> _Result:
    """Repeat a request that the hub answers with a passing error. With no network it fails at once."""
    failures = 0
    while True:
        try:
            return request()
        except client().errors.HfHubHTTPError as error:
            time.sleep(pause_after(error, failures := failures + 1))


def pause_after(error: Exception, failures: int) -> float:
    """The seconds to wait before the next try, which it logs. Raises the error if there should be none."""
    response = getattr(error, "response", None)
    status = 500 if response is None else response.status_code
    if failures > _RETRIES or not (status in (408, 429) or status >= 500):
        raise error
    if response is not None and status == 429 and (limit := client().utils.parse_ratelimit_headers(response.headers)):
        seconds = float(min(limit.reset_in_seconds, _RATE_WINDOW_SECONDS) + _RETRY_SECONDS)
        log.warning(
            "the hub has had too many requests from here, so waiting %.0f s; HF_TOKEN raises its limit", seconds
        )
        return seconds
    log.warning("a request to the hub failed (%s); trying again", first_line(error))
    return _RETRY_SECONDS * (failures - 1) ** 2


def _url(path: Path) -> str:
    repository, revision, file = hub_location(path)
    return str(client().hf_hub_url(repository, file, revision=revision))


@contextmanager
def translate_errors(repository: str, name: str) -> Iterator[None]:
    """Turn the errors of huggingface_hub and its HTTP client into Shoal's one-line errors."""
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    # A failed Xet transfer raises RuntimeError.
    except (httpx2.HTTPError, OSError, RuntimeError) as raised:
        # When `hf_hub_download` can't ask the hub about a file, it reports a cache miss with the real error as cause.
        error = (raised.__cause__ or raised) if isinstance(raised, errors.LocalEntryNotFoundError) else raised
        if isinstance(error, errors.OfflineModeIsEnabled):
            raise ModelNotFoundError(
                f"{name} is not downloaded and HF_HUB_OFFLINE is set; unset it to download"
            ) from None
        if not isinstance(error, errors.HfHubHTTPError):
            raise CheckpointError(f"can't download {name} ({first_line(error)}); try again") from None
        if isinstance(error, errors.RemoteEntryNotFoundError):
            raise CheckpointError(f"{repository} lacks {name}, a part of its model; use another repository") from None
        if error.response.status_code in (401, 403, 404):
            raise ModelNotFoundError(
                f"{repository} is neither a local path nor a repository that the hub lets you read; "
                "check the name, and set HF_TOKEN if it is private or gated"
            ) from None
        raise CheckpointError(f"the hub failed to send {name} ({first_line(error)}); try again later") from None
