"""Errors, in the shape that each dialect's clients read."""

import errno
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from shoal._errors import (
    BusyError,
    CheckpointError,
    ContextError,
    DiskError,
    ModelNotFoundError,
    NotFoundError,
    OutOfMemoryError,
    RequestError,
    ShoalError,
    UnavailableError,
)
from shoal.api.streaming import JsonResponse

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
_STATUSES = (
    (RequestError, 400),
    (ModelNotFoundError, 404),
    (NotFoundError, 404),
    (CheckpointError, 400),
    (BusyError, 429),
    (OutOfMemoryError, 503),
    (UnavailableError, 503),
    (DiskError, 507),
)


@dataclass
class ApiError(Exception):
    """An error with its HTTP status. The request's path decides which dialect's body it gets."""

    status: int
    message: str
    param: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    def body(self, path: str) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = self.message.encode(errors="replace").decode()
        if path.startswith("/api/"):
            return {"error": message}
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": message}}
        return {"error": {"code": self.status, "message": message, "type": kind, "param": self.param, **self.extra}}

    def response(self, path: str) -> Response:
        retry = {"Retry-After": "1"} if self.status in (429, 503) else {}
        return JsonResponse(self.body(path), self.status, retry | self.headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return invalid_request(error)
    if isinstance(error, HTTPException):
        return ApiError(
            error.status_code, f"{error.detail}; /openapi.json lists the routes", headers=dict(error.headers or {})
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ApiError(507, "the server's disk is full; delete some files, or free space there, and send this again")
    if not isinstance(error, ShoalError):
        return ApiError(500, "the server failed; its log says why")
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    param = error.setting if isinstance(error, RequestError) else "model" if isinstance(error, CheckpointError) else None
    if isinstance(error, ContextError):
        sizes = {"type": "exceed_context_size_error", "n_prompt_tokens": error.prompt_tokens, "n_ctx": error.ctx_size}
        # Coding agents compact their history when they read Anthropic's wording.
        too_long = f"prompt is too long: {error.prompt_tokens} tokens > {error.ctx_size - 1} maximum"
        return ApiError(status, f"{too_long}. The {error}", param, sizes)
    return ApiError(status, str(error), param)


def invalid_request(error: RequestValidationError) -> ApiError:
    # A union reports an error for each branch. The deepest one is the most specific.
    problem = max(error.errors()[:32], key=lambda problem: len(problem["loc"]))
    # Pydantic puts branch names such as `str` or `list[Message]` in the location. They are not field names.
    parts = [p for p in problem["loc"][1:] if isinstance(p, int) or _is_field(p)]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")[:200]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return ApiError(400, str(cause), ".".join(filter(None, (name, cause.setting))))
    message = "is required" if problem["type"] == "missing" else f"is invalid: {problem['msg'][:300]}"
    return ApiError(400, f"{name or 'the body'} {message}", name or None)


def _is_field(name: str) -> bool:
    return "[" not in name and not name[:1].isupper() and name not in ("str", "int", "float", "bool")
