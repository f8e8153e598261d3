"""Errors as API clients read them: a status, and a body in each dialect's shape."""

import errno
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shoal._errors import (
    BusyError,
    CheckpointError,
    ContextError,
    ModelNotFoundError,
    NotFoundError,
    RequestError,
    ShoalError,
    Spelling,
    spell_settings,
)
from shoal.options import SERVER_FLAGS

CLIENT_CLOSED_REQUEST = 499

_STATUSES = {  # by the error's code; any other `RequestError` is a 400, and all else a 500
    "invalid_model": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "too_large": 413,
    "busy": 429,
    "cancelled": CLIENT_CLOSED_REQUEST,
    "out_of_memory": 503,
    "unavailable": 503,
    "disk_error": 507,
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
    507: "server_error",
}

_ANTHROPIC_TYPES = {500: "api_error", 503: "overloaded_error", 507: "api_error"}
# An error's `code` is a name on OpenAI's routes, with or without /v1, and the status on llama-server's own.
_OPENAI_PATHS = ("/v1/", "/chat/", "/responses", "/decisions", "/models")


@dataclass(frozen=True)
class ErrorReply:
    status: int
    message: str
    param: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    retry_seconds: int = 1  # for a 429 or a 503
    code: str | None = None  # that of the `ShoalError`

    def body(self, path: str) -> dict[str, Any]:
        """The endpoint's path decides which dialect's shape it gets."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = self.message.encode(errors="replace").decode()
        if path.startswith("/api/"):
            return {"error": message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": message}}
        code = self.code if path.startswith(_OPENAI_PATHS) else self.status
        return {"error": {"code": code, "message": message, "type": kind, "param": self.param, **self.extra}}


def error_reply(error: Exception, spelling: Spelling = SERVER_FLAGS) -> ErrorReply:
    """An error that Shoal didn't raise on purpose may hold anything, so its message stays in the server's log."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ErrorReply(507, "the server's disk is full; delete some files, or free space there, and send this again")
    if not isinstance(error, ShoalError):
        return ErrorReply(500, "the server failed; its log says why")
    status = _STATUSES.get(error.code, 400 if isinstance(error, RequestError) else 500)
    reply = ErrorReply(status, spell_settings(str(error), spelling), code=error.code)
    if isinstance(error, ContextError):
        sizes = {"type": "exceed_context_size_error", "n_prompt_tokens": error.prompt_tokens, "n_ctx": error.ctx_size}
        # Coding agents compact their history when they read Anthropic's wording.
        too_long = f"prompt is too long: {error.prompt_tokens} tokens > {error.ctx_size - 1} maximum"
        return replace(reply, message=f"{too_long}. The {reply.message}", param=error.setting, extra=sizes)
    if isinstance(error, BusyError):
        return replace(reply, retry_seconds=error.retry_seconds)
    if isinstance(error, CheckpointError):
        return replace(reply, param="model")
    return replace(reply, param=error.setting if isinstance(error, RequestError) else None)


def logged_cause(error: Exception) -> dict[str, str]:
    """A message about what the client sent may quote it, so such an error gives only its code and the field."""
    if not isinstance(error, ShoalError):
        return {"error": type(error).__name__}
    if isinstance(error, RequestError | NotFoundError | ModelNotFoundError) and not isinstance(error, ContextError):
        field = re.match(r"\w+", error.setting or "")  # what follows may be a name that the client chose
        return {"error": error.code} | ({"field": field[0]} if field else {})
    return {"error": error.code, "cause": str(error)}


def invalid_fields(problems: Sequence[Mapping[str, Any]]) -> RequestError:
    """The most specific of the problems that pydantic found, as one error."""
    # A union reports a problem for each of its branches. The deepest one is the most specific.
    problem = max(problems[:32], key=lambda problem: len(problem["loc"]))
    # Pydantic puts branch names such as `str` or `list[Message]` in the location. They are not field names.
    parts = [part for part in problem["loc"] if isinstance(part, int) or _is_field(part)]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")[:200]
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return RequestError(str(cause), ".".join(filter(None, (name, cause.setting))))
    message = "is required" if problem["type"] == "missing" else f"is invalid: {problem['msg'][:300]}"
    return RequestError(f"{name or 'the body'} {message}", name or None)


def _is_field(name: str) -> bool:
    return "[" not in name and not name[:1].isupper() and name not in ("str", "int", "float", "bool")
