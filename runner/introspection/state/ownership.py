"""Which attributes are a user's, and which belong to a library or to a `state_dict`. The classes' code tells."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType

from torch import nn

from runner.config.checks import signature

# What these change in their own objects is a cache, or is in a `state_dict`.
_LIBRARIES = {"runner", "torch", "torchvision", "timm", "transformers", "tokenizers", "peft", "accelerate", "numpy"}
_LIBRARIES |= {"lightning", "pytorch_lightning", "lightning_fabric", "hydra", "omegaconf", "pandas", "polars", "PIL"}
# Their objects lead out of the process, so nothing in them can be put back.
OUTPUTS = {"tqdm", "rich", "matplotlib", "wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "clearml"}
OUTPUTS |= {"_io", "_thread", "threading", "multiprocessing", "concurrent", "logging", "socket", "sqlite3", "_csv"}
OUTPUTS |= {"csv", "tempfile", "subprocess", "queue", "weakref"}
_NOT_USERS = _LIBRARIES | OUTPUTS | sys.stdlib_module_names
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_STATE_METHODS = ("state_dict", "load_state_dict", "get_extra_state", "set_extra_state")


def package_of(definition: type | FunctionType) -> str:
    return str(definition.__module__).partition(".")[0]


def is_users(definition: type | FunctionType) -> bool:
    """Whether a class or function is searched for state. That holds for libraries that runner does not know, too."""
    return package_of(definition) not in _NOT_USERS


def is_users_attribute(kind: type, name: str, value: object) -> bool:
    """Of a library's object, only a setting such as `Dropout.p` is the user's, and what the user has added to it."""
    own, of_libraries, arguments = _names(kind)
    if name in _OF_EVERY_MODULE and issubclass(kind, nn.Module):
        return False
    if name in own or of_libraries is None:
        return True
    return name in arguments and isinstance(value, int | float) if name in of_libraries else not name.startswith("_")


@lru_cache(1024)
def in_state_dict(kind: type) -> frozenset[str] | None:
    """The attributes that a user's own `state_dict` or `load_state_dict` names. None: it takes them all."""
    methods = [vars(base).get(name) for base in kind.__mro__ if is_users(base) for name in _STATE_METHODS]
    names = frozenset(_words(methods))
    return None if {"__dict__", "vars"} & names else names


def globals_of(definitions: Iterable[type | FunctionType]) -> dict[str, object]:
    """The variables of modules and classes that a user's code names, there or in the helpers that it names.

    Each is under its module's or class's name. Installed packages are left out.
    """
    found: dict[str, object] = {}
    waiting = dict.fromkeys(definitions)
    done: set[object] = set()
    while waiting:
        done.add(definition := waiting.popitem()[0])
        classes = [base for base in getattr(definition, "__mro__", ()) if _is_written_by_user(base)]
        members = {f"{base.__name__}.{name}": value for base in classes for name, value in vars(base).items()}
        named = {name: value for name, value in members.items() if "._" not in name}
        for function in filter(_is_written_by_user, _functions([definition, *members.values()])):
            words = set(_words([function]))
            spaces = [function.__globals__]
            for space in spaces:  # It grows by the user's own modules, as for `helpers.count`.
                for name in words & space.keys():
                    named[f"{space['__name__']}.{name}"] = value = space[name]
                    if inspect.ismodule(value) and _is_written_by_user(value):
                        spaces += [] if any(vars(value) is each for each in spaces) else [vars(value)]
        for name, value in named.items():
            if isinstance(value, type | FunctionType):
                waiting |= {} if value in done else {value: None}
            elif not (inspect.isroutine(value) or inspect.isdatadescriptor(value) or name.endswith("__")):
                found[name] = value
    return dict(sorted(found.items()))


def _is_written_by_user(definition: type | FunctionType | ModuleType) -> bool:
    name = definition.__name__ if isinstance(definition, ModuleType) else str(definition.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] not in _NOT_USERS and "-packages" not in file


@lru_cache(1024)
def _names(kind: type) -> tuple[frozenset[str], frozenset[str] | None, frozenset[str]]:
    """The names in the user's classes; what their bases from libraries set, if any; and those bases' arguments."""
    own = [base for base in kind.__mro__ if is_users(base)]
    others = [base for base in kind.__mro__ if package_of(base) in _LIBRARIES]
    makers = [vars(base).get("__init__") for base in others]
    return (
        frozenset(_words(member for base in own for member in vars(base).values())),
        frozenset().union(*(_set_by(base) for base in others if base is not nn.Module)) if others else None,
        frozenset(name for maker in _functions(makers) for name in signature(maker).parameters),
    )


@lru_cache(1024)
def _set_by(kind: type) -> frozenset[str]:
    """The attributes that a class's methods assign, or name in a text, as for `register_buffer`."""
    steps = (step for code in _codes(vars(kind).values()) for step in dis.get_instructions(code))
    kinds = ("STORE_ATTR", "LOAD_CONST")
    return frozenset(step.argval for step in steps if step.opname in kinds and isinstance(step.argval, str))


def _functions(members: Iterable[object]) -> Iterator[FunctionType]:
    for member in members:
        if isinstance(member, property):
            yield from _functions([member.fget, member.fset])
        elif isinstance(member, staticmethod | classmethod):
            yield from _functions([member.__func__])
        elif isinstance(member, FunctionType):
            yield from (each for each in {member, inspect.unwrap(member)} if isinstance(each, FunctionType))


def _codes(members: Iterable[object]) -> list[CodeType]:
    codes = [function.__code__ for function in _functions(members)]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return codes


def _words(members: Iterable[object]) -> Iterator[str]:
    """The names and texts in the code of those that are functions."""
    for code in _codes(members):
        yield from code.co_names
        for constant in code.co_consts:
            yield from (text for text in (constant if type(constant) is tuple else [constant]) if type(text) is str)
