"""Calling users' callbacks."""

from collections.abc import Callable, Sequence
from typing import Any

from runner.engine.objective import Update
from runner.engine.run import Run
from runner.errors import ConfigError, suggestion
from runner.introspection.members import methods, names_of
from runner.protocols import Callback
from runner.system.seeding import Stream, derive, random_state_kept, reseed
from runner.tensors.sharded import is_sharded, placed_like

METHODS = tuple(names_of(Callback))
Call = Callable[[Run], None]


class Callbacks:
    def __init__(self, named: dict[str, Any]) -> None:
        self.named: dict[str, object] = {}
        self.calls: dict[str, dict[str, Call]] = {method: {} for method in METHODS}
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

    def wrap(self, method: str, wrapper: Callable[[str, str, Call], Call]) -> None:
        """`wrapper` gets each callback's key, `method` and its function."""
        calls = self.calls[method]
        calls |= {name: wrapper(f"callbacks.{name.partition('/')[2]}", method, call) for name, call in calls.items()}

    def has(self, method: str) -> bool:
        return bool(self.calls[method])

    def call(self, method: str, run: Run) -> None:
        for function in self.calls[method].values():
            function(run)


class BeforeUpdate:
    """Calls `before_update`, so that the gradients stay the same on all ranks and fit the optimizers' kernels."""

    def __init__(self, callbacks: Callbacks, run: Run, seed: int) -> None:
        self.callbacks, self.run, self.seed = callbacks, run, seed
        # Copies of a gradient need the same noise, and shards of one need their own.
        self.shard = run.group.rank if any(map(is_sharded, run.model.parameters())) else 0
        self.step, self.calls = -1, 0  # in that step

    def __call__(self, step: int, updates: Sequence[Update]) -> None:
        run, device = self.run, self.run.group.device
        self.step, self.calls = step, self.calls + 1 if step == self.step else 0
        run.updating = tuple(update.name for update in updates if update.name)
        with random_state_kept(device):
            reseed(derive(self.seed, Stream.UPDATE, step, self.calls, self.shard), device)
            self.callbacks.call("before_update", run)
        run.updating = ()
        for parameter in (parameter for update in updates for parameter in update.parameters):
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or is_sharded(gradient):
                continue
            if gradient.stride() != parameter.stride():  # A fused kernel walks both as flat memory.
                parameter.grad = placed_like(gradient.detach(), parameter)
