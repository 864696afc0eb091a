"""Which samples `eval` scores: the run's own data keeps its split, and other data is scored whole."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from runner.assembly.blueprint import Blueprint, Part
from runner.assembly.data.facts import Facts, is_stream
from runner.assembly.data.fingerprints import fingerprint, is_deep
from runner.assembly.data.image_sets import with_layout
from runner.assembly.data.leaks import warn_of_leaks
from runner.assembly.data.splits import BOXES, FOLDER, HELD_OUT, MASKS, ROWS, SPLITTING, FoldPart, split_parts
from runner.assembly.experiment import Components, make_dataset
from runner.config.names import builtin_value
from runner.errors import ConfigError
from runner.inference.box_locations import Node, as_test
from runner.inference.locations import location, pointed_at, source_with, whole
from runner.protocols import Dataset
from runner.store.record import Fingerprint, RunRecord
from runner.system.seeding import seed_everything

log = logging.getLogger(__name__)
Split = Literal["train", "val", "test"]


def described(path: Path | None, part: str, is_same: bool | None, fingerprint: str) -> dict[str, Any]:
    """What evaluations.jsonl records of the data that was scored."""
    return {"path": path and str(path), "part": part, "same_as_in_training": is_same, "fingerprint": fingerprint}


def _plain_val(blueprint: Blueprint) -> Part | None:
    """data.val, even where a fold has taken its place."""
    return with_layout(blueprint.config, blueprint.data["val"]) if "val" in blueprint.data else None


@dataclass
class ScoredData:
    """Chooses what to score. `components` has this command's overrides, and `trained` is the run as it was."""

    components: Components
    trained: Blueprint
    record: RunRecord
    split: str  # val, val.<set> or test
    _last: tuple[Part, Dataset] | None = None

    def choose(self, path: Path | None) -> tuple[Dataset, dict[str, Any]]:
        """The data set, and what to say of it."""
        self._require_same_split()
        part, own = self._part(self.components.blueprint), self._part(self.trained)
        if isinstance(part, FoldPart) and isinstance(own, FoldPart):
            if fold := self._own_fold(part, own, path):
                return fold
            part, own = _plain_val(self.components.blueprint), _plain_val(self.trained)
        if part is None:
            fix = "Leave out --split." if path and self.split == "test" else "Name data that has it: data=<option>."
            raise ConfigError(f"data.{self.split} is not set for this run. {fix}")
        before: Node = own.node if own else {}
        node = self._with_own_split(part.node, before)
        if path is None and node.get("_target_") in ROWS:
            path = self._other_table(node, before)
        node = pointed_at(node, path, before) if path else node
        place = location(node)
        if place and (path or place != location(before) or node.get("labels") != before.get("labels")):
            node = self._elsewhere(part, node, before)
        dataset = self._make(part, node)
        found = self._fingerprint(dataset)
        is_whole = node.get("_target_") == HELD_OUT and node.get("val_share") == 1
        if is_whole and path and source_with(self.trained.data["train"].node, path):
            log.warning(f"{path} holds the run's training data, and samples of that may be scored.")
        is_own = self._compare_with_run(found, node, is_named=bool(path) or node != before)
        if is_stream(dataset) and dataset.repeats is False:
            is_own = None
        if (path or node != before) and not is_own and self.split != "train":
            self._warn_of_leaks(str(place or path or f"data.{self.split}"), dataset)
        side = self.split.partition(".")[0]
        side = (node.get("split", side) or "all") if place else "all" if is_whole else side
        return dataset, described(place or path, side, is_own, found["items"])

    def _warn_of_leaks(self, name: str, dataset: Dataset) -> None:
        """This reads the training set again, if it is a built-in one."""
        train = split_parts(self.trained)["train"]
        is_wanted = builtin_value(self.components.config, "data.check_overlap")
        if not (is_wanted and train.target in (FOLDER, *ROWS, MASKS, *BOXES)):
            return
        was_disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # The run has said what there is to say of it.
        try:
            trained_on = make_dataset(
                train.with_arguments(verify=False) if train.target == FOLDER else train, self.components.facts
            )
        except (ConfigError, OSError):
            trained_on = None
        finally:
            logging.disable(was_disabled)
        known = self._known.get("train")
        if trained_on is None or (known and known["items"] != self._fingerprint(trained_on)["items"]):
            log.info(f"The training data has moved or changed, so {name} is not searched for copies of it.")
        else:
            warn_of_leaks(self.components, trained_on, {name: dataset})

    def _require_same_split(self) -> None:
        now, before = self.components.blueprint, self.trained
        for key in ("data.folds", "data.fold", "data.test_share", "data.split_by", "data.split_as", "data.keep_groups"):
            new, old = builtin_value(now.config, key), builtin_value(before.config, key)
            if new != old and (new is not None or now.data["train"].node == before.data["train"].node):
                raise ConfigError(
                    f"{key}: the run had {'none' if old is None else old}, and another value could score samples that "
                    "it trained on. Leave it out; other data is scored whole."
                )

    def _own_fold(self, part: FoldPart, own: FoldPart, path: Path | None) -> tuple[Dataset, dict[str, Any]] | None:
        """The run's fold, wherever its data has moved. None if the command names other data."""
        now, before = (
            (blueprint.config["data"].get("val") or {}) | {"seed": None}
            for blueprint in (self.components.blueprint, self.trained)
        )
        if path is None and part.node == own.node and now != before:
            return None
        node = pointed_at(part.node, path, own.node) if path else part.node
        place, known = location(node), self._known["val"]
        is_elsewhere = bool(path) or place != location(own.node) or node.get("labels") != own.node.get("labels")
        seed_everything(self.trained.settings.seed)
        try:
            dataset = make_dataset(replace(part, node=node), self.components.facts, model=self.components.model)
        except ConfigError:
            if is_elsewhere:  # It is not laid out as the training data was.
                return None
            raise
        found = self._fingerprint(dataset)
        if not (is_own := found["items"] == known["items"]):
            if is_elsewhere:
                return None
            changed = f"{place or 'data.train'} has changed since the run, so its fold may hold training samples."
            if not found["sampled"] or found["samples"] != known["samples"]:
                raise ConfigError(f"{changed}\nRestore it, or name other data to score whole.")
            log.warning(changed)
        return dataset, described(place, "val", is_own, found["items"])

    def _fingerprint(self, dataset: Dataset) -> Fingerprint:
        return fingerprint(dataset, deep=is_deep(self.record.get("data")))

    @property
    def _known(self) -> dict[str, Fingerprint]:
        return self.record["data"]["splits"] if "data" in self.record else {}

    def _part(self, blueprint: Blueprint) -> Part | None:
        """Without data.test, a reader of named splits reads the one named test."""
        parts = split_parts(blueprint)
        if self.split != "test" or "test" in parts:
            return parts.get(self.split)
        val = next((part for split, part in parts.items() if split.startswith("val.")), _plain_val(blueprint))
        if val and val.target in BOXES:
            return replace(val, node=as_test(val.node))
        has_splits = val and val.target in (FOLDER, MASKS)
        return replace(val, node=val.node | {"split": "test"}) if val and has_splits else None

    def _make(self, part: Part, node: Node) -> Dataset:
        # What was read to tell whose data it is need not be read, and warned of, a second time.
        if self._last is None or self._last[0] != replace(part, node=node):
            self._last = None
            self._last = replace(part, node=node), self._make_anew(part, node)
        return self._last[1]

    def _make_anew(self, part: Part, node: Node) -> Dataset:
        # One's own data set may draw its content or its split from the seed, as it did in training.
        seed_everything(self.trained.settings.seed)
        if self.split in self._known and self._known[self.split]["source"] is None:  # It drew random numbers.
            parts = split_parts(self.trained)
            for earlier in takewhile(self.split.__ne__, parts):
                if earlier == "val" and isinstance(parts[earlier], FoldPart):  # It was made with the training set.
                    continue
                with suppress(ConfigError, KeyError):  # If it is gone, the fingerprint shows whether that mattered.
                    make_dataset(parts[earlier], self.components.facts)
        return make_dataset(replace(part, node=node), self.components.facts, model=self.components.model)

    def _with_own_split(self, node: Node, before: Node) -> Node:
        if node.get("_target_") not in (*SPLITTING, HELD_OUT) or node["_target_"] != before.get("_target_"):
            return node
        if node.get("val_share") != before.get("val_share"):
            raise ConfigError(
                f"data.val_share: the run held out {before.get('val_share')} of its data, and another share could "
                "score samples that it trained on. Leave it out; other data is scored whole."
            )
        if node.get("seed") != before.get("seed"):
            log.warning(
                f"The data is still split by the run's seed={before.get('seed')}, because another seed would put "
                "training samples among those scored."
            )
            return node | {"seed": before.get("seed", 0)}
        return node

    def _other_table(self, node: Node, before: Node) -> Path | None:
        """A new data.path that the run's data.val_path would hide, unless it is only the training file, moved."""
        if not node.get("val_path") or node["val_path"] != before.get("val_path") or node["path"] == before["path"]:
            return None
        path = Path(node["path"]).expanduser().resolve()
        moved = self._make(Part(f"data.{self.split}", node, {}), whole(pointed_at(node, path)))
        return None if self._is_training_source(self._fingerprint(moved), node, bool(node.get("test_share"))) else path

    def _elsewhere(self, part: Part, node: Node, before: Node) -> Node:
        everything = whole(node)
        if everything == node or node["_target_"] not in SPLITTING or node["_target_"] != before.get("_target_"):
            return everything
        side = node.get("side", node["split"])
        if before.get("val_path") or not (side == "val" or (side == "test" and node.get("test_share"))):
            return everything
        if not self._is_training_source(self._fingerprint(self._make(part, everything)), node, is_cut=True):
            return everything
        side = "test" if side == "test" else "validation"
        log.info(f"{location(node)} is the run's own data, so only its {side} part is scored.")
        return node | {"path": str(location(node)), "val_path": None} if node["_target_"] in ROWS else node

    def _is_training_source(self, found: Fingerprint, node: Node, is_cut: bool) -> bool:
        """Whether the run trained on this collection: on a part of it if `is_cut`, or else on all."""
        known, train = self._known.get("train"), self.trained.data["train"]
        # A run from before fingerprints has its files if they are still there, or else what it noted of them.
        if not known and (place := location(train.node)) and place.exists():
            known = self._fingerprint(make_dataset(train, self.components.facts))
        if known:
            return (known["source"], known["is_cut"]) == (found["source"], is_cut)
        moved = replace(train, node=train.node | {key: node[key] for key in ("root", "path") if key in node})
        try:
            Facts(self.record["facts"]).learn_from(make_dataset(moved, self.components.facts))
        except ConfigError:
            return False
        log.warning(
            "The run has no fingerprint of its data. This data has the same size and properties, so it is assumed to "
            "be the same."
        )
        return True

    def _compare_with_run(self, found: Fingerprint, node: Node, is_named: bool) -> bool | None:
        """Whether these are the samples that the run scored, if that is known. Warns if the score may mislead."""
        known, key = self._known.get(self.split), f"data.{self.split}"
        if known and known["items"] == found["items"]:
            return True
        place, train = location(node), self.trained.data["train"].node
        if known and found["is_cut"] and found["source"] != known["source"]:
            raise ConfigError(
                f"{place} has changed since the run, so splitting it again could score training samples.\n"
                "Restore it, or name data to score whole with --data PATH."
            )
        has_training = self._known and found["source"] and found["source"] == self._known["train"]["source"]
        if has_training or (node.get("split") == "all" and place == location(train) and not node.get("labels")):
            log.warning(f"{place or key} holds the run's training data, and samples of that may be scored.")
        elif not place and self.components.settings.seed != self.trained.settings.seed:
            log.warning(f"If the seed decides the split of {key}, this one has samples that the run trained on.")
        elif known and not is_named:
            log.warning(f"{key} has changed since the run, so the result is not comparable with the run's.")
        return False if known else None
