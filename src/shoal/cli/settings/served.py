"""Settles each model's settings: a flag, then a variable, then its table, then the top of the file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from shoal._errors import RequestError, ShoalError
from shoal.checkpoints.locate import served_name
from shoal.cli import flags
from shoal.cli.settings.config import LOADING_FLAGS, SAMPLING_KEYS, Config, ModelTable
from shoal.engine.hosting.names import ServedModel

_FIRST_MODEL_FLAGS = ("draft", "lora")
_NODE_FLAGS = ("backend", "device", "threads")  # on a cluster, each node has one of each for all models


def served_models(context: typer.Context, named: Sequence[str], aliases: Sequence[str]) -> list[ServedModel]:
    """If any models are `named`, they come first, and the file's others load only on request."""
    config: Config = context.obj
    given = config.variables | {name for name in context.params if _is_on_command_line(context, name)}
    chosen = [next((t for t in config.tables if _means(each, t)), ModelTable(None, each)) for each in named]
    tables = chosen + [table for table in config.tables if table not in chosen]
    more_aliases = _aliases(aliases, tables)
    models = []
    for number, table in enumerate(tables):
        server = context.params | dict.fromkeys(_FIRST_MODEL_FLAGS if number else ())
        overrides = {name: server[name] for name in given if not (number and name in _FIRST_MODEL_FLAGS)}
        try:
            model = _served_model(table, server, overrides)
        except ShoalError as error:
            raise RequestError(f"in {table.where}, {error}" if table.where else str(error)) from None
        preload = table in chosen if chosen else model.preload
        models.append(replace(model, aliases=[*model.aliases, *more_aliases[number]], preload=preload))
    return models


def _is_on_command_line(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _means(name: str, table: ModelTable) -> bool:
    names = table.name or served_name(table.source), table.source, *table.values.get("alias", ())
    path = Path(name).expanduser()
    return name in names or (path.exists() and path.resolve() == Path(table.source).expanduser().resolve())


def _served_model(table: ModelTable, server: Mapping[str, Any], overrides: Mapping[str, Any]) -> ServedModel:
    values = {**server, **table.values, **overrides}
    if overrides.get("drafts") is False:
        values["draft"] = overrides.get("draft")
    for name in _NODE_FLAGS:
        if server["cluster"] and values[name] != server[name]:
            raise RequestError(f"{name} can't differ by model on a cluster; move it above the first table")
    options = flags.loading(**{name: values[name] for name in LOADING_FLAGS})
    options = replace(options, disk_cache=flags.parse_disk_cache(server["disk_cache"]))
    return ServedModel(
        name=table.name or served_name(table.source),
        source=table.source,
        options=replace(options, sampling_defaults={key: values[key] for key in SAMPLING_KEYS if key in values}),
        aliases=table.values.get("alias", ()),
        preload=table.values.get("preload", True),
        idle_timeout=flags.parse_idle_timeout(values["idle_timeout"]),
    )


def _aliases(values: Sequence[str], tables: Sequence[ModelTable]) -> list[list[str]]:
    """Those of --alias, for each table."""
    aliases: list[list[str]] = [[] for _ in tables]
    for value in values:
        alias, _, model = value.partition("=")
        number = next((i for i, table in enumerate(tables) if not model or _means(model, table)), None)
        if number is None:
            raise RequestError(f"--alias {value} is for no model of this server's; name that model too")
        aliases[number].append(alias)
    return aliases
