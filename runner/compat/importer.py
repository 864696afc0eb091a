"""Making each old path in `runner.store.moved` importable."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from runner.store.moved import MODULES, NAMES, current_path

_OLD_MODULES = {f"runner.{name}" for name in (*MODULES, *NAMES)}
_OLD_PACKAGES = {"runner.adapters", "runner.build", "runner.data.language"}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _OLD_PACKAGES:
            return ModuleSpec(name, _Forwarding(None), is_package=True)
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Forwarding(spec.loader)
        return spec


class _Forwarding(Loader):
    """Loads what is left of a module, if anything, and has it look up the rest when that is asked for."""

    def __init__(self, own: Loader | None) -> None:
        self.own = own

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("runner.")

        def forward(name: str) -> object:
            if name == "__all__" and not self.own:
                whole = vars(import_module(f"runner.{MODULES[old]}")) if old in MODULES else {}
                return [name for name in {**whole, **NAMES.get(old, {})} if not name.startswith("_")]
            home, _, renamed = current_path(f"runner.{old}.{name}").rpartition(".")
            if home == module.__name__ or name.startswith("__"):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(import_module(home), renamed)

        vars(module)["__getattr__"] = forward
        if self.own:
            self.own.exec_module(module)
