"""Reads requests' JSON within limits, since parsing holds the GIL and its result can be 30 times the body's size."""

import asyncio
import threading
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from shoal._errors import BusyError, RequestError, first_line
from shoal.service.errors import invalid_fields
from shoal.text.chat.conversation import MAX_MESSAGES

T = TypeVar("T")
BodyType = TypeVar("BodyType", bound=BaseModel)

MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 1 << 21
MAX_STRUCTURES = 1 << 18  # objects, their fields, and lists
BUDGET_BYTES = 384 << 20

_SMALL_BYTES = 1 << 20  # a body that takes less memory than this is never refused or queued
_VALUE_BYTES, _STRUCTURE_BYTES = 64, 320  # about what each takes once it is parsed and validated
_SCAN_BYTES = 1 << 20
_INLINE_PARSE_BYTES = 64 << 10  # a larger body is parsed on a worker thread
_WORKERS = 64  # enough that a few slow requests, as with pictures to fetch, hold up no others


class BodyBudget:
    """The memory that one key's large requests hold, and the threads that parse and tokenise its requests."""

    def __init__(self) -> None:
        self.held = 0
        self.lock = threading.Lock()
        self.workers = ThreadPoolExecutor(_WORKERS, "shoal-prepare")
        self.large_worker = ThreadPoolExecutor(1, "shoal-large")


class BodyShare:
    """One request's part of the budget."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self._held = budget, 0

    def resize(self, size: int) -> None:
        size = min(size, BUDGET_BYTES) if size > _SMALL_BYTES else 0
        with self._budget.lock:
            if self._budget.held - self._held + size > BUDGET_BYTES:
                raise BusyError("the server holds as many large requests of yours as it can; try again in a moment")
            self._budget.held += size - self._held
            self._held = size

    async def run(self, work: Callable[[], T]) -> T:
        """Do slow work on a worker thread. Rendering and tokenising copy a body's text, so large ones take turns."""
        executor = self._budget.large_worker if self._held else self._budget.workers
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def read(self, data: bytearray, body_type: type[BodyType]) -> BodyType:
        """Parse and validate a body, and count it against the budget. `data` is emptied."""
        try:
            check_size(len(data), MAX_BODY_BYTES)
            if data.startswith(BOM_UTF8):
                del data[: len(BOM_UTF8)]
            if len(data) <= _INLINE_PARSE_BYTES:
                return validated(parse(data), body_type)
            self.resize(len(data))
            self.resize(await self.run(lambda: parsed_size(data)))
            return await self.run(lambda: validated(parse(data), body_type))
        finally:
            data.clear()  # an error's traceback would keep it


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"the body is larger than the limit of {limit:,} bytes; split the request", code="too_large")


def parsed_size(body: bytearray) -> int:
    """About how much memory the body will take. Raises if it has too many parts."""
    values, structures = _count_parts(body)
    if structures > MAX_STRUCTURES:
        raise RequestError(
            f"the body has {structures:,} objects, fields and lists, and the limit is {MAX_STRUCTURES:,}; "
            f"split the request, and keep a chat to {MAX_MESSAGES:,} messages",
        )
    if values > MAX_VALUES:
        raise RequestError(f"the body has {values:,} values, and the limit is {MAX_VALUES:,}; split the request")
    width = 1 if body.isascii() and b"\\u" not in body else 4  # one wide character widens its whole string
    return len(body) * width + values * _VALUE_BYTES + structures * _STRUCTURE_BYTES


def _count_parts(body: bytearray) -> tuple[int, int]:
    """Outside strings, count the commas, and the colons and opening brackets."""
    values = structures = 0
    in_string, escape = False, b""
    for start in range(0, len(body), _SCAN_BYTES):
        piece = (escape + body[start : start + _SCAN_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        codes = np.frombuffer(piece, np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        outside = codes[~inside].tobytes()
        values += outside.count(b",")
        structures += sum(map(outside.count, b":[{"))
        in_string = bool(inside[-1]) if piece else in_string
    return values, structures


def parse(body: bytearray) -> dict[str, Any]:
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        reason = "it nests more than 200 levels deep" if "recursion" in str(error) else first_line(error)
        raise RequestError(f"the body is not JSON that this server reads: {reason}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    return value


def validated(value: Mapping[str, Any], body_type: type[BodyType]) -> BodyType:
    try:
        return body_type.model_validate(value, from_attributes=True)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
    raise invalid_fields(problems)
