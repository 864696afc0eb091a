"""Which data sets a run has: named validation sets, a fold of the training data, and the readers' own test sets."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.assembly.blueprint import Auto, Blueprint, Config, Part
from runner.assembly.data.facts import Facts
from runner.assembly.data.image_sets import FOLDER, check_classes, check_layout, folder_test_set, with_layout
from runner.assembly.data.table_keys import check_split_by
from runner.config.names import builtin_value
from runner.config.python_objects import GIVEN
from runner.config.tree import under
from runner.errors import ConfigError
from runner.protocols import Dataset

log = logging.getLogger(__name__)
TABLE = "runner.data.tables.table.Table"
TEXT, MASKS = "runner.data.text.characters.Characters", "runner.data.images.masks.Masks"
VOC, COCO, YOLO = "runner.data.detection.voc.VOC", "runner.data.detection.coco.COCO", "runner.data.detection.yolo.YOLO"
BOXES = (VOC, COCO, YOLO, "runner.data.detection.labelme.Labelme")
TEXT_TABLE = "runner.data.text.text_table.TextTable"
ROWS = (TABLE, TEXT_TABLE, "runner.data.text.instructions.Instructions")  # These read `path`, or `val_path`.
SPLITTING = (FOLDER, *ROWS, TEXT, MASKS, *BOXES)  # These can split one collection into training and validation.
CORPUS, HELD_OUT = "runner.data.text.corpus.Corpus", "runner.data.text.corpus.HeldOut"
NO_DATA = "runner.loader.no_data.NoData"
_AS_TRAINED = {"columns": "auto", "classes": "auto"}


@dataclass(frozen=True)
class FoldPart(Part):
    """The training or the validation part of a cross-validation fold. Its node makes all of the training data."""

    folds: int
    fold: int
    keeps_groups: bool = False

    @property
    def whole(self) -> Part:
        return Part("data.train", self.node, self.objects)

    def make(self, auto: Auto | None = None, *first: object) -> Any:
        from runner.assembly.experiment import check_dataset  # That module makes its sets through this one.
        from runner.data.folds import cut
        from runner.data.groups import checked_groups
        from runner.data.tables.table import Table

        assert isinstance(auto, Facts)
        is_rest = self.key == self.whole.key
        if not is_rest and auto.train is not None:
            return auto.train.held_out  # Made once: a second one might draw other content.
        whole = self.whole.make(auto)
        check_dataset(self.whole.key, whole)
        if isinstance(whole, Table):
            raise ConfigError(
                "data.folds: this Table has taken its statistics from all of its rows, the fold's too. Use data=csv."
            )
        if self.node.get("pack") is True:
            raise ConfigError("data.folds cuts examples, and with data.pack a sample holds several. Leave one out.")
        groups = checked_groups(self.whole.key, whole) if self.keeps_groups else None
        if groups is not None and is_rest:
            log.info("data.folds keeps each group of samples in one fold.")
        rest = cut(whole, self.folds, self.fold, auto.get("target_kind"), groups)
        return rest if is_rest else rest.held_out

    def check(self, supplied: int = 0) -> None:
        self.whole.check(supplied)


def split_parts(blueprint: Blueprint) -> dict[str, Part]:
    """By split, in the order in which they are made: train, then val or each val.<set>, then test."""
    config, data = blueprint.config, blueprint.data
    if data["train"].target == NO_DATA:
        _refuse_without_data(blueprint)
    train, tests = _with_test(config, data["train"], data.get("test"))
    vals = _named(data["val"]) if "val" in data else {}
    train = with_layout(config, train)
    vals, tests = ({split: with_layout(config, part) for split, part in parts.items()} for parts in (vals, tests))
    if share := builtin_value(config, "data.test_share"):
        for split, part in vals.items():
            if part.target in (TABLE, TEXT_TABLE) and part.node.get("path") == train.node.get("path"):
                vals[split] = part.with_arguments(test_share=share)
    if (chosen := chosen_fold(config)) is not None:
        train, vals = _with_fold(train, vals, *chosen, builtin_value(config, "data.keep_groups"))
    if builtin_value(config, "data.live"):
        from runner.assembly.data.live_set import LivePart

        if chosen:
            raise ConfigError("data.folds cuts the samples once, and with data.live they change. Leave one out.")
        train = LivePart(train.key, train.node, train.objects)
    return {"train": train, **vals, **tests}


def set_names(blueprint: Blueprint) -> list[str]:
    """The names of the validation sets. Empty unless data.val is a map of named sets."""
    return [split.removeprefix("val.") for split in split_parts(blueprint) if split.startswith("val.")]


def chosen_fold(config: Config) -> tuple[int, int] | None:
    folds, fold = builtin_value(config, "data.folds"), builtin_value(config, "data.fold")
    if folds is None and fold is not None:
        raise ConfigError(f"data.fold={fold} needs the number of folds, as in data.folds=5.")
    if folds is not None and (fold is None or fold >= folds):
        raise ConfigError(
            f"data.folds={folds} needs data.fold, from 0 to {folds - 1}. "
            f"To run them all: --multirun 'data.fold=range({folds})'. If data.fold is a key of your own, rename it."
        )
    return None if folds is None else (folds, fold)


def make_sets(
    blueprint: Blueprint, wanted: Sequence[str], facts: Facts, make: Callable[[Part, Facts], Dataset]
) -> dict[str, Dataset]:
    """Those of the `wanted` splits that the run has. `facts` learns from the training set."""
    if not wanted:
        return {}
    parts, sets = split_parts(blueprint), {}
    if "train" in wanted:
        check_split_by(blueprint.config, parts["train"].node)
    check_layout(blueprint.config, parts["train"], facts)
    if "test" in wanted and "test" not in parts and blueprint.config["data"].get("score_test"):
        parts |= folder_test_set(with_layout(blueprint.config, blueprint.data["train"]))
    for split, part in parts.items():
        if under(split, *wanted):
            sets[split] = make(part, facts)
            if split == "train":
                facts.learn_from(sets[split])
                check_classes(part, facts)
    if {"train", "val"} <= sets.keys() and (chosen := chosen_fold(blueprint.config)):
        held, rest = len(sets["val"]), len(sets["train"])
        unused = " It takes the place of data.val." if "val" in blueprint.data else ""
        log.info(f"data.fold={chosen[1]} of {chosen[0]} validates on {held} of {held + rest} samples.{unused}")
    return sets


def named_sets(sets: dict[str, Dataset]) -> dict[str, Dataset]:
    return {split.removeprefix("val."): dataset for split, dataset in sets.items() if split.startswith("val.")}


def _named(val: Part) -> dict[str, Part]:
    node = val.node
    if val.target == HELD_OUT and "source" not in node and isinstance(sources := node.get("sources"), dict):
        node = {name: node | {"source": name} for name, entry in sources.items() if entry is not None}
        if not node:
            return {}  # The training set says what is missing.
    if not (isinstance(node, dict) and node and all(isinstance(entry, dict | None) for entry in node.values())):
        return {"val": val}
    if odd := [name for name in node if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name))]:
        raise ConfigError(
            f"data.val: {odd[0]!r} is not a valid name for a validation set. Use only letters, digits, _ and -."
        )
    return {f"val.{k}": Part(f"data.val.{k}", entry, val.objects) for k, entry in node.items() if entry is not None}


def _with_test(config: Config, train: Part, test: Part | None) -> tuple[Part, dict[str, Part]]:
    path, share = builtin_value(config, "data.test_path"), builtin_value(config, "data.test_share")
    keys = [key for key, value in (("data.test_path", path), ("data.test_share", share), ("data.test", test)) if value]
    if len(keys) > 1:
        raise ConfigError(f"{keys[0]} and {keys[1]} both give the test set. Set one to null.")
    if not (path or share):
        return train, {"test": test} if test else {}
    if train.target not in (TABLE, TEXT_TABLE):
        raise ConfigError(f"{keys[0]} is for tables (data=csv or text_table). Give data.test a `_target_` node.")
    train = train.with_arguments(test_share=share) if share else train
    where = {"split": "test"} if share else {"split": "all", "path": path}
    as_trained = _AS_TRAINED if train.target == TABLE else {"classes": "auto"}
    return train, {"test": Part("data.test", train.node | as_trained | where | {"val_path": None}, {})}


def _refuse_without_data(blueprint: Blueprint) -> None:
    """Refuse the settings that act on training samples."""
    has_others = bool({"val", "test"} & blueprint.data.keys())
    for key, is_set in (
        ("sampler", blueprint.sampler),
        ("data.augment", blueprint.augment),
        ("data.folds", builtin_value(blueprint.config, "data.folds")),
        ("data.live", builtin_value(blueprint.config, "data.live")),
        ("data.collate", blueprint.collate and not has_others),
    ):
        if is_set:
            raise ConfigError(f"{key} would be ignored: with data=none the task makes its own samples. Leave it out.")
    has_own = any(update and update.get("task") for update in builtin_value(blueprint.config, "updates").values())
    task = str(blueprint.task.target)
    if task.startswith("runner.tasks.") and "lightning" not in task and not has_own:
        raise ConfigError(
            f"task: {task} needs data, and with data=none a task gets only a number of samples as its batch. "
            "Give a task of your own, which draws that many."
        )


def _with_fold(
    train: Part, vals: dict[str, Part], folds: int, fold: int, keeps_groups: bool
) -> tuple[Part, dict[str, Part]]:
    if train.target == CORPUS:
        raise ConfigError("data.folds would cut documents in two. A corpus validates on data.val_share of them.")
    if any(split != "val" or part.is_given for split, part in vals.items()):
        given = "named sets" if "val" not in vals else f"val= ({vals['val'].node[GIVEN]})"
        raise ConfigError(f"data.folds validates on a fold of data.train, so {given} would be ignored. Leave one out.")
    kind = train.target
    if kind in SPLITTING:  # No share is held out beside the fold, so the seed has no say.
        train = train.with_arguments(val_share=0, **({} if kind == TEXT else {"seed": 0}))
    if kind in ROWS and train.node.get("val_path"):
        fix = "Give it as data.test_path." if kind in (TABLE, TEXT_TABLE) else "Leave one out."
        raise ConfigError(f"data.val_path would be ignored: data.folds validates on a fold. {fix}")
    if kind != TABLE:
        rest = FoldPart(train.key, train.node, train.objects, folds, fold, keeps_groups)
        return rest, {"val": replace(rest, key="data.val")}
    train = train.with_arguments(folds=folds, fold=fold, stratify_groups=keeps_groups)
    return train, {"val": Part("data.val", train.node | _AS_TRAINED | {"split": "val"}, {})}
