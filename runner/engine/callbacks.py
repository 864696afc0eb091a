"""Calling users' callbacks."""

from collections.abc import Callable
from typing import Any

from runner.engine.run import Run
from runner.errors import ConfigError, suggestion
from runner.introspection.members import methods, names_of
from runner.protocols import Callback

METHODS = tuple(names_of(Callback))


class Callbacks:
    def __init__(self, named: dict[str, Any]) -> None:
        self.named: dict[str, object] = {}
        self.calls: dict[str, dict[str, Callable[[Run], None]]] = {method: {} for method in METHODS}
        for name, callback in named.items():
            self._add(name, callback)

    def _add(self, name: str, callback: object) -> None:
        if isinstance(callback, type):
            raise ConfigError(f"callbacks.{name}: {callback.__name__} is a class. Give an instance of it.")
        if not (found := methods(Callback, callback)):
            near = (suggestion(member, METHODS) for member in dir(callback) if not member.startswith("_"))
            raise ConfigError(
                f"callbacks.{name}: {type(callback).__name__} would never be called. "
                f"Give it one of these methods: {', '.join(METHODS)}. "
                f"{next((text for text in near if text.startswith('Did')), '')}".strip()
            )
        self.named[name] = callback
        for method, function in found.items():
            self.calls[method][f"{method}/{name}"] = function

    def has(self, method: str) -> bool:
        return bool(self.calls[method])

    def call(self, method: str, run: Run) -> None:
        for function in self.calls[method].values():
            function(run)
