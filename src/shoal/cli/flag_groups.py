"""Lets commands share flags: a group is a function from its flags to the object that they describe."""

import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def with_flag_groups(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Replace each named parameter of a command with its group's flags, in the signature that Typer reads."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own_flags = [each for name, each in inspect.signature(command).parameters.items() if name not in groups]
        parameters = [*own_flags, *(flag for group in flags.values() for flag in group.values())]

        def run(**values: Any) -> None:
            objects = {name: groups[name](**{flag: values.pop(flag) for flag in flags[name]}) for name in groups}
            command(**values, **objects)

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])  # type: ignore[attr-defined]
        return run

    return decorate
