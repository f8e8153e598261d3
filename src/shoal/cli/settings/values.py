"""Checks a flag's value that came from a file or a variable. The command's own flags say what is allowed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import typer

from shoal._errors import RequestError

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_NUMBER_OR_TEXT = ("SIZE", "TIME")  # metavars


@dataclass(frozen=True)
class Setting:
    """What one key takes."""

    kind: type  # a key of `_KINDS`, or Path
    is_list: bool = False
    metavar: str = ""
    flag: Any = None  # Typer's parameter, which knows the range and the choices

    @staticmethod
    def of(flag: Any, annotation: Any) -> "Setting":
        is_list = False
        while (origin := get_origin(annotation)) in (Union, UnionType, list):
            is_list |= origin is list
            annotation = next(each for each in get_args(annotation) if each is not NoneType)
        return Setting(str if origin is Literal else annotation, is_list, flag.metavar or "", flag)

    def from_variable(self, text: str, where: str, context: typer.Context) -> Any:
        value = [each.strip() for each in text.split(",") if each.strip()] if self.is_list else text
        return self._checked(value, where, context)

    def from_file(self, value: Any, where: str, folder: Path, context: typer.Context) -> Any:
        if not self.is_list:
            return self._checked(self._item(value, where, folder), where, context)
        if isinstance(value, dict) and "=" in self.metavar:
            value = [f"{name}={_typed(each, str, f'{name} of {where}')}" for name, each in value.items()]
        items = value if isinstance(value, list) else [value]
        return self._checked([self._item(each, where, folder) for each in items], where, context)

    def _item(self, value: Any, where: str, folder: Path) -> Any:
        if self.metavar in _NUMBER_OR_TEXT and type(value) in (int, float):
            return str(value)
        value = _typed(value, str if self.kind is Path else self.kind, where)
        if self.kind is Path or (self.metavar == "TEXT|FILE" and "{" not in value):
            return str(folder / Path(value).expanduser())
        if self.metavar == "NAME=PATH" and "=" in value:
            name, _, path = value.partition("=")
            return f"{name}={model_source(path, folder)}"
        return model_source(value, folder) if self.metavar in ("MODEL", "[MODEL]...", "NAME=PATH") else value

    def _checked(self, value: Any, where: str, context: typer.Context) -> Any:
        try:
            return self.flag.process_value(context, value) if self.flag else value
        except typer.BadParameter as error:
            raise RequestError(f"{where} is not valid: {error.message}") from None


def _typed(value: Any, kind: type, where: str) -> Any:
    """The errors leave the value out, since it may be an API key."""
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise RequestError(f"{where} must be {_KINDS[kind]}")
    if isinstance(value, str) and "{" not in value and any(letter < " " for letter in value):
        raise RequestError(f"{where} holds a control character; write a Windows path in single quotes, or with /")
    return value


def model_source(name: str, folder: Path) -> str:
    """A path is relative to `folder`. An id stays as it is."""
    path = folder / Path(name).expanduser()
    is_path = name.startswith(".") or (name.endswith(".gguf") and ":" not in name) or (name and path.exists())
    return str(path) if is_path else name


def known_keys(table: Mapping[str, Any], allowed: Collection[str], where: str) -> dict[str, Any]:
    """A table under Python's names. A key may be spelt with hyphens or with underscores."""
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
