"""The code of objects that are given from Python, apart from the rest of the script or notebook that made them."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType

from runner.store.provenance.copies import digest
from runner.store.provenance.importer import own_modules

_MOST_ITEMS = 64  # of a container, which may hold a whole data set
_PLAIN = (str, bytes, int, float, type(None))


@dataclass(frozen=True)
class GivenCode:
    hash: str | None = None
    modules: tuple[str, ...] = ()  # the user's own that the objects come from


def given_code(objects: Mapping[str, object]) -> GivenCode:
    """Hashes functions by their bytecode, because a source file may be missing or may have changed since."""
    if not objects:
        return GivenCode()
    own, model = own_modules(), objects.get("model")
    parts, modules, seen = set[str](), set[str](), dict[int, object]()
    layers = getattr(type(model), "modules", lambda _: ())(model)  # A bad model is for the build to refuse.
    waiting = [*objects.values(), *layers]
    while waiting:
        if issubclass(type(thing := waiting.pop()), _PLAIN) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, ModuleType):
            modules |= {thing.__name__} & own.keys()
        elif isinstance(thing, type | FunctionType):
            module = thing.__module__
            if module in own and module != "__main__":
                modules.add(module)
            if module in own or module == "__main__" or module not in sys.modules:
                parts.add(_definition(thing))
                waiting += _reached_from(thing)
            elif wrapped := vars(thing).get("__wrapped__"):
                waiting.append(wrapped)
        else:
            waiting += _held_by(thing)
    if model is not None:
        parts.add(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(model)))
    text = "\n".join(sorted(parts))
    return GivenCode(digest(text.encode(errors="replace")) if parts else None, tuple(sorted(modules - {"__main__"})))


def _definition(thing: type | FunctionType) -> str:
    if isinstance(thing, type):
        constants = {k: v for k, v in vars(thing).items() if isinstance(v, _PLAIN) and not k.startswith("__")}
        return f"{thing.__qualname__} {[base.__qualname__ for base in thing.__bases__]} {constants}"
    defaults = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    return f"{thing.__qualname__} {_compiled(thing.__code__)} {[v for v in defaults if isinstance(v, _PLAIN)]}"


def _compiled(constant: object) -> str:
    if isinstance(constant, CodeType):
        return f"{constant.co_code.hex()} {constant.co_names} {list(map(_compiled, constant.co_consts))}"
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _reached_from(thing: type | FunctionType) -> list[object]:
    if isinstance(thing, type):
        return [*thing.__bases__, *vars(thing).values()]
    named = [thing.__globals__.get(name) for name in _names(thing.__code__)]
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # Its variable has no value yet.
            named.append(cell.cell_contents)
    named += [*(thing.__defaults__ or ()), vars(thing).get("__wrapped__")]
    # Not a script's lists and numbers, which change as its loop goes.
    return [value for value in named if callable(value) or isinstance(value, ModuleType)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _held_by(thing: object) -> list[object]:
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, list | tuple | dict) and type(thing).__module__ == "builtins":
        return list(islice(thing.values() if isinstance(thing, dict) else thing, _MOST_ITEMS))
    # Layers, transforms and data sets hold others. Anything else, such as a logger, may hold the whole program.
    holds = callable(thing) or hasattr(type(thing), "__getitem__") or type(thing).__module__ == "__main__"
    attributes = vars(thing) if holds and inspect.getattr_static(thing, "__dict__", None) else {}
    return [type(thing), *attributes.values()]
