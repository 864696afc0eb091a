"""Walking from the model, the tasks and the callbacks to every attribute that may hold state."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType

from torch import nn

from runner.introspection.state.holders import STATE, Container, Key, is_holder, is_outside, members
from runner.introspection.state.ownership import globals_of, is_users, package_of
from runner.system.internals import buffer_slots

_MOST_HOLDERS, _DEEPEST = 100_000, 50


@dataclass(frozen=True)
class Slot:
    """A place whose value is compared and saved as a whole."""

    holder: object
    key: Key
    value: object
    group: str  # the attribute that it is in, as messages name it
    is_global: bool = False


class Search:
    def __init__(
        self,
        roots: Mapping[str, object],
        ignored: Iterable[object],
        start: "Search | None" = None,
        whole: Collection[str] = (),
    ) -> None:
        """`roots` have their `state_dict` in the checkpoint. Only what the search at the `start` went into is entered,
        because a resume has no place for the parts of anything newer. The slots in `whole` are not entered.
        """
        self.start, self.whole = start, whole
        self.slots: dict[str, Slot] = {}
        self.holders: dict[str, tuple[object, str]] = {}  # each with its group
        self.forms: dict[str, object] = {}
        self.named: dict[str, object] = {f"data/{number}": each for number, each in enumerate(ignored)}
        for name, root in roots.items():
            for path, layer in root.named_modules(prefix=name) if isinstance(root, nn.Module) else [(name, root)]:
                self.named.setdefault(path, layer)
                if isinstance(layer, nn.Module):
                    tensors = dict(layer.named_parameters(recurse=False)) | buffer_slots(layer)[0]
                    self.named |= {f"{path}.{key}": tensor for key, tensor in tensors.items() if tensor is not None}
        self.names = {id(value): name for name, value in reversed(self.named.items())}
        self._definitions: dict[type | FunctionType, None] = {}
        for name, value in list(self.named.items()):
            if self.names[id(value)] == name and (name in roots or isinstance(value, nn.Module)):
                self._enter(name, value, None, 0)
        for name, value in globals_of(self._definitions).items():
            if name not in self.slots and name not in self.holders:
                self._visit(name, Slot(None, name, value, name, is_global=True), 0)

    def _enter(self, name: str, holder: object, through: Slot | None, depth: int) -> None:
        """A root, or a layer of one, is reached `through` no slot. Each of its attributes is a group."""
        self.holders[name], self.forms[name] = (holder, through.group if through else ""), _form(holder)
        self.named[name], self.names[id(holder)] = holder, name
        definition = holder if isinstance(holder, FunctionType) else type(holder)
        if is_users(definition):
            self._definitions[definition] = None
        is_metric = any(package_of(base) == "torchmetrics" for base in type(holder).__mro__)  # Users know it as one.
        for key, value in members(holder, is_saved=through is None).items():
            path = f"{name}.{key}"
            if self.names.get(id(value)) != path:
                group, is_global = (
                    (through.group, through.is_global) if through else (name if is_metric else path, False)
                )
                self._visit(path, Slot(holder, key, value, group, is_global), depth + 1)

    def _visit(self, name: str, slot: Slot, depth: int) -> None:
        value = slot.value
        may_enter = depth < _DEEPEST and len(self.holders) < _MOST_HOLDERS and name not in self.whole
        if may_enter and slot.key != STATE and id(value) not in self.names and self._is_entered(name, value):
            self._enter(name, value, slot, depth)
        elif not is_outside(value):
            self.slots[name] = slot

    def _is_entered(self, name: str, value: object) -> bool:
        if self.start is None:
            return is_holder(value)
        if name not in self.start.holders or self.start.forms[name] != _form(value):
            return False
        # A fresh copy, as of a target network, takes the place of the one that it replaces.
        is_copy = not isinstance(value, Container) and id(value) not in self.start.names
        return is_copy or value is self.start.holders[name][0]


def _form(holder: object) -> object:
    """What another holder must share with this one to take its place."""
    if isinstance(holder, Container):
        return list(holder) if isinstance(holder, dict) else len(holder)
    return holder.__code__ if isinstance(holder, FunctionType) else type(holder)
