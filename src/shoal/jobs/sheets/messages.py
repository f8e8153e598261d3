"""A job's errors name flags and paths. These give them in the page's words."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal._errors import DiskError, RequestError
from shoal.jobs.formats.rows import JobError

_PAGE_WORDS = {
    "--template": "the prompt",
    "--choices": "the list of labels",
    "--sheet": "the sheet",
    "with commas between them, as in yes,no": "on separate lines",
    "add --retry-failed to change it for the failed and cut-off rows, ": "",
    "add --restart": "start again",
    "xlsx, CSV or JSONL": "CSV or xlsx",
}
_COMMAND_WORDS = re.compile("|".join(map(re.escape, _PAGE_WORDS)))


def reworded(error: Exception, path: Path, name: str) -> str:
    """`name` is what the user calls the file at `path`."""
    message = _COMMAND_WORDS.sub(lambda match: _PAGE_WORDS[match[0]], str(error))
    return message.replace(str(path), name).replace(f"{path.parent}{os.sep}", "")


@contextmanager
def as_request_errors(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except DiskError:
        raise
    except (JobError, RequestError) as error:
        raise RequestError(reworded(error, path, name)) from None
