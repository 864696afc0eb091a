"""Which annotations of an export are for training, validation and the test."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from runner.data.images.reading import is_litter
from runner.data.splitting import split_indices
from runner.errors import ConfigError

log = logging.getLogger(__name__)
Side = Literal["train", "val", "test", "all"]  # all: the validation set, or else the training set, uncut
VAL_SHARE = 0.2
_SIDES = {
    **dict.fromkeys(("train", "training", "trainval", "default"), "train"),  # CVAT's subset without a name is "default"
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class AnnotationSet:
    """The files of one split: annotations, or for YOLO the images."""

    name: str = field(compare=False)  # for messages
    files: tuple[Path, ...]
    images: Path  # the folder in which to look for them


SetFinder = Callable[[str], AnnotationSet | None]  # from "train", "val" or "test"


class HoldOut(NamedTuple):
    """A random split of one set of annotations into training and validation."""

    side: str
    share: float
    seed: int

    def indices(self, images: Sequence[Path]) -> list[int]:
        of = originals(images)
        if (count := len(set(of))) < 2:
            raise ConfigError("data.root: one image cannot be split into training and validation. Add more.")
        place = {name: number for number, name in enumerate(dict.fromkeys(of))}
        chosen = split_indices(count, self.share, self.seed, self.side)
        return np.flatnonzero(np.isin([place[name] for name in of], chosen)).tolist()


def originals(images: Sequence[Path]) -> list[str]:
    """Entries of one image belong together, and so do Roboflow's altered copies, <name>.rf.<hash>."""
    return [os.path.join(path.parent, path.name.partition(".rf.")[0]) for path in images]


def choose(
    sources: SetFinder, root: Path, side: str, val_share: float | None, seed: int
) -> tuple[AnnotationSet, HoldOut | None]:
    """The annotations to read for `side`, and how to split them if they hold the other side too."""
    if side == "test":
        if not (test := sources("test")):
            raise ConfigError(f"data.root: {root} has no test set. Add one, or score other data with --data PATH.")
        return test, None
    train, val = sources("train"), sources("val")
    if val and side != "train" and (side == "all" or not train):
        return val, None
    if not train:
        raise ConfigError(f"data.root: {root} has no annotations for training. Name the folder that holds the export.")
    if side == "all" or (side == "train" and val_share == 0):
        return train, None
    if val is None or (val == train and val_share):
        share = VAL_SHARE if val_share is None else val_share
        if not 0 < share < 1:
            raise ConfigError(
                f"data.val_share must be above 0 and below 1, not {share}. To train on all images, set data.val=null."
            )
        if side == "train":
            log.info(
                f"A random {share:.0%} of {train.name} is held out for validation. +data.val_share changes that share."
            )
        return train, HoldOut(side, share, seed)
    if side == "train":
        return train, None
    if val == train:
        log.warning(
            f"{val.name} is named for both training and validation, so the scores are of images that the model "
            f"trains on. +data.val_share={VAL_SHARE} holds some out."
        )
    elif val.images == train.images and (both := set(val.files) & set(train.files)):
        log.warning(
            f"{len(both)} images of {val.name} are training images too, which makes the scores too good: {min(both)}"
        )
    if val_share and val != train:
        log.warning(f"data.val_share has no effect, because validation uses {val.name}.")
    return val, None


def side_of(name: str) -> str | None:
    """The side that a name such as Valid or train2017 stands for."""
    return _SIDES.get(name.lower().rstrip("0123456789"))


def only(paths: Iterable[Path], what: str, fix: str) -> Path | None:
    found = sorted(paths)
    if len(found) > 1:
        raise ConfigError(f"Both {found[0]} and {found[1]} could be {what}. {fix}")
    return found[0] if found else None


def side_folder(root: Path, side: str) -> Path | None:
    folders = (path for path in root.glob("*") if path.is_dir() and side_of(path.name) == side)
    return only(folders, f"the {side} set", "Rename one.")


def collection(root: Path, side: str) -> Path | None:
    """The folder of `side`. A root without such folders is all for training."""
    if any(path.is_dir() and side_of(path.name) for path in root.glob("*")):
        return side_folder(root, side)
    return root if side == "train" else None


def files_under(folder: Path, suffix: str) -> tuple[Path, ...]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() == suffix)
    kept = (path for path in found if not any(map(is_litter, path.relative_to(folder).parts)))
    return tuple(sorted(kept, key=lambda path: (path.parent, path.stem)))
