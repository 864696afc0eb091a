"""Telling the folders of splits from those of classes."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from runner.data.images.reading import SUFFIXES, is_litter
from runner.errors import ConfigError

log = logging.getLogger(__name__)
_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_PLAIN = ("train", "val", "valid", "validation", "test")  # Of several folders for a split, the first of these wins.
_NAME = r"(?:[^\W_]+[-_ ])?(?:{})(?:[-_ ]?(?:set|data|dataset|images?|imgs?|labels))?"


def split_named(name: str) -> str | None:
    """The split that a name such as Training, seg_train or test_set stands for."""
    found = [split for split, words in _WORDS.items() if re.fullmatch(_NAME.format("|".join(words)), name.lower())]
    return found[0] if found else None


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not is_litter(entry.name))


def named_splits(root: Path, holds_data: Callable[[Path], object]) -> dict[str, Path]:
    """The folders of `root` that have a split's name, and data as `holds_data` judges it."""
    found, rivals = {}, {}
    for split in _WORDS:
        named = [child for child in subfolders(root) if split_named(child.name) == split and holds_data(child)]
        plain = [child for name in _PLAIN for child in named if child.name.lower() == name]
        if plain or len(named) == 1:
            found[split] = (plain or named)[0]
        elif named:  # freight_train/ and night_train/ may be classes.
            rivals[split] = named
    if found and "train" in rivals:
        raise ConfigError(
            f"data.root: {rivals['train'][0]} and {rivals['train'][1].name} are both named as the training split. "
            "Rename the one that is meant to train."
        )
    return found


def class_splits(root: Path) -> dict[str, Path]:
    """Where each split has its class folders. Without "train" and "val", the folders of `root` are the classes."""
    found = named_splits(root, subfolders)
    if (train := found.get("train")) and len(found) == 1 and _is_a_class(train):
        return {}
    # Beside train/, runs have always cut validation from that. Beside no training folder, it is a class.
    is_decorated = "val" in found and found["val"].name.lower() not in _PLAIN
    if is_decorated and (train.name.lower() == "train" if train else _others(root)):
        del found["val"]
    if train and (flat := [child for child in subfolders(root) if child.name.lower() in _WORDS["val"]]):
        found.setdefault("val", flat[0])  # One that lacks class folders is refused when it is read, not passed over.
    return {split: _unwrapped(folder) for split, folder in found.items()}


def warn_about_layout(root: Path, splits: dict[str, Path]) -> None:
    """Warn where the folders may be meant as something else than they are read as."""
    if "train" not in splits:
        for child in subfolders(root):
            if split_named(child.name) and len(subfolders(child)) > 1:
                log.warning(f"{child} is read as one class. If it is a split, move the other folders out of {root}.")
        return
    used = {folder.relative_to(root).parts[0] for folder in splits.values()}
    unused = [
        c.name for c in subfolders(root) if c.name not in used and split_named(c.name) != "test" and _has_images(c)
    ]
    if unused:
        log.warning(
            f"The images are read from {splits['train']}, and those in {', '.join(unused[:5])} are skipped. A folder "
            f"named val would be the validation set; data.split_folders=false makes each folder of {root} a class."
        )


def _is_a_class(train: Path) -> bool:
    """Whether a folder named like a split is a class, as train/ is beside bus/ and car/."""
    others = _others(train.parent)
    if not others or len(subfolders(_unwrapped(train))) < 2:
        return len(others) > 1 or (bool(others) and _has_loose_images(train))
    if train.name.lower() == "train":
        return len(others) > 1 and _has_loose_images(train)
    return len(others) > 1 or len(subfolders(others[0])) > 1


def _others(root: Path) -> list[Path]:
    return [child for child in subfolders(root) if not split_named(child.name) and _has_images(child)]


def _unwrapped(folder: Path) -> Path:
    """An archive unpacked into a folder of its own name gives seg_train/seg_train/."""
    inner = subfolders(folder)
    return inner[0] if [child.name for child in inner] == [folder.name] and subfolders(inner[0]) else folder


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_litter(name)


def _has_loose_images(folder: Path) -> bool:
    return any(map(_is_image, os.listdir(folder)))


def _has_images(folder: Path) -> bool:
    return any(any(map(_is_image, names)) for _, _, names in os.walk(folder))
