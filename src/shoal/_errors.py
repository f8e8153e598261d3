"""The errors that Shoal raises on purpose. Each message is one line that names the cause and the fix."""


class ShoalError(Exception):
    """The base of every error that Shoal raises on purpose."""


class CheckpointError(ShoalError):
    """A model can't be read or run."""


class ModelNotFoundError(CheckpointError):
    """No model has that name."""


class NotFoundError(ShoalError):
    """No stored file or batch has that id."""


class OutOfMemoryError(ShoalError):
    """A model doesn't fit in the memory that is free."""


class RequestError(ShoalError, ValueError):
    """The caller asked for something that can't be done. `field` names the argument at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextError(RequestError):
    """A prompt fills the context, so no token can be generated."""

    def __init__(self, prompt_tokens: int, ctx_size: int, *, is_estimate: bool = False) -> None:
        super().__init__(
            f"prompt has {'about ' * is_estimate}{prompt_tokens:,} tokens but --ctx-size is {ctx_size:,}, "
            "which must also hold the answer; shorten it or raise --ctx-size",
            "prompt",
        )
        self.prompt_tokens = prompt_tokens
        self.ctx_size = ctx_size


class BusyError(ShoalError):
    """The queue is full; the same request may succeed later."""


class UnavailableError(ShoalError):
    """A loaded model can't run until a machine comes back."""


class DiskError(ShoalError):
    """Something can't be stored, as on a full disk."""


class ClusterError(ShoalError):
    """A cluster can't be started or joined."""


def first_line(error: BaseException | str) -> str:
    """A library's message, cut to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
