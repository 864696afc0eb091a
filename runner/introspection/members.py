"""Reading users' objects against `runner.protocols`, and warning about members that would never be used."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torch import nn

from runner import protocols
from runner.config.checks import signature
from runner.errors import ConfigError

T = TypeVar("T")
_KINDS: dict[str, tuple[type, ...]] = {
    "task": (protocols.TaskMembers, protocols.Stateful),
    "evaluator": (protocols.Evaluator, protocols.EvaluatorMembers),
    "callback": (protocols.Callback, protocols.Stateful),
    "logger": (protocols.Logger,),
    "policy": (protocols.PolicyMembers, protocols.Stateful),
    "loader": (protocols.Loader,),
    "data set": (protocols.DatasetMembers,),
    "model": (protocols.ModelMembers,),
}
_LIBRARIES = ("builtins", "typing", "functools", "runner", "torch", "torchvision", "timm", "transformers", "datasets")
_MOST_SEARCHED = 100  # entries of a list or a map
_CALLBACK = "Move it to a callback."
_TASK = "Move it to the task."
# Names that are plainly meant to be called by the trainer, with where each belongs.
_HOOKS = {
    **dict.fromkeys(("at_start", "before_update", "after_step", "after_validation", "at_end"), _CALLBACK),
    **dict.fromkeys(("evaluator", "check_data", "training_step", "validation_step", "test_step"), _TASK),
    "scalars": "Move it to a logger.",
    "configure_optimizers": "The optimizer is chosen in the config.",
    "set_epoch": "Its random draws are seeded again for each epoch and sample.",
}
_LIGHTNING = ("on_train_", "on_validation_", "on_test_", "on_fit_", "on_before_", "on_after_")


def read(members: type[T], component: object) -> T:
    """The dataclass `members`, with each field that `component` has."""
    found = {name: getattr(component, name, None) for name in names_of(members)}
    return members(**{name: member for name, member in found.items() if member is not None})


def names_of(protocol: type) -> list[str]:
    if is_dataclass(protocol):
        return [field.name for field in fields(protocol)]
    return [name for name in vars(protocol) if not name.startswith("_")]


def methods(protocol: type, component: object) -> dict[str, Callable[..., Any]]:
    """Those of the protocol's methods that `component` has."""
    return {name: getattr(component, name) for name in names_of(protocol) if hasattr(component, name)}


def require_methods(key: str, protocol: type, component: object) -> None:
    if missing := [name for name in names_of(protocol) if not hasattr(component, name)]:
        raise ConfigError(f"{key}: {type(component).__name__} has no {missing[0]}() method. Add it.")


def asks_for_run(function: Callable[..., object]) -> bool:
    """Whether it has a parameter named `run` that its config or its own default does not fill."""
    if isinstance(function, partial) and "run" in function.keywords:
        return False
    try:
        found = signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):
        return False
    parameter = found.parameters.get("run")
    return parameter is not None and (parameter.default is parameter.empty or parameter.default is None)


def idle_members(components: Mapping[str, tuple[str, object]]) -> Iterator[str]:
    """A warning for each member that looks meant for runner and is not used. By key: the kind, and the object."""
    for key, (kind, component) in components.items():
        roles = [other for other, same in components.values() if same is component]
        known = [name for role in roles for protocol in _KINDS[role] for name in names_of(protocol)]
        absent = [name for name in known if not hasattr(component, name)]
        for name in _unused_names(component):
            where = f"{key}: {type(component).__name__}.{name}"
            if name in known:
                continue
            if near := get_close_matches(name, absent, n=1, cutoff=0.8):
                yield f'{where} is never used. Did you mean "{near[0]}"?'
            elif name in _HOOKS or name.startswith(_LIGHTNING):
                hooks = f"A callback's methods are {', '.join(names_of(protocols.Callback))}."
                yield f"{where} is never called on a {kind}. {_HOOKS.get(name, hooks)}"


def stray_parameters(task: object, model: nn.Module, key: str = "task") -> list[str]:
    """Where a task holds trainable parameters that are not the model's."""
    known = set(map(id, model.parameters()))

    def search(value: object, where: str, depth: int) -> Iterator[str]:
        if isinstance(value, nn.Module | nn.Parameter):
            parameters = value.parameters() if isinstance(value, nn.Module) else [value]
            if any(p.requires_grad and id(p) not in known for p in parameters):
                yield where
        elif depth:
            for name, entry in held(value):
                yield from search(entry, f"{where}.{name}", depth - 1)

    return list(search(task, key, 3))


def held(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return islice(value.items(), _MOST_SEARCHED)
    if isinstance(value, list | tuple):
        return enumerate(value[:_MOST_SEARCHED])
    if isinstance(value, partial):
        return [*held(value.func), *enumerate(value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return held(value.__self__)
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return [*used.nonlocals.items(), *used.globals.items()]
    is_own = type(value).__module__.partition(".")[0] not in _LIBRARIES
    return getattr(value, "__dict__", {}).items() if is_own else ()


def _unused_names(component: object) -> list[str]:
    """The public members of the user's own classes that none of their methods refers to."""
    own = [
        vars(kind)
        for kind in type(component).__mro__
        if kind.__module__.partition(".")[0] not in _LIBRARIES and "lightning" not in kind.__module__.split(".")[0]
    ]
    members = {name: member for namespace in own for name, member in namespace.items()}
    used = {
        word
        for name, member in members.items()
        if inspect.isfunction(member)
        for word in inspect.unwrap(member).__code__.co_names
        if word != name
    }
    return [name for name in members if not name.startswith("_") and name not in used]
