"""Images in a folder for each class: under train/ and val/, or in one tree that the seed splits."""

import copy
import logging
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch

from runner.config.checks import Count, Fraction, Share, Whole
from runner.data.digests import Digests, digest, files_digest
from runner.data.images import check_image, is_litter, list_images
from runner.data.limits import check_folder
from runner.data.pipeline import Pipeline
from runner.data.preprocessing import Preprocessing
from runner.data.splitting import split_indices
from runner.errors import ConfigError, suggestion

log = logging.getLogger(__name__)
FolderSplit = Literal["train", "val", "test", "all"]
_NAMES = {"val": ("val", "valid", "validation"), "test": ("test",)}


class ImageFolder:
    """`classes` are the training set's, so that a class which val/ lacks shifts no number."""

    def __init__(
        self,
        root: str,
        split: FolderSplit,
        classes: Sequence[str] | None = None,
        size: Count | None = None,
        transforms: Mapping[str, Any] | Sequence[Any] = (),
        min_crop_area: Share | None = None,
        val_share: Fraction = 0.2,
        seed: Whole = 0,
        verify: bool = True,
    ) -> None:
        folder, is_shared = _folder_of(check_folder("data.root", root), split)
        found = _images_by_class(folder)
        self.classes = list(found if classes is None else classes)
        self.files: list[Path] = []
        self.targets: list[int] = []
        self._found, self._chosen = found, dict(found)
        for name, files in found.items():
            if name not in self.classes:
                raise ConfigError(
                    f'{folder / name}: the training set has no class "{name}". {suggestion(name, self.classes)}'
                )
            label = self.classes.index(name)
            if is_shared:
                indices = split_indices(len(files), val_share, seed, split, label)
                files = self._chosen[name] = [files[index] for index in indices]
            self.files += files
            self.targets += [label] * len(files)
        for path in self.files if verify else ():
            check_image(path)
        steps = transforms.values() if isinstance(transforms, Mapping) else transforms
        self.pipeline = Pipeline(size, [step for step in steps if step is not None], min_crop_area)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pipeline(self.files[index]), self.targets[index]

    def facts(self) -> dict[str, Any]:
        return {"classes": self.classes}

    def content_digests(self) -> Digests:
        source, is_cut = _digest(self._found), self._chosen != self._found
        return Digests(source, _digest(self._chosen) if is_cut else source, is_cut)

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.pipeline = copy.copy(self.pipeline)  # A shallow copy of this data set must not share the change.
        self.pipeline.preprocessing = preprocessing

    def without_augmentation(self) -> Self:
        plain = copy.copy(self)
        plain.pipeline = copy.copy(self.pipeline)
        plain.pipeline.transforms, plain.pipeline.min_crop_area = [], None
        return plain


def _digest(by_class: dict[str, list[Path]]) -> str:
    return digest(list(by_class), files_digest(list(by_class.values())))


def split_folder(root: Path, split: str) -> Path | None:
    """The folder that `root` has for validation or for the test."""
    children = _children(check_folder("data.root", root))
    found = next((children[name] for name in _NAMES.get(split, ()) if name in children), None)
    return found if found and (split == "val" or _class_folders(found)) else None


def has_test_split(root: Path) -> bool:
    """Whether `root` has a test/ to score beside its train/. A competition's often has no labels."""
    train, test = _folder_of(root, "train")[0], _children(root).get("test")
    if test is None or train == root:
        return False
    known, found = ({unicodedata.normalize("NFC", c.name) for c in _class_folders(side)} for side in (train, test))
    if found and found <= known:
        return True
    why = f'the training set has no class "{min(found - known)}"' if found else "it has no folder for each class"
    log.warning(f"{test} is not scored: {why}. data.score_test=false leaves it alone.")
    return False


def _children(root: Path) -> dict[str, Path]:
    return {child.name.lower(): child for child in root.iterdir() if child.is_dir()}


def _folder_of(root: Path, split: FolderSplit) -> tuple[Path, bool]:
    """Where the images of `split` are, and whether the other split's are there too."""
    children, val = _children(root), split_folder(root, "val")
    if split == "test":
        if not (test := split_folder(root, "test")):
            raise ConfigError(f"data.root: {root} has no test/ with a folder for each class. Add it, or set data.test.")
        return test, False
    if split == "all" and val is not None:
        raise ConfigError(f"{root} has split folders, but none for this split. Name the folder to score.")
    # Without a folder for validation, "train" beside "car" and "bus" is a class.
    if val is None and not ("train" in children and _class_folders(children["train"])):
        return root, True
    if split == "val" and val is not None:
        return val, False
    if "train" not in children:
        raise ConfigError(f"data.root: {root} has a folder for validation but no train/. Add it.")
    return children["train"], val is None


def _class_folders(folder: Path) -> list[Path]:
    return [child for child in folder.iterdir() if child.is_dir() and not is_litter(child.name)]


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    # macOS writes an accent as a character of its own, so the same name has two spellings.
    named = sorted((unicodedata.normalize("NFC", child.name), child) for child in _class_folders(folder))
    found: dict[str, list[Path]] = {}
    for name, child in named:
        if images := list_images(child):
            found.setdefault(name, []).extend(images)
    if not found:
        raise ConfigError(
            f"data.root: {folder} has no folders with images. Put each class's images in {folder}/<class>/."
        )
    return found
