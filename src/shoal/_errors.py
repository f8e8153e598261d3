"""The errors that Shoal raises on purpose. Each message is one line that names the cause and the fix.

A message or a log line mentions a setting as Python spells it, in backticks: "raise `ctx_size`", or
"use `backend='cpu'`". Each other interface passes the text through `spell_settings` with its own names, so the command
line shows "--ctx-size" and "--backend cpu".
"""

import re
from collections.abc import Callable

# Takes a setting's name, and its value if the message gives one. Returns None for a name that it doesn't know.
Spelling = Callable[[str, str | None], str | None]

_MENTION = re.compile(r"`(\w+)(?:='?([\w.:-]+)'?)?`")


class ShoalError(Exception):
    """The base of every error that Shoal raises on purpose.

    `code` is a stable name for the kind of error. `setting` names the option, argument or request field at fault.
    """

    code = "error"

    def __init__(self, message: str, setting: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.setting, self.code = setting, code or self.code


class CheckpointError(ShoalError):
    """A model's files can't be read or run."""

    code = "invalid_model"


class ModelNotFoundError(CheckpointError):
    """No model has that name."""

    code = "model_not_found"


class NotFoundError(ShoalError):
    """Nothing that is stored has that id."""

    code = "not_found"


class OutOfMemoryError(ShoalError):
    """A model doesn't fit in the memory that is free."""

    code = "out_of_memory"


class RequestError(ShoalError, ValueError):
    """The caller asked for something that can't be done."""

    code = "invalid_request"


class ContextError(RequestError):
    """A prompt fills the context, so no token can be generated."""

    code = "context_length_exceeded"

    def __init__(self, prompt_tokens: int, ctx_size: int, *, is_estimate: bool = False) -> None:
        about = "about " if is_estimate else ""
        super().__init__(
            f"prompt has {about}{prompt_tokens:,} tokens but `ctx_size` is {ctx_size:,}, "
            "which must also hold the answer; shorten it or raise `ctx_size`",
            "prompt",
        )
        self.prompt_tokens = prompt_tokens
        self.ctx_size = ctx_size


class BusyError(ShoalError):
    """A queue is full, or an API key has reached a limit. The same request may succeed after `retry_seconds`."""

    code = "busy"

    def __init__(self, message: str, retry_seconds: int = 1) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class UnavailableError(ShoalError):
    """A loaded model can't run until a cluster's node comes back."""

    code = "unavailable"


class DiskError(ShoalError):
    """Something can't be stored, as on a full disk."""

    code = "disk_error"


class ClusterError(ShoalError):
    """A cluster can't be started or joined."""

    code = "cluster_error"


def spell_settings(text: str, spelling: Spelling) -> str:
    """Rewrite the settings that a message mentions, as one interface names them."""
    return _MENTION.sub(lambda mention: spelling(mention[1], mention[2]) or mention[0], text)


def first_line(error: BaseException | str) -> str:
    """Another library's error message, shortened to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
