"""Makes a command's flags from the classes in `shoal.options`, and reads options that were written as text."""

import csv
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typer import Argument, Option

from shoal._errors import RequestError, first_line
from shoal.options import LoadOptions, OptionError, Options, flags_of
from shoal.text.encodings import decode_text

Command = Callable[..., None]


def complete_model(incomplete: str) -> list[str]:
    """The downloaded models whose names start like this, with or without their owner."""
    from shoal.checkpoints.locate import downloaded_models

    names = list(downloaded_models())
    short = [name.rpartition("/")[2] for name in names] if incomplete else []
    return [name for name in names if name.startswith(incomplete)] or [n for n in short if n.startswith(incomplete)]


def model_argument(metavar: str = "MODEL") -> Any:
    text = "A Hugging Face id, id:Q4_K_M, a folder, a .gguf file or Ollama's name:tag."
    return Argument(metavar=metavar, help=text, autocompletion=complete_model, show_default=False)


ModelArgument = Annotated[str, model_argument()]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Flags:
    """Marks a command's parameter, whose type is a class of options, to be filled from flags: these, or else all."""

    names: Sequence[str] = ()


def with_option_flags(command: Command) -> Command:
    """Replace each parameter that is marked with `Flags` by its flags, in the signature that Typer reads."""
    groups: dict[str, tuple[type, Sequence[str]]] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        match get_args(parameter.annotation):
            case (schema, Flags(names)):
                groups[name] = schema, names or list(flags_of(schema))
            case _:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    parameters += [_parameter(schema, name) for schema, names in groups.values() for name in names]

    def run(**values: Any) -> None:
        for group, (schema, names) in groups.items():
            given = {name: value for name in names if (value := values.pop(name)) is not None}
            values[group] = schema(**{name: from_text(schema, name, value) for name, value in given.items()})
        command(**values)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def text_type(schema: type, name: str) -> Any:
    """The type of an option as it is typed, before `from_text`. A repeatable one is `list[str]`."""
    form = flags_of(schema)[name].form
    if form in ("text", "csv", "json_or_file"):
        return str
    hint = _hints(schema)[name]
    kinds = (
        [each for each in get_args(hint) if each is not NoneType] if get_origin(hint) in (Union, UnionType) else [hint]
    )
    if any(get_origin(each) in (list, Sequence, Mapping) for each in kinds):
        return list[str]
    return str if form == "model" else kinds[0]


@cache
def _hints(schema: type) -> dict[str, Any]:
    return {name: hint for base in reversed(schema.__mro__) for name, hint in _own_hints(base).items()}


def _own_hints(schema: type) -> dict[str, Any]:
    return {
        name: get_args(hint)[0]
        for name, hint in inspect.get_annotations(schema).items()
        if hasattr(hint, "__metadata__")
    }


def _parameter(schema: type, name: str) -> inspect.Parameter:
    """Each flag defaults to None, so that one that was left out can be told from one that has its default value."""
    flag, kind = flags_of(schema)[name], text_type(schema, name)
    default = schema.model_fields[name].default if issubclass(schema, Options) else getattr(schema, name)
    word, help = (flag.name or name).replace("_", "-"), flag.help
    if kind == list[str] and name != "models":
        help += " Repeatable."
    elif default not in (None, False, []) and "[default:" not in help:
        help += f"  [default: {word if default is True else default}]"
    info = (
        Argument(metavar=flag.metavar, help=help, show_default=False, autocompletion=complete_model)
        if name == "models"
        else Option(
            f"--{word}/--no-{word}" if default is True or (default is None and kind is bool) else f"--{word}",
            metavar=flag.metavar,
            help=help,
            show_default=False,
        )
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )


def from_text(schema: type, name: str, value: Any, folder: Path | None = None) -> Any:
    """Read an option by its flag's `form`. In a file, relative paths start from the file's `folder`."""
    match flags_of(schema)[name].form:
        case "path":
            return folder / Path(value).expanduser() if folder else Path(value)
        case "model":
            return (
                [model_source(each, folder) for each in value]
                if isinstance(value, list)
                else model_source(value, folder)
            )
        case "named_models":
            return _named_models(name, value, folder)
        case "text_or_file":
            return text_or_file(name, value, folder)
        case "json_or_file":
            return _json_object(name, text_or_file(name, value, folder))
        case "csv":
            try:  # as a line of CSV, so that an item in quotes may have a comma
                return [item.strip() for item in next(csv.reader([value], skipinitialspace=True)) or [""]]
            except csv.Error:
                raise OptionError(name, "must be one line, with commas between its items, as in yes,no") from None
    return value


def model_source(source: str, folder: Path | None) -> str:
    """A path is taken from `folder`, if there is one. A Hugging Face id stays as it is."""
    if not folder:
        return source
    path = folder / Path(source).expanduser()
    is_path = source.startswith(".") or (source.endswith(".gguf") and ":" not in source) or (source and path.exists())
    return str(path) if is_path else source


def _named_models(option: str, values: list[str], folder: Path | None) -> dict[str, str]:
    """Each value is NAME=PATH, or a PATH alone, which is named as a model would be."""
    from shoal.checkpoints.locate import served_name  # slow to import, and most commands name no adapter

    models: dict[str, str] = {}
    for value in values:
        name, _, source = value.partition("=") if "=" in value and not Path(value).exists() else (None, "", value)
        source = model_source(source, folder)
        name = served_name(source) if name is None else name
        if models.setdefault(name, source) != source:
            raise OptionError(option, f"names two adapters {name!r}; give each its own NAME=PATH")
    return models


def text_or_file(option: str, value: str, folder: Path | None = None) -> str:
    """A value with a brace in it is the text itself, and any other names a file."""
    if "{" in value:
        return value
    path = (folder or Path()) / Path(value).expanduser()
    try:
        return decode_input(path.read_bytes(), value)
    except OSError as error:
        raise OptionError(
            option, f"names {value!r}, which can't be read ({error.strerror}); give a file or the text"
        ) from None


def prompt_or_file(option: str, value: str | None, *, may_be_prose: bool = True) -> str | None:
    """A value with a suffix and no brace names a file. Prose has full stops too, so one with spaces must exist."""
    if value is None or "{" in value or len(Path(value).suffix) < 2:
        return value
    is_file = not (may_be_prose and len(value.split()) > 1) and Path(value).suffix.isascii()
    with suppress(OSError, RuntimeError):  # too long for a name, or an unknown ~user
        is_file = Path(value).expanduser().is_file() or is_file
    return text_or_file(option, value).replace("\r\n", "\n").removesuffix("\n") if is_file else value


def _json_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(option, f"is not JSON ({first_line(error)}); give a schema, or a file of one") from None
    if not isinstance(value, dict):
        raise OptionError(option, 'must be an object, such as {"type": "object", "properties": ...}')
    return value


def only_adapter(options: LoadOptions, command: str) -> str | None:
    """The adapter of a command that gives every prompt to the same model."""
    if len(options.adapters) > 1:
        raise RequestError(f"`shoal {command}` takes one `adapters`; to mix adapters, use `shoal serve`", "adapters")
    return next(iter(options.adapters), None)


def decode_input(data: bytes, source: str) -> str:
    try:
        return decode_text(data, source)
    except UnicodeDecodeError as error:
        raise RequestError(f"{source} is not valid text at byte {error.start}; save it as UTF-8") from None
