"""Which samples `eval` scores: the run's own data keeps its split, and other data is scored whole."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from runner.build.blueprint import Blueprint, Part
from runner.build.experiment import Subject, make_dataset
from runner.build.facts import Facts
from runner.build.fingerprints import fingerprint
from runner.errors import ConfigError
from runner.inference.locations import CUT, FOLDER, TABLE, VOC, Node, location, pointed_at, whole
from runner.protocols import Dataset
from runner.record import Fingerprint, RunRecord
from runner.seeding import seed_everything

log = logging.getLogger(__name__)
Split = Literal["val", "test"]


@dataclass
class ScoredData:
    """`subject` has the overrides of this command, and `trained` is the run as it was."""

    subject: Subject
    trained: Blueprint
    record: RunRecord
    split: Split

    def choose(self, path: Path | None) -> tuple[Dataset, dict[str, Any]]:
        """The data set, and what to say of it."""
        part, own = self._part(self.subject.blueprint), self._part(self.trained)
        if part is None:
            fix = "Leave out --split." if path and self.split == "test" else "Name data that has it: data=<option>."
            raise ConfigError(f"data.{self.split} is not set for this run. {fix}")
        before: Node = own.node if own else {}
        node = self._with_own_split(part.node, before)
        if path is None and node.get("_target_") == TABLE:
            path = self._other_table(node, before)
        node = pointed_at(node, path) if path else node
        place = location(node)
        if place and (path or place != location(before)):
            node = self._elsewhere(part, node, before)
        dataset = self._make(part, node)
        found = fingerprint(dataset)
        is_own = self._question(found, node, is_named=bool(path) or node != before)
        return dataset, {
            "path": place and str(place),
            "part": (node.get("split", self.split) or "all") if place else self.split,
            "same_as_in_training": is_own,
            "fingerprint": found["items"],
        }

    @property
    def _known(self) -> dict[str, Fingerprint]:
        return self.record["data"]["splits"] if "data" in self.record else {}

    def _part(self, blueprint: Blueprint) -> Part | None:
        """Without data.test, a reader of named splits reads the one named test."""
        val = blueprint.data.get("val")
        if self.split not in blueprint.data and val and val.node.get("_target_") in (FOLDER, VOC):
            return replace(val, node=val.node | {"split": "test"})
        return blueprint.data.get(self.split)

    def _make(self, part: Part, node: Node) -> Dataset:
        # One's own data set may draw its content or its split from the seed, as it did in training.
        seed_everything(self.trained.settings.seed)
        if self._draws_at_random:
            for earlier in ("train", "val")[: 1 + (self.split == "test")]:
                with suppress(ConfigError, KeyError):  # If it is gone, the fingerprint shows whether that mattered.
                    make_dataset(self.trained.data[earlier], self.subject.facts)
        return make_dataset(replace(part, node=node), self.subject.facts, model=self.subject.model)

    @property
    def _draws_at_random(self) -> bool:
        return self.split in self._known and self._known[self.split]["source"] is None

    def _with_own_split(self, node: Node, before: Node) -> Node:
        if node.get("_target_") not in CUT or node["_target_"] != before.get("_target_"):
            return node
        if node.get("val_share") != before.get("val_share"):
            raise ConfigError(
                f"data.val_share: the run held out {before.get('val_share')} of its data, and another share could "
                "score samples that it trained on. Leave it out; other data is scored whole."
            )
        if node.get("seed") != before.get("seed"):
            log.warning(f"The split stays that of the run's seed={before.get('seed')}: another has training samples.")
            return node | {"seed": before.get("seed", 0)}
        return node

    def _other_table(self, node: Node, before: Node) -> Path | None:
        """A new data.path that the run's data.val_path would hide, unless it is only the training file, moved."""
        if not node.get("val_path") or node["val_path"] != before.get("val_path") or node["path"] == before["path"]:
            return None
        path = Path(node["path"]).expanduser().resolve()
        moved = self._make(self.trained.data["val"], whole(pointed_at(node, path)))
        return None if self._is_training_source(fingerprint(moved), node, is_cut=False) else path

    def _elsewhere(self, part: Part, node: Node, before: Node) -> Node:
        everything = whole(node)
        if everything == node or node["_target_"] not in CUT or node["_target_"] != before.get("_target_"):
            return everything
        if before.get("val_path") or node["split"] != "val":
            return everything
        if not self._is_training_source(fingerprint(self._make(part, everything)), node, is_cut=True):
            return everything
        log.info(f"{location(node)} is the run's own data, so only its validation part is scored.")
        return node | {"path": str(location(node)), "val_path": None} if node["_target_"] == TABLE else node

    def _is_training_source(self, found: Fingerprint, node: Node, is_cut: bool) -> bool:
        """Whether the run trained on this collection: on a part of it if `is_cut`, or else on all."""
        known, train = self._known.get("train"), self.trained.data["train"]
        # A run from before fingerprints has its files if they are still there, or else what it noted of them.
        if not known and (place := location(train.node)) and place.exists():
            known = fingerprint(make_dataset(train, self.subject.facts))
        if known:
            return (known["source"], known["is_cut"]) == (found["source"], is_cut)
        moved = replace(train, node=train.node | {key: node[key] for key in ("root", "path") if key in node})
        try:
            Facts(self.record["facts"]).learn_from(make_dataset(moved, self.subject.facts))
        except ConfigError:
            return False
        log.warning("The run has no fingerprint of its data. This data has the same size and facts, and counts as it.")
        return True

    def _question(self, found: Fingerprint, node: Node, is_named: bool) -> bool | None:
        """Whether these are the samples that the run scored, if that is known. It says where they may be unfit."""
        known, key = self._known.get(self.split), f"data.{self.split}"
        if known and known["items"] == found["items"]:
            return True
        place, train = location(node), self.trained.data["train"].node
        if known and found["is_cut"] and found["source"] != known["source"]:
            raise ConfigError(
                f"{place} has changed since the run, so cutting its split again could score training samples.\n"
                "Restore it, or name data to score whole with --data PATH."
            )
        has_training = self._known and found["source"] and found["source"] == self._known["train"]["source"]
        if has_training or (node.get("split") == "all" and place == location(train)):
            log.warning(f"{place or key} holds the run's training data, and samples of that may be scored.")
        elif not place and self.subject.settings.seed != self.trained.settings.seed:
            log.warning(f"If the seed decides the split of {key}, this one has samples that the run trained on.")
        elif known and not is_named:
            log.warning(f"{key} has changed since the run, so the result is not comparable with the run's.")
        return False if known else None
