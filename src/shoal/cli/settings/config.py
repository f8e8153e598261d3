"""Reads shoal.toml and the SHOAL_* variables, as defaults for the command's flags."""

import inspect
import logging
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

import typer

from shoal._errors import RequestError
from shoal.cli import flags
from shoal.cli.settings.values import Setting, known_keys, model_source
from shoal.engine.requests.options import checked_number
from shoal.engine.requests.request import DEFAULTS

log = logging.getLogger(__name__)

LOADING_FLAGS = tuple(inspect.signature(flags.loading).parameters)
SAMPLING_KEYS = (*DEFAULTS, "max_tokens")
_MODEL_KEYS = {"model": Setting(str, metavar="MODEL"), "alias": Setting(str, is_list=True), "preload": Setting(bool)}
_OTHER_VARIABLES = ("SHOAL_HOME", "SHOAL_CLUSTER_TOKEN", "SHOAL_CONFIG")


@dataclass(frozen=True)
class ModelTable:
    """One [models.NAME], checked."""

    name: str | None  # None where the table's name is the model's own path or id
    source: str
    values: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""  # for errors


@dataclass(frozen=True)
class Config:
    tables: list[ModelTable]
    variables: set[str]  # the flags that a variable has set


def read_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config, which runs before the other flags are read. It leaves a `Config` in `context.obj`."""
    hints = get_type_hints(context.command.callback)
    names = {each.name: each for each in context.command.params if each.name in hints and each.name != "config"}
    settings = {str(name): Setting.of(flag, hints[str(name)]) for name, flag in names.items()}
    values, tables = _read_file(path.expanduser().absolute(), settings, context) if path else ({}, [])
    variables = _read_variables(settings, context)
    context.default_map, context.obj = values | variables, Config(tables, set(variables))
    return path


def _read_variables(settings: Mapping[str, Setting], context: typer.Context) -> dict[str, Any]:
    names, values = {f"SHOAL_{name.upper()}": name for name in settings}, {}
    for variable, text in os.environ.items():
        if (name := names.get(variable)) and text:
            values[name] = settings[name].from_variable(text, variable, context)
        elif variable.startswith("SHOAL_") and variable not in (*names, *_OTHER_VARIABLES):
            for nearest in get_close_matches(variable, [*names, *_OTHER_VARIABLES], 1, 0.88):
                log.warning("%s is not a setting; did you mean %s?", variable, nearest)
    return values


def _read_file(
    path: Path, settings: Mapping[str, Setting], context: typer.Context
) -> tuple[dict[str, Any], list[ModelTable]]:
    document = _parse(path)
    for key in document:
        if key.replace("-", "_") in (*SAMPLING_KEYS, "preload"):
            raise RequestError(f"{key} in {path} is a setting of one model; move it into a [models.NAME] table")
    document = known_keys(document, settings, str(path))
    tables = document.pop("models") if isinstance(document.get("models"), dict) else {}
    return _values(document, settings, str(path), path.parent, context), [
        _model_table(name, table, settings, path, context) for name, table in tables.items()
    ]


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = flags.decode_input(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"--config names {path}, which can't be read ({error.strerror})") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        is_escape = any(word in str(error) for word in ("Unescaped", "hex value", "Escaped"))
        advice = "; write a Windows path in single quotes, or with /" * is_escape
        raise RequestError(f"{path} is not valid TOML: {error}{advice}") from None


def _values(
    table: Mapping[str, Any], settings: Mapping[str, Setting], where: str, folder: Path, context: typer.Context
) -> dict[str, Any]:
    return {
        key: settings[key].from_file(value, f"{key.replace('_', '-')} in {where}", folder, context)
        for key, value in table.items()
    }


def _model_table(
    name: str, table: Any, server: Mapping[str, Setting], path: Path, context: typer.Context
) -> ModelTable:
    where = f"[models.{name}] of {path}"
    if not isinstance(table, dict) or not name.strip():
        raise RequestError(f'{where} must be a table with a name, such as [models.chat] and then model = "PATH"')
    settings = {key: server[key] for key in (*LOADING_FLAGS, "idle_timeout")} | _MODEL_KEYS
    for key, value in table.items():
        if key.replace("-", "_") in server.keys() - settings.keys():
            raise RequestError(f"{key} in {where} is a setting of the whole server; move it above the first table")
        if isinstance(value, dict) and key not in settings and (key[:1].isdigit() or key == "gguf"):
            raise RequestError(f'a name with a dot needs quotes in {path}, as in [models."{name}.{key}"]')
    table = known_keys(table, [*settings, *SAMPLING_KEYS], where)
    try:
        sampling = {key: checked_number(key, table.pop(key)) for key in SAMPLING_KEYS if key in table}
    except RequestError as error:
        raise RequestError(f"in {where}, {error}") from None
    values = _values(table, settings, where, path.parent, context)
    values |= sampling
    if "model" in values:
        return ModelTable(name, values.pop("model"), values, where)
    return ModelTable(None, model_source(name, path.parent), values, where)
