"""The part of a checkpoint that holds the attributes which have changed since training began."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from runner.checkpoint.attributes.decoding import Decoder, Misfit
from runner.checkpoint.attributes.encoding import Encoder, digest
from runner.checkpoint.attributes.search import Search
from runner.config.tree import under
from runner.errors import listed
from runner.introspection.state.holders import assign
from runner.parallel.group import Group
from runner.store.record import FoundAttributes

log = logging.getLogger(__name__)
SPARE_BYTES = 256 * 2**20  # what a rank may save, beside as much as the model's weights
_ABOUT = ""  # the entry that is no attribute
_DELETED = ("deleted",)
_FIX = "Keep such state in tensors, numbers, lists and dicts, or save it in a state_dict of your own."


class Attributes:
    """Every rank makes the same calls. Nothing is looked at in a step: only at the start, and when saving."""

    def __init__(
        self,
        roots: Mapping[str, object],
        ignored: Sequence[object],
        group: Group,
        configured: Callable[[str], object],
        most_bytes: int,
    ) -> None:
        """`roots` are named by their config keys, and `configured` gives the config's value for such a key."""
        self.roots, self.ignored, self.group = roots, ignored, group
        self.configured, self.most_bytes = configured, most_bytes
        self.start: Search | None = None
        self.digests: dict[str, bytes] = {}  # of the slots at the start
        self.originals: dict[int, object] = {}  # the objects in them, which are kept so that no other gets their id
        self.changed: set[str] = set()  # slots that are saved from now on, whatever their value
        self.found: FoundAttributes = {"saved": [], "unsaved": []}
        self._loaded: dict[str, Any] = {}
        self._from_cpu = False

    @contextmanager
    def around_at_start(self) -> Iterator[None]:
        """Callbacks make objects in `at_start`, also after a resume. So the saved values are put in once more."""
        self._note_start()
        before = self.digests
        yield
        made = self._note_start()
        # Numbers and texts are left to `at_start`, since they often come from the clock or the run's length.
        self.changed |= {name for name in made if self.digests[name] != before.get(name)}
        self.finish_loading()

    def finish_loading(self) -> None:
        for name, why in self._put().items():
            log.warning(f"{name} was saved, but cannot be restored: {why}. Results may differ from the original run's.")
        self._loaded = {}

    def _note_start(self) -> list[str]:
        """Returns the slots that have arrays or generators, and can be saved."""
        self.start = search = Search(self.roots, self.ignored, whole=self.changed)
        self.digests, self.originals, with_arrays = {}, {}, []
        for name, slot in search.slots.items():
            encoder = Encoder(search.names)
            self.digests[name] = digest(encoder(name, slot.value))
            self.originals |= {number: met[0] for number, met in encoder.met.items()}
            with_arrays += [name] if encoder.has_arrays and not (encoder.problem or slot.is_global) else []
        self.originals |= {id(holder): holder for holder, _ in search.holders.values()}
        return with_arrays

    def state_dict(self) -> dict[str, Any]:
        if self.start is None:
            return {}
        search = Search(self.roots, self.ignored, self.start, self.changed)
        groups, problems = self._changes(search, self.start)
        state: dict[str, Any] = {}
        encoder = Encoder(search.names, self.originals)
        for name in (name for group, names in groups.items() if group not in problems for name in names):
            state[name] = encoder(name, search.slots[name].value) if name in search.slots else _DELETED
        lost = self._report([group for group in groups if group not in problems], problems)
        if state or lost:
            numbers = {name: value for name in state if isinstance(value := self.configured(name), int | float)}
            about = {"said": self.found, "lost": lost, "configured": numbers, "kinds": self._kinds()}
            state[_ABOUT] = about | {"on_cpu": self.group.device.type == "cpu"}
        return state

    def _changes(self, search: Search, start: Search) -> tuple[dict[str, list[str]], dict[str, str]]:
        """By group: the slots that have changed, and why some cannot be saved. A group is saved whole or not at all."""
        groups: dict[str, list[str]] = defaultdict(list)
        problems: dict[str, str] = {}
        sizes: dict[str, int] = defaultdict(int)
        unseen: dict[str, str] = {}
        for name, slot in search.slots.items():
            encoder = Encoder(search.names)
            encoded = encoder(name, slot.value)
            if encoder.unseen:
                unseen[slot.group] = encoder.unseen
            is_moving = isinstance(slot.value, Iterator) and encoder.unseen
            if name in self.changed or is_moving or digest(encoded) != self.digests.get(name):
                self.changed.add(name)
                groups[slot.group].append(name)
                sizes[slot.group] += encoder.bytes
                if problem := "it is a global variable" if slot.is_global else encoder.problem:
                    problems.setdefault(slot.group, problem)
        for name in sorted((start.slots.keys() | self.changed) - search.slots.keys() - search.holders.keys()):
            holder, _, key = name.rpartition(".")
            if holder in search.holders and not hasattr(search.holders[holder][0], key):
                groups[search.holders[holder][1] or name].append(name)
        for group in filter(groups.__contains__, unseen):
            problems.setdefault(group, f"runner cannot look into its {unseen[group]}")
        room = self.most_bytes
        for group in sorted(sizes.keys() - problems.keys(), key=lambda group: (sizes[group], group)):
            if (room := room - sizes[group]) < 0:
                problems[group] = (
                    f"its {sizes[group] / 2**20:,.0f} MiB would take the attributes past {self.most_bytes / 2**20:,.0f}"
                )
        return groups, problems

    def _report(self, saved: list[str], problems: dict[str, str]) -> list[str]:
        """Say what is new on any rank. Returns all that this checkpoint lacks."""
        ranks = self.group.gather((saved, problems))
        if new := list(dict.fromkeys(name for own, _ in ranks for name in own if name not in self.found["saved"])):
            self.found["saved"] += new
            log.info(
                f"Checkpoints also hold what has changed outside any state_dict: {listed(new)}. "
                "checkpoint.attributes=false turns that off."
            )
        reasons = {name: why for _, own in ranks for name, why in own.items() if name not in self.found["unsaved"]}
        self.found["unsaved"] += reasons
        for why in dict.fromkeys(reasons.values()):
            names = listed(name for name in reasons if reasons[name] == why)
            fix = "Make it an attribute of the model, task or callback." if "global" in why else _FIX
            log.warning(f"{names}: this changes in training, and a resume would lose it, because {why}. {fix}")
        return list(dict.fromkeys(name for _, own in ranks for name in own))

    def _kinds(self) -> dict[str, str]:
        return {name: getattr(root, "__name__", None) or _plain_name(root) for name, root in self.roots.items()}

    def load_state_dict(self, state: dict[str, Any], to_train: bool = True) -> None:
        """A part that has been replaced starts afresh, and a number that the config has changed takes its new value."""
        if not state:
            return
        about, kinds = state[_ABOUT], self._kinds()
        roots = [name for name, kind in about["kinds"].items() if kinds.get(name) == kind]
        overridden = [name for name, value in about["configured"].items() if self.configured(name) != value]
        for name in overridden:
            log.info(f"{name} starts from its new value in the config, not from the one that training had reached.")
        self._loaded = {name: each for name, each in state.items() if under(name, *roots) and name not in overridden}
        self._from_cpu, self.found = about["on_cpu"], copy.deepcopy(about["said"])
        of_globals = [name for name in about["lost"] if to_train and not under(name, *about["kinds"])]
        if lost := [name for name in about["lost"] if under(name, *roots)] + of_globals:
            log.warning(f"The checkpoint could not hold {listed(lost)}, so results may differ from the original run's.")
        self.changed |= self._loaded.keys()
        self._put()

    def _put(self) -> dict[str, str]:
        """Put the loaded values in place. Returns why, for those that have none."""
        if not self._loaded:
            return {}
        search, misfits = Search(self.roots, self.ignored, whole=self.changed), {}
        decoder = Decoder(search.named, self.group.device, self._from_cpu)
        for name, encoded in self._loaded.items():
            slot, (path, _, key) = search.slots.get(name), name.rpartition(".")
            if slot is None and path not in search.holders:
                misfits[search.slots[path].group if path in search.slots else path] = "it is not there at the start"
                continue
            holder, place = (slot.holder, slot.key) if slot else (search.holders[path][0], key)
            if isinstance(encoded, tuple) and encoded[0] == _DELETED[0]:
                with suppress(AttributeError):
                    delattr(holder, key)
                continue
            try:
                with torch.no_grad():
                    value = decoder(name, encoded, slot and slot.value)
                if slot is None or value is not slot.value:
                    assign(holder, place, value)
            except (Misfit, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
                misfits[name] = str(error)
        return misfits


def _plain_name(root: object) -> str:
    return type(root).__name__.removeprefix("FSDP")  # Sharding gives a module a subclass.
