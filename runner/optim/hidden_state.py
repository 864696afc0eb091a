"""`checkpoint.attributes`: an optimizer's state that is not under a parameter, and that of the optimizers inside it."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.checks import signature
from runner.errors import RunError
from runner.optim.optimizer import OptimizerState, is_torchs, load_states, parameters_of
from runner.system.internals import tree_map_only
from runner.tensors.copies import host_paths, placed, snapshot
from runner.tensors.sharded import placed_like

log = logging.getLogger(__name__)
Saved = dict[str, Any]


def is_plain_value(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_plain_value, value))
    return value is None or isinstance(value, Number | str)


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those that it holds at any depth, as SAM and Lookahead do, each by its path of attributes."""
    found = {"": optimizer}

    def search(prefix: str, holder: Optimizer) -> None:
        for name, value in vars(holder).items():
            if name in ("state", "param_groups", "defaults"):
                continue
            entries = (
                value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
            )
            for path, entry in ((name, value), *((f"{name}.{key}", entry) for key, entry in entries)):
                if isinstance(entry, Optimizer) and all(entry is not known for known in found.values()):
                    found[prefix + path] = entry
                    search(f"{prefix}{path}.", entry)

    search("", optimizer)
    return {path: each for path, each in found.items() if path}


class HiddenState(OptimizerState):
    """For torch's own optimizers it holds just what `OptimizerState` does."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, key: str) -> None:
        super().__init__(optimizer, model)
        self.key, family = key, self._family()
        self.arguments = {name for each in family.values() for name in signature(type(each)).parameters}
        self.has_memory = not all(map(is_torchs, family.values()))
        self.first = {
            path: [{k: copy.deepcopy(v) for k, v in group.items() if is_plain_value(v)} for group in each.param_groups]
            for path, each in family.items()
        }
        self._waiting: Saved | None = None  # for the groups that users' code had added
        self._said: set[str] = set()

    def is_memory(self, key: str) -> bool:
        return self.has_memory and key not in (*self.arguments, "params", "param_names", "lr")

    def state_dict(self) -> Saved:
        states: dict[str, Saved] = {}
        seen: set[int] = set()  # A wrapper may share its `state` with the optimizer inside it.
        for path, each in reversed(self._family().items()):
            states[path] = self._state_of(path, each, {} if id(each.state) in seen else each.state)
            seen.add(id(each.state))
        own = states.pop("")
        for path in states:
            self._say(logging.INFO, f"checkpoint.attributes: also saving the optimizer {self._name(path)}.")
        return own | ({"inner": states} if states else {})

    def load_state_dict(self, saved: Saved) -> None:
        family, states = self._family(), {"": saved, **saved.get("inner", {})}
        for path in states.keys() - family.keys():
            log.warning(
                f"The checkpoint has the state of {self._name(path)}, which does not exist yet, so the resume is not "
                "exact. Make that optimizer in the constructor."
            )
        for path, each in reversed(family.items()):
            if path in states:
                self._load(path, each, states[path])
        self._waiting = saved if "added_groups" in saved else None

    def load_added_groups(self) -> None:
        """Call it once they are in the optimizer again."""
        if self._waiting:
            self.load_state_dict(self._waiting)
        self._waiting = None

    def _family(self) -> dict[str, Optimizer]:
        return {"": self.optimizer, **inner_optimizers(self.optimizer)}

    def _name(self, path: str) -> str:
        return f"{self.key}.{path}" if path else self.key

    def _tensors(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The model's parameters, and by their places any copies of them that `optimizer` updates instead."""
        known = set(self.parameters.values())
        copies = {f"#{place}": p for place, p in enumerate(parameters_of(optimizer)) if p not in known}
        return {**self.parameters, **copies}

    def _state_of(self, path: str, optimizer: Optimizer, state: Mapping[Any, Any]) -> Saved:
        tensors, first = self._tensors(optimizer), self.first.get(path, [])
        groups = [
            self._changed(optimizer, group, first[number] if number < len(first) else {})
            for number, group in enumerate(optimizer.param_groups)
        ]
        known = set(tensors.values())
        other = {key: value for key, value in state.items() if key not in known and self._can_save(path, key, value)}
        more = {
            "added_groups": groups[len(first) :],
            "copies": {name: tensor for name, tensor in tensors.items() if name not in self.parameters},
            "other": other,
            "on_host": host_paths(other),
        }
        by_name = {name: state[p] for name, p in tensors.items() if p in state}
        return {"state": by_name, "groups": groups[: len(first)]} | {key: value for key, value in more.items() if value}

    def _changed(self, optimizer: Optimizer, group: Saved, first: Saved) -> Saved:
        """What an optimizer has written into a group. The rest comes from the config, which a resume may change."""
        if is_torchs(optimizer):
            return {}
        return {
            key: value
            for key, value in group.items()
            if self.is_memory(key)
            if not (key in first and is_plain_value(value) and value == first[key])
        }

    def _can_save(self, path: str, key: object, value: object) -> bool:
        where = f"{self._name(path)}.state[{key!r}]" if is_plain_value(key) else f"An entry of {self._name(path)}.state"
        try:
            if not is_plain_value(key):
                raise RunError
            snapshot(value, where, lambda tensor: tensor)
        except RunError:
            self._say(
                logging.WARNING,
                f"{where} cannot be saved, so a resume will not be exact. Keep tensors, numbers, lists and dicts "
                "there, under a parameter or a name.",
            )
            return False
        self._say(logging.INFO, f"checkpoint.attributes: also saving {where}.")
        return True

    def _load(self, path: str, optimizer: Optimizer, saved: Saved) -> None:
        tensors, held = self._tensors(optimizer), parameters_of(optimizer)
        memories = [*saved["groups"], *saved.get("added_groups", ())]
        if len(saved["groups"]) == len(self.first.get(path, ())):
            for group, memory in zip(optimizer.param_groups, memories, strict=False):
                group.update(tree_map_only(Tensor, Tensor.detach, memory))
        for name, value in saved.get("copies", {}).items():
            if name in tensors:
                tensors[name].detach().copy_(placed_like(value, tensors[name]))
        members = set(held)
        states = {p: saved["state"][name] for name, p in tensors.items() if name in saved["state"] and p in members}
        if inner_optimizers(optimizer):  # A wrapper's `load_state_dict` often stands for that of the inner one.
            optimizer.state.update({p: _for_parameter(state, p) for p, state in states.items()})
        else:
            with _links_kept(optimizer):
                load_states(optimizer, states)
            for p, state in states.items():  # torch has given every tensor the type of its parameter.
                optimizer.state[p].update(_for_parameter(_were_cast(state, optimizer.state[p]), p))
        other = tree_map_only(Tensor, Tensor.detach, saved.get("other", {}))
        optimizer.state.update(placed(other, saved.get("on_host", ()), held[0].device))

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)


def _were_cast(saved: Saved, loaded: Saved) -> Saved:
    pairs = ((key, value, loaded.get(key)) for key, value in saved.items() if isinstance(value, Tensor))
    return {key: value for key, value, found in pairs if isinstance(found, Tensor) and found.dtype != value.dtype}


def _for_parameter(saved: Saved, parameter: Tensor) -> Saved:
    def place(tensor: Tensor) -> Tensor:
        return placed_like(tensor, parameter).detach().to(parameter.device)

    return {key: tree_map_only(Tensor, Tensor.detach if key == "step" else place, v) for key, v in saved.items()}


@contextmanager
def _links_kept(optimizer: Optimizer) -> Iterator[None]:
    """`load_state_dict` makes new groups and a new `state`, and a wrapper that shares them would keep the old ones."""
    groups, state = optimizer.param_groups, optimizer.state
    yield
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        old.update(new)
    if optimizer.param_groups is not groups:
        optimizer.param_groups = groups
    if optimizer.state is not state:
        state.clear()
        state.update(optimizer.state)
        optimizer.state = state
