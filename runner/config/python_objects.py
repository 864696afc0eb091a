"""Objects given from Python in the place of config nodes."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial

from runner.config.tree import under
from runner.errors import ConfigError

GIVEN = "_given_"  # In the stored config, such a node is {GIVEN: the object's name}.
# The config key that each argument of `runner.train` stands for.
_KEYS = {name: name for name in ("model", "task", "sampler", "optimizer", "frozen")}
_KEYS |= {name: f"data.{name}" for name in ("train", "val", "test", "collate")} | {"data": "data.module"}
GivenCallbacks = Mapping[str, object] | Sequence[object]


def by_key(callbacks: GivenCallbacks | None, **arguments: object) -> dict[str, object]:
    """The API's arguments by the config keys that they stand for."""
    objects = {_KEYS[name]: value for name, value in arguments.items() if value is not None}
    val = objects.get("data.val")
    if isinstance(val, dict) and any(isinstance(name, str) for name in val):  # With numbers for keys it is a data set.
        if odd := [name for name in val if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name))]:
            raise ConfigError(
                f"val: {odd[0]!r} is not a valid name for a validation set. Use only letters, digits, _ and -."
            )
        del objects["data.val"]
        objects |= {f"data.val.{name}": dataset for name, dataset in val.items()}
    frozen = objects.pop("frozen", {})
    if not (isinstance(frozen, Mapping) and all(isinstance(name, str) and name.isidentifier() for name in frozen)):
        raise ConfigError('frozen: give a dict such as {"teacher": model}, with only letters, digits and _ in a name.')
    objects |= {f"frozen.{name}": model for name, model in frozen.items()}
    for name in ("task", "collate"):
        value = arguments.get(name)
        if value is not None and (isinstance(value, type) or not callable(value)):
            raise ConfigError(f"{name}: give a function, or an object that can be called, not {value!r}.")
    _check_optimizer(objects.get("optimizer"))
    return objects | {f"callbacks.{name}": callback for name, callback in _named(callbacks).items()}


def argument_for(key: str) -> str:
    return next((name for name, own in _KEYS.items() if under(key, own)), "callbacks")


def replaced_by(key: str) -> str:
    """The key whose config an object takes the place of. Named sets replace all of data.val."""
    return "data.val" if under(key, "data.val") else key


def name_of(component: object) -> str:
    while isinstance(component, partial):
        component = component.func
    named = component if inspect.isroutine(component) else type(component)
    return f"{named.__module__}.{named.__qualname__}"


def _check_optimizer(given: object) -> None:
    example = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"
    if hasattr(given, "param_groups"):
        raise ConfigError(
            f"optimizer: give a function that makes the {type(given).__name__}, as in {example}. runner may first "
            "move, shard or copy the model, and an optimizer that exists already would keep the old parameters."
        )
    is_class = isinstance(given.func if isinstance(given, partial) else given, type)
    if given is not None and (is_class or not callable(given)):
        raise ConfigError(f"optimizer: give a function of the model, as in {example}, not {given!r}.")


def _named(callbacks: GivenCallbacks | None) -> dict[str, object]:
    if isinstance(callbacks, Mapping):
        if odd := [name for name in callbacks if not (isinstance(name, str) and name.isidentifier())]:
            raise ConfigError(f"callbacks: {odd[0]!r} cannot be a config key. Use letters, digits and _.")
        return dict(callbacks)
    if callbacks is not None and not isinstance(callbacks, list | tuple):
        raise ConfigError(f"callbacks: give a list or a dict of callbacks, not a {type(callbacks).__name__}.")
    named: dict[str, object] = {}
    for callback in callbacks or ():
        name = type(callback).__name__.lower()
        named[f"{name}_{len(named)}" if name in named else name] = callback
    return named
