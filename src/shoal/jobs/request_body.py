"""From a stored row to the request that is sent for it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from shoal.engine.requests.options import Sampling
from shoal.jobs.formats.pictures import attach_picture
from shoal.jobs.formats.rows import JobError
from shoal.jobs.storage.job_store import PendingRow

_MAX_CHOICES = 255  # as /v1/decisions has it
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_CONSTRAINT_FIELDS = ("response_format", "json_schema", "regex", "grammar")


@dataclass(frozen=True)
class JobSettings:
    """Flags that apply to every row, and override the row's own fields."""

    system: str | None = None
    json_schema: Mapping[str, Any] | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # under the API's names
    choices: Sequence[str] = ()  # labels to score, in place of generating
    embeds: bool = False  # the model is an embedding model, so each row's prompt is its text
    picture_folder: Path | None = None  # where the rows' picture paths start, if they have pictures

    def __post_init__(self) -> None:
        if not self.choices:
            return
        if not 2 <= len(self.choices) <= _MAX_CHOICES:
            raise JobError(f"--choices takes 2 to {_MAX_CHOICES} labels with commas between them, as in yes,no")
        if not all(isinstance(choice, str) and choice.strip() for choice in self.choices):
            raise JobError("--choices has a label that is empty or is not text; give each one a name")
        if repeated := [choice for choice, count in Counter(self.choices).items() if count > 1]:
            raise JobError(f"--choices has {repeated[0]!r:.60} twice; give each label once")
        if unused := [flag for flag in self.flags() if flag not in ("--system", "--choices")]:
            raise JobError(f"--choices scores its labels and samples nothing; leave out {' and '.join(unused)}")

    def flags(self) -> dict[str, Any]:
        """Those that are given, under their names on the command line."""
        given = {"system": self.system, "json_schema": self.json_schema, "choices": list(self.choices) or None}
        return {
            f"--{name.replace('_', '-')}": value
            for name, value in {**given, **self.sampling}.items()
            if value is not None
        }


def build_request(row: PendingRow, model: str, settings: JobSettings, seed: int) -> tuple[str, dict[str, Any]]:
    """Its route and its body. Raises if the route doesn't support the row or a setting."""
    body: dict[str, Any] = json.loads(row.body) | {"model": model}
    if settings.picture_folder:
        body = attach_picture(body, settings.picture_folder)
    if settings.choices:
        system = [] if settings.system is None else [{"role": "system", "content": settings.system}]
        # The row's own prompt asks the question.
        question = {"type": "choice", "instructions": "", "choices": [{"value": each} for each in settings.choices]}
        return "/v1/decisions", {"model": model, "input": system + _decision_input(body), "questions": [question]}
    if settings.embeds:
        match body["messages"]:
            case [{"content": str(text)}]:
                return "/v1/embeddings", {"model": model, "input": text}
        raise JobError("an embedding model takes one text, and no chat or picture")
    return row.url, _with_settings(body, row, settings, seed)


def _decision_input(body: dict[str, Any]) -> list[Any]:
    """A chat's messages, with their parts under the names that /v1/decisions has for them."""

    def part(value: Any, role: object) -> Any:
        match value:
            case {"type": "text", "text": text}:
                return {"type": "output_text" if role == "assistant" else "input_text", "text": text}
            case {"type": "image_url", "image_url": {"url": url, **detail}}:
                return {"type": "input_image", "image_url": url, **detail}
        return value

    if not (isinstance(messages := body["messages"], list) and messages):
        raise JobError("its messages must be a list with a message in it")
    return [
        each | {"content": [part(value, each.get("role")) for value in each["content"]]}
        if isinstance(each, dict) and isinstance(each.get("content"), list)
        else each
        for each in messages
    ]


def _with_settings(body: dict[str, Any], row: PendingRow, settings: JobSettings, seed: int) -> dict[str, Any]:
    """A row with no seed gets the job's `seed` plus its line."""
    if row.url == "/v1/embeddings":
        if settings != JobSettings():
            raise JobError("--system, --json-schema and the sampling flags have no use for embeddings")
        return body
    if row.url == "/v1/decisions":
        if flags := settings.flags():
            raise JobError(f"/v1/decisions has no place for {' or '.join(flags)}")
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


def sampling_overrides(sampling: Sampling) -> dict[str, Any]:
    """The values that are not defaults, for `JobSettings.sampling`."""
    values = {each.name: getattr(sampling, each.name) for each in fields(sampling)}
    overrides = {name: value for name, value in values.items() if value != getattr(Sampling(), name)}
    if overrides.get("seed") == -1:  # the API takes -1 to mean a random seed, so send the same 64 bits unsigned
        overrides["seed"] = 2**64 - 1
    return overrides | ({"stop": list(sampling.stop)} if sampling.stop else {})
