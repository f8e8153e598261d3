"""From a stored row to the request that is sent for it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal.jobs.formats.rows import JobError
from shoal.jobs.job_store import PendingRow

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_CONSTRAINT_FIELDS = ("response_format", "json_schema", "regex", "grammar")


@dataclass(frozen=True)
class JobSettings:
    """Flags that apply to every row, and override the row's own fields."""

    system: str | None = None
    json_schema: Mapping[str, Any] | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # under the API's names


def build_body(row: PendingRow, model: str, settings: JobSettings, seed: int) -> dict[str, Any]:
    """A row with no seed gets the job's `seed` plus its line. Raises if its route doesn't support a setting."""
    body: dict[str, Any] = json.loads(row.body) | {"model": model}
    if row.url == "/v1/embeddings":
        if settings != JobSettings():
            raise JobError("--system, --json-schema and the sampling flags have no use for embeddings")
        return body
    if body.get("seed") in (None, -1):
        body["seed"] = seed + row.line
    replaced = _LENGTH_FIELDS * ("max_tokens" in settings.sampling) + _CONSTRAINT_FIELDS * (
        settings.json_schema is not None
    )
    body = {key: value for key, value in body.items() if key not in replaced} | {**settings.sampling, "stream": False}
    schema = {"type": "json_schema", "schema": settings.json_schema}
    if row.url == "/v1/responses":
        if "ignore_eos" in settings.sampling:
            raise JobError("/v1/responses has no place for --ignore-eos")
        if "max_tokens" in settings.sampling:
            body["max_output_tokens"] = body.pop("max_tokens")
        if settings.system is not None:
            body["instructions"] = "\n\n".join(filter(None, (settings.system, str(body.get("instructions") or ""))))
        return body if settings.json_schema is None else body | {"text": {"format": schema}}
    if settings.system is not None and row.url == "/v1/completions":
        raise JobError("/v1/completions has no place for --system")
    if settings.system is not None and isinstance(body.get("messages"), list) and body["messages"]:
        body["messages"] = [{"role": "system", "content": settings.system}, *body["messages"]]
    return body if settings.json_schema is None else body | {"response_format": schema}
