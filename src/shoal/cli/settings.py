"""Reads the settings of `shoal serve`.

A flag beats a variable, which beats a model's table in shoal.toml, which beats the top of that file.
"""

import logging
import math
import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from shoal._errors import RequestError, ShoalError
from shoal.api.keys import KEY_SETTINGS
from shoal.checkpoints.locate import served_name
from shoal.cli.flags import decode_input, from_text, model_source, text_type
from shoal.options import (
    ComputeOptions,
    IdleTimeout,
    LoadOptions,
    ModelOptions,
    OptionError,
    Options,
    ServerOptions,
    flags_of,
)
from shoal.options.flag import Flag
from shoal.options.sampling import SAMPLING_DEFAULTS, checked_number
from shoal.service.names import ServedModel

log = logging.getLogger(__name__)

AnyOptions = TypeVar("AnyOptions", bound=Options)

_KEYS = {
    flag.name or name: name for name, flag in flags_of(ServerOptions).items()
}  # each field, by its key in the file
_SAMPLING_KEYS = (*SAMPLING_DEFAULTS, "max_tokens")
_ALL_KEYS = (*_KEYS, *_SAMPLING_KEYS, "model", "preload")
_FIRST_MODEL_ONLY = ("draft", "adapters")  # where they are set outside a model's table
_OTHER_VARIABLES = ("SHOAL_HOME", "SHOAL_CLUSTER_TOKEN", "SHOAL_CONFIG", "SHOAL_AGENT_KEY")
_TOML_TYPES = {bool: "true or false", int: "a whole number", str: "text in quotes"}


def _variable(name: str) -> str:
    return f"SHOAL_{(flags_of(ServerOptions)[name].name or name).upper()}"


class _Variables(BaseSettings, ServerOptions):
    """The options that SHOAL_* variables set. A list has commas between its items."""

    model_config = SettingsConfigDict(
        alias_generator=_variable,
        case_sensitive=True,
        env_ignore_empty=True,
        enable_decoding=False,
        strict=False,
        validate_default=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _read_text(cls, texts: dict[str, str]) -> dict[str, Any]:
        values = {}
        for name in cls.model_fields:
            if (text := texts.get(_variable(name))) is not None:
                is_list = text_type(ServerOptions, name) == list[str]
                value = [each.strip() for each in text.split(",") if each.strip()] if is_list else text
                if not value and name in KEY_SETTINGS:
                    raise RequestError(f"{_variable(name)} is blank; give it a value, or unset it")
                values[_variable(name)] = from_text(ServerOptions, name, value)
        return values


class _TableOptions(ModelOptions):
    """The keys of a [models.NAME] table, besides its default sampling."""

    model: Annotated[str | None, Flag("Its path or id.", form="model")] = None
    alias: Annotated[list[str], Flag("Other names for it.")] = Field(default=[])
    preload: Annotated[bool, Flag("Whether it loads at the start.")] = True
    idle_timeout: IdleTimeout = math.inf


@dataclass(frozen=True)
class _ModelTable:
    name: str
    source: str
    options: _TableOptions = field(default_factory=_TableOptions)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""  # for errors

    def has_name(self, name: str) -> bool:
        path = Path(name).expanduser()
        is_same_file = path.exists() and path.resolve() == Path(self.source).expanduser().resolve()
        return is_same_file or name in (self.name, self.source, *self.options.alias)


def read_settings(flags: ServerOptions, path: Path | None) -> tuple[ServerOptions, list[ServedModel]]:
    """The server's options, and its models with their own.

    If the options name models, those come first, and the file's others load only on request.
    """
    top, tables = _read_file(path.expanduser().absolute()) if path else ({}, [])
    overrides = _read_variables() | flags.given()
    server = ServerOptions(**top | overrides)
    server.check_cluster()

    named = [
        next((t for t in tables if t.has_name(each)), _ModelTable(served_name(each), each)) for each in server.models
    ]
    tables = named + [table for table in tables if table not in named]
    models = []
    for number, (table, aliases) in enumerate(zip(tables, _aliases(server.alias, tables), strict=True)):
        left_out = _FIRST_MODEL_ONLY if number else ()
        below, above = ({name: each[name] for name in each if name not in left_out} for each in (top, overrides))
        values = below | table.options.given() | above
        if above.get("drafts") is False:
            values["draft"] = above.get("draft")
        try:
            own = ServerOptions(**{name: values[name] for name in values if name in ServerOptions.model_fields})
            _check_same_node(own, server)
            options = load_options(own).replace(sampling_defaults=table.sampling)
        except ShoalError as error:
            raise RequestError(f"in {table.where}, {error}" if table.where else str(error)) from None
        preload = table in named if named else table.options.preload
        aliases = [*table.options.alias, *aliases]
        models.append(ServedModel(table.name, table.source, options, aliases, preload, own.idle_timeout))
    return server, models


class KeyFile:
    """Watches a settings file for changes to the API keys. No fault in its other settings holds those up."""

    def __init__(self, flags: ServerOptions, path: Path | None) -> None:
        """Make it before the settings are read, so that no change is missed."""
        self._path = path.expanduser().absolute() if path and path.expanduser().is_file() else None  # not a pipe
        self._flags, self._content = flags, self._read()

    def read_changes(self) -> ServerOptions | None:
        """The settings of keys, if the file has changed since the last call. A bad version raises only once."""
        if not self._path or (content := self._read()) == self._content:
            return None
        self._content = content
        document = {key.replace("-", "_"): value for key, value in _read_toml(self._path).items()}
        table = {name: value for name, value in document.items() if name in KEY_SETTINGS}
        given = _options(ServerOptions, table, str(self._path), self._path.parent).given()
        return ServerOptions(**given | _Variables().given() | self._flags.given())

    def _read(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes() if self._path else None
        return None


def load_options(options: ServerOptions) -> LoadOptions:
    return LoadOptions.taken_from(options, disk_cache="auto" if options.disk_cache is None else options.disk_cache)


def _check_same_node(own: ServerOptions, server: ServerOptions) -> None:
    """Each node of a cluster has one back end, one device and one number of threads for all models."""
    for name in ComputeOptions.model_fields:
        if server.cluster and getattr(own, name) != getattr(server, name):
            raise RequestError(f"{name} can't differ by model on a cluster; move it above the first table")


def _aliases(values: Sequence[str], tables: Sequence[_ModelTable]) -> list[list[str]]:
    """The server's option `alias`, divided among the models."""
    aliases: list[list[str]] = [[] for _ in tables]
    for value in values:
        alias, _, model = value.partition("=")
        number = next((i for i, table in enumerate(tables) if not model or table.has_name(model)), None)
        if number is None:
            raise RequestError(f"`alias` {value} is for no model of this server's; name that model too")
        aliases[number].append(alias)
    return aliases


def _read_variables() -> dict[str, Any]:
    known = [*map(_variable, _KEYS.values()), *_OTHER_VARIABLES]
    for variable in os.environ:
        if variable.startswith("SHOAL_") and variable not in known:
            for nearest in get_close_matches(variable, known, 1, 0.88):
                log.warning("%s is not a setting; did you mean %s?", variable, nearest)
    try:
        return _Variables().given()
    except OptionError as error:
        raise RequestError(f"{_variable(str(error.setting))} {error.problem}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_input(path.read_bytes(), str(path)))
    except OSError as error:
        raise RequestError(f"--config names {path}, which can't be read ({error.strerror})") from None
    except tomllib.TOMLDecodeError as error:
        is_escape = any(word in str(error) for word in ("Unescaped", "hex value", "Escaped"))
        advice = "; write a Windows path in single quotes, or with /" if is_escape else ""
        raise RequestError(f"{path} is not valid TOML: {error}{advice}") from None


def _read_file(path: Path) -> tuple[dict[str, Any], list[_ModelTable]]:
    """The options at the top of the file, and its models' tables."""
    document = _read_toml(path)
    for key in document:
        if key.replace("-", "_") in (*_SAMPLING_KEYS, "preload"):
            raise RequestError(f"{key} in {path} is a setting of one model; move it into a [models.NAME] table")
    document = _known_keys(document, _KEYS, str(path))
    tables = document.pop("models") if isinstance(document.get("models"), dict) else {}
    top = _options(ServerOptions, document, str(path), path.parent).given()
    return top, [_model_table(name, table, path) for name, table in tables.items()]


def _model_table(name: str, table: Any, path: Path) -> _ModelTable:
    where = f"[models.{name}] of {path}"
    if not isinstance(table, dict) or not name.strip():
        raise RequestError(f'{where} must be a table with a name, such as [models.chat] and then model = "PATH"')
    keys = [flag.name or field for field, flag in flags_of(_TableOptions).items()]
    for key, value in table.items():
        if key.replace("-", "_") in _KEYS.keys() - keys:
            raise RequestError(f"{key} in {where} is a setting of the whole server; move it above the first table")
        if isinstance(value, dict) and key not in keys and (key[:1].isdigit() or key == "gguf"):
            raise RequestError(f'a name with a dot needs quotes in {path}, as in [models."{name}.{key}"]')
    table = _known_keys(table, [*keys, *_SAMPLING_KEYS], where)
    try:
        sampling = {key: checked_number(key, table.pop(key)) for key in _SAMPLING_KEYS if key in table}
    except RequestError as error:
        raise RequestError(f"in {where}, {error}") from None
    options = _options(_TableOptions, table, where, path.parent)
    source = model_source(name, path.parent) if options.model is None else options.model
    return _ModelTable(served_name(source) if options.model is None else name, source, options, sampling, where)


def _options(schema: type[AnyOptions], table: Mapping[str, Any], where: str, folder: Path) -> AnyOptions:
    fields = {flag.name or name: name for name, flag in flags_of(schema).items()}
    try:
        values = {fields[key]: _as_typed(schema, fields[key], value) for key, value in table.items()}
        return schema(**{name: from_text(schema, name, value, folder) for name, value in values.items()})
    except OptionError as error:
        key = next(key for key, name in fields.items() if name == error.setting)
        raise RequestError(f"{key.replace('_', '-')} in {where} {error.problem}") from None


def _as_typed(schema: type, name: str, value: Any) -> Any:
    """Check a TOML value's type, and return it as it would come from the command line.

    The errors leave the value out, since it may be an API key.
    """
    form, kind = flags_of(schema)[name].form, text_type(schema, name)

    def checked(item: Any, kind: Any) -> Any:
        kind = kind if kind in _TOML_TYPES else str
        if type(item) is not kind:
            raise OptionError(name, f"must be {_TOML_TYPES[kind]}")
        if isinstance(item, str) and "{" not in item and any(letter < " " for letter in item):
            raise OptionError(name, "holds a control character; write a Windows path in single quotes, or with /")
        return item

    if form == "text" and type(value) in (int, float):  # a size or a time
        return str(value)
    if kind != list[str]:
        return checked(value, kind)
    # A line that is added at the end of the file lands in its last table.
    names = value if isinstance(value, dict) and form in ("pairs", "limits") else ()
    if misplaced := next((key for key in names if key.lower().replace("-", "_") in _ALL_KEYS), None):
        advice = "move that line above the first table, or rename the key"
        raise OptionError(name, f"has {misplaced}, which is the name of a setting; {advice}")
    if form == "limits":
        pairs = value.items() if isinstance(value, dict) else [("*", value)]
        return [f"{key}={checked(item, int)}" for key, item in pairs]
    if isinstance(value, dict) and form in ("pairs", "named_models"):
        if wrong := [key for key, item in value.items() if not isinstance(item, str)]:
            raise OptionError(name, f"must be text in quotes for each name, and {wrong[0]}'s is not")
        value = [f"{key}={item}" for key, item in value.items()]
    return [checked(item, str) for item in (value if isinstance(value, list) else [value])]


def _known_keys(table: Mapping[str, Any], allowed: Collection[str], where: str) -> dict[str, Any]:
    """The table with underscores in its keys. A key may be spelt with hyphens or with underscores."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in allowed:
            if nearest := get_close_matches(name.lower(), allowed, 1):
                advice = f"did you mean {nearest[0].replace('_', '-')}?"
            else:
                advice = f"its keys are {', '.join(sorted(allowed)).replace('_', '-')}"
            raise RequestError(f"{where} has the unknown key {key!r:.60}; {advice}")
        if name in values:
            raise RequestError(f"{where} has {key} twice, with - and with _; keep one")
        values[name] = value
    return values
