"""From a `_target_` node to its object. This is the only caller of Hydra's `instantiate`."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from runner.assembly.target_advice import no_target, refuse_leftovers
from runner.config.checks import check_arguments, signature
from runner.config.options import untouched_gains
from runner.config.tree import escaped
from runner.errors import ComponentError, ConfigError, own_frames, suggestion
from runner.introspection.members import asks_for_run

_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")
_SHARDS = "runner.data.shards.Shards"
# What a constructor raises for arguments or files that it cannot use. Anything else is a bug: show its traceback.
_REFUSALS = (ValueError, TypeError, OSError, ImportError, AssertionError)


def is_builtin(node: Any) -> bool:
    return str(node.get("_target_")).startswith(("runner.", "torch.optim."))


def check(key: str, node: Any, auto: Mapping[str, Any] | None = None, supplied: int = 0) -> Callable[..., Any]:
    """The target of `node`, once it and those nested in it are found and take their arguments."""
    if not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
        raise no_target(key, node)
    target = locate(f"{key}._target_", node["_target_"])
    arguments = _arguments(_for_target(key, node, target))
    if not node.get("_partial_"):
        supplied += len(node.get("_args_", ()))
        # A task that is a function gets `run` with each call.
        later = {"run": None} if _is_task(key) and supplied and asks_for_run(target) else {}
        refuse_leftovers(key, node["_target_"], target, arguments, supplied)
        check_arguments(key, target, later | arguments, supplied, typed=False)
    if node["_target_"].startswith("runner."):
        # With `auto` unknown, as when a sweep is checked, any "auto" may yet be filled in.
        open_names = [k for k, v in arguments.items() if v == "auto" and (auto is None or k in auto)]
        given = {k: v for k, v in arguments.items() if k not in open_names}
        check_arguments(key, partial(target, **dict.fromkeys(open_names)), given, supplied)
    if node.get("_recursive_", True):
        for nested_key, nested in _nested(key, arguments):
            check(nested_key, nested, {})
    return target


def factory(key: str, node: Any, auto: Mapping[str, Any] | None = None, supplied: int = 0) -> "partial[Any]":
    """The target with the node's arguments bound. One left as `auto` is looked up by its name in `auto`."""
    auto = {} if auto is None else auto
    node = _for_target(key, node, check(key, node, auto, supplied))
    filled = {name: auto[name] for name, value in _arguments(node).items() if value == "auto" and name in auto}
    with blamed(key, node):
        try:
            bound = instantiate(escaped(node), _partial_=True, _convert_=node.get("_convert_", "all"))
        except InstantiationException as error:
            raise error.__cause__ or ConfigError(f"{key}: {error}") from None
    bound.keywords.update(filled)
    return bound


def build(key: str, node: Any, auto: Mapping[str, Any] | None = None, *first: Any) -> Any:
    bound = factory(key, node, auto, len(first))
    if node.get("_partial_"):
        return bound
    with blamed(key, node):
        return bound(*first)


def takes_call_arguments(key: str, node: Any) -> int:
    """How many arguments a function target still lacks. If any, it is the component itself, not its factory."""
    if not (isinstance(node, dict) and isinstance(node.get("_target_"), str)) or is_builtin(node):
        return 0
    target = locate(f"{key}._target_", node["_target_"])
    if not inspect.isfunction(target):
        return 0
    parameters = list(signature(target).parameters.values())[len(node.get("_args_", ())) :]
    plain = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty and p.name not in node and not (_is_task(key) and p.name == "run") for p in plain)


def build_callable(key: str, node: Any, auto: Mapping[str, Any] | None = None) -> Any:
    """A component that the loop calls. Its target may be the function itself, or make the callable."""
    missing = takes_call_arguments(key, node)
    result = factory(key, node, auto, missing) if missing else build(key, node, auto)
    if not callable(result):
        raise ConfigError(f"{key}: {node['_target_']} gives a {type(result).__name__}, which cannot be called.")
    # Hydra's own partial checks its target again at every call, which costs as much as a small step.
    return partial(result.func, *result.args, **result.keywords) if isinstance(result, partial) else result


@contextmanager
def blamed(key: str, node: dict[str, Any]) -> Iterator[None]:
    """Report a component's refusal of its arguments under its key."""
    try:
        yield
    except _REFUSALS as error:
        target = str(node.get("_target_"))
        frames = own_frames(error, target.partition(".")[0])
        if is_builtin(node):
            raise ConfigError(f"{key}: {error}{frames}") from error
        raise ComponentError(f"{key}: {target} raised {type(error).__name__}: {error}{frames}") from error


def locate(key: str, path: str) -> Callable[..., Any]:
    found: Any = None
    parts = path.split(".")
    if not all(parts):
        raise ConfigError(f'{key}: cannot find "{path}". Write the module and the name in it, such as mine.Net.')
    for depth, part in enumerate(parts):
        name = ".".join(parts[: depth + 1])
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            __import__(name)
            found = sys.modules[name]
        except ModuleNotFoundError as error:
            if error.name != name:
                frames = own_frames(error, parts[0])
                raise ConfigError(f'{key}: importing "{name}" failed: {error}. Install it.{frames}') from error
            raise ConfigError(f'{key}: cannot find "{path}". {_nearby(found, part, parts[:depth])}') from error
    if not callable(found):
        raise ConfigError(f'{key}: "{path}" is not a class or a function.')
    return found


def _nearby(parent: Any, part: str, trail: list[str]) -> str:
    if parent is None:
        near = suggestion(part, [module.name for module in pkgutil.iter_modules()])
        advice = f" {near}" if near.startswith("Did") else ""
        return f'There is no module "{part}" in {Path(os.getcwd())} or among the installed ones.{advice}'
    names = [name for name in dir(parent) if not name.startswith("_")]
    names += [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    same = [name for name in names if name.lower() == part.lower() and callable(getattr(parent, name, None))]
    near = suggestion(same[0] if same else part, names)
    return near.replace('mean "', f'mean "{".".join(trail)}.')


def _for_target(key: str, node: dict[str, Any], target: Callable[..., object]) -> dict[str, Any]:
    """Drop the arguments that a built-in option gained in later releases, if the user's own target lacks them."""
    if node["_target_"] == _SHARDS and takes_call_arguments(f"{key}.decode", node.get("decode")):
        return node | {"decode": node["decode"] | {"_partial_": True}}  # The function itself is meant.
    if is_builtin(node) or not (gains := untouched_gains(key, node)):
        return node
    unasked = gains - signature(target).parameters.keys()
    return {name: value for name, value in node.items() if name not in unasked}


def _is_task(key: str) -> bool:
    return key.rpartition(".")[2] == "task"


def _arguments(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name not in _HYDRA_KEYS}


def _nested(key: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, entry in entries:
        if isinstance(entry, dict) and "_target_" in entry:
            yield f"{key}.{name}", entry
        else:
            yield from _nested(f"{key}.{name}", entry)
