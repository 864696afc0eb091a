"""Checking config values against the annotations of what receives them."""

import inspect
import math
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from runner.errors import ConfigError, suggestion

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    """A rule for a value, used as `Annotated[int, Range(...)]`. `words` follow the type's name in a message."""

    words: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Range("of 1 or more", lambda x: x >= 1)]
Whole = Annotated[int, Range("of 0 or more", lambda x: x >= 0)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("of 0 or more", lambda x: x >= 0)]
Share = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Fraction = Annotated[float, Range("from 0 to below 1", lambda x: 0 <= x < 1)]
Auto = Literal["auto"]
Mode = Literal["min", "max"]

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def signature(target: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which from Python 3.14 would fail on a name that is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(target, annotation_format=Format.FORWARDREF)
    return inspect.signature(target)


def check_value(key: str, value: Any, hint: Any) -> None:
    if not fits(value, hint):
        near = suggestion(value, _literals(hint)) if isinstance(value, str) else ""
        advice = f" {near}" if near.startswith("Did") else ""
        raise ConfigError(f"{key}: {value!r} is not valid. It must be {describe(hint)}.{advice}")


def check_arguments(
    key: str, target: Callable[..., Any], given: Mapping[str, Any], supplied: int = 0, typed: bool = True
) -> None:
    """Check that `target` takes `given`, after `supplied` positional arguments from its caller."""
    named, _ = _parameters(target, supplied)
    for name in unknown_arguments(target, given, supplied):
        owner = getattr(target, "__name__", key)
        raise ConfigError(f'{key}.{name}: {owner} takes no "{name}". {suggestion(str(name), named) or "Remove it."}')
    for name, value in given.items():
        if typed and name in named:
            check_value(f"{key}.{name}", value, named[name].annotation)
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given:
            raise ConfigError(f"{key}.{name} is missing. Add it to {key}.")


def unknown_arguments(target: Callable[..., Any], given: Mapping[str, Any], supplied: int = 0) -> list[str]:
    named, takes_any = _parameters(target, supplied)
    return [] if takes_any else [name for name in given if name not in named]


def _parameters(target: Callable[..., Any], supplied: int) -> tuple[dict[str, inspect.Parameter], bool]:
    """Those that can be given by name, and whether any other name is taken too."""
    try:
        parameters = list(signature(target).parameters.values())[supplied:]
    except (TypeError, ValueError):  # Functions written in C have no signature to check against.
        return {}, True
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def read_as(key: str, kind: Callable[..., T], given: Any) -> T:
    """Build the dataclass `kind` from the config map at `key`."""
    check_value(key, given, Mapping)
    check_arguments(key, kind, given)
    return kind(**given)


def fits(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return fits(value, arguments[0]) and arguments[1].holds(value)
    if origin in (Union, types.UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, Sequence):
        return isinstance(value, list | tuple) and all(fits(x, h) for h in arguments for x in value)
    if origin in (dict, Mapping):
        return isinstance(value, Mapping)
    if origin is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is origin if origin in _WORDS else True


def _literals(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [word for option in get_args(hint) for word in _literals(option)]


def describe(hint: Any) -> str:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return f"{describe(arguments[0])} {arguments[1].words}"
    if origin in (Union, types.UnionType):
        return ", or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in (list, Sequence):
        return "a list" if arguments[0] is Any else f"a list, each entry {describe(arguments[0])}"
    return _WORDS.get(origin, "a map")
