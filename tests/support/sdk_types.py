"""Example values of the official SDKs' request types."""

import collections.abc
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_SCALARS = {bool: True, int: 3, float: 0.5}


def members(hint):
    """The alternatives of a union, but for None."""
    if get_origin(hint) in (Union, UnionType):
        return [each for alternative in get_args(hint) for each in members(alternative)]
    return [] if hint is type(None) else [hint]


def kind_of(typed_dict):
    """The value of its `type`, or else of its `role`."""
    fields = get_type_hints(typed_dict)
    return get_args(members(fields.get("type") or fields["role"])[0])[0]


def example(hint, name="value"):
    """A value with every field set. A text is its field's name in brackets, so that a test can find it in a prompt."""
    hint = members(hint)[0]
    origin = get_origin(hint)
    if is_typeddict(hint):
        return {key: example(value, key) for key, value in get_type_hints(hint).items()}
    if origin is Literal:
        return get_args(hint)[0]
    if origin is dict:
        return {"key": example(get_args(hint)[1], name)}
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [example(get_args(hint)[0], name)]
    return {"key": f"({name})"} if hint in (object, Any) else _SCALARS.get(hint, f"({name})")
