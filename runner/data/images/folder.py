"""Images in a folder for each class, or with their classes in a CSV file. Folders or the seed split them."""

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from runner.config.checks import Auto, Count, Fraction, Share, Whole
from runner.data.digests import Digests, digest, files_digest
from runner.data.images.checks import check_images
from runner.data.images.labels import ByClass, LabelColumn, Listing, labelled_images, labels_file
from runner.data.images.pipeline import Pipeline
from runner.data.images.pixel_cache import PixelCache
from runner.data.images.pixel_range import RangeSetting, given_range, range_facts
from runner.data.images.preprocessing import Preprocessing
from runner.data.images.reading import list_images
from runner.data.images.split_folders import class_splits, split_named, subfolders, warn_about_layout
from runner.data.limits import check_folder
from runner.data.splitting import Shares, split_indices
from runner.data.text_files import nfc
from runner.errors import ConfigError, suggestion
from runner.loader.byte_images import ByteForm
from runner.protocols import Row

log = logging.getLogger(__name__)
FolderSplit = Literal["train", "val", "test", "all"]


class ImageFolder:
    """Labelled images. `classes` are the training set's, so that val/ numbers them alike even if it lacks one."""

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
        labels: str | None = None,
        file_column: str | None = None,
        label_column: LabelColumn = None,
        split_folders: bool = True,
        reduce_jpegs: bool = False,
        cache: bool | Auto = "auto",
        split_by: str | int | None = None,
        pixel_range: RangeSetting = None,
        multilabel: bool = False,
    ) -> None:
        top, listing = check_folder("data.root", root), Listing()
        if labels:
            if not split_folders:
                raise ConfigError("data.split_folders is for folders of classes. With data.labels, leave it out.")
            listing = labelled_images(
                top, labels, file_column, label_column, split == "train", split_by, multilabel, classes
            )
            folder = labels_file(top, labels)
            found, is_shared = _listed(top, split, folder, listing)
        elif file_column or label_column:
            raise ConfigError("data.file_column and data.label_column name columns of data.labels. Set that too.")
        elif split_by is not None:
            raise ConfigError("data.split_by names a column of data.labels. Set that too.")
        else:
            folder, is_shared = _folder_of(top, split, split_folders)
            found = _images_by_class(folder)
        groups = listing.groups
        self.classes = list(found if classes is None or listing.tags else classes)
        self.files: list[Path] = []
        self.targets: list[Any] = []  # a class number, or an array with a 0 or 1 for each class
        self._found, self._chosen = found, dict(found)
        numbers = {name: number for number, name in enumerate(self.classes)}
        if split_by is not None and is_shared and split != "all":
            self._chosen, is_shared = (
                _of_groups(found, groups, str(split_by), Shares(split, val_share, seed=seed)),
                False,
            )
        for name, files in self._chosen.items():
            if name not in numbers:
                raise ConfigError(
                    f'{folder if labels else folder / name}: the training set has no class "{name}". '
                    f"{suggestion(name, self.classes)}"
                )
            label = numbers[name]
            if is_shared:
                indices = split_indices(len(files), val_share, seed, split, label)
                files = self._chosen[name] = [files[index] for index in indices]
            self.files += files
            self.targets += [label] * len(files)
        self.groups = groups and [groups[file] for file in self.files]
        self._tags: tuple[np.ndarray, ...] = ()  # for the digests: all of the table's, and this split's
        if listing.tags:
            rows, self.classes = listing.tags.encoded(classes)
            every = {file: rows[listing.rows[file]].max(0) for file in found[""]}
            own = np.array([every[file] for file in self.files], np.float32)
            self.targets, self._tags = list(own), (np.array(list(every.values())), own)
        if verify:
            check_images(self.files)
        steps = transforms.values() if isinstance(transforms, Mapping) else transforms
        self.pipeline = Pipeline(size, [step for step in steps if step is not None], min_crop_area, reduce_jpegs)
        self.pipeline.cache = PixelCache(cache, sum(map(len, found.values()))) if cache else None
        self._measured = range_facts(self.files, pixel_range, split)
        self.pipeline.pixel_range = given_range(self._measured.get("pixel_range", pixel_range))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pipeline(self.files[index]), self.targets[index]

    def origin(self, index: int) -> Row:
        return {"input": str(self.files[index])}

    def _byte_form(self) -> ByteForm | None:
        is_plain = type(self).__getitem__ is ImageFolder.__getitem__ and type(self.pipeline) is Pipeline
        return ByteForm(self._bytes, self.pipeline.finish) if is_plain else None

    def _bytes(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pipeline.unfinished(self.files[index]), self.targets[index]

    def facts(self) -> dict[str, Any]:
        return {"classes": self.classes, **self._measured} | ({"task": "multilabel"} if self._tags else {})

    def content_digests(self) -> Digests:
        source, is_cut = _digest(self._found), self._chosen != self._found
        items = _digest(self._chosen) if is_cut else source
        if self._tags:
            source, items = digest(source, self._tags[0]), digest(items, self._tags[1])
        return Digests(source, items, is_cut)

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.pipeline = copy.copy(self.pipeline)  # A shallow copy of this data set must not share the change.
        self.pipeline.preprocessing = preprocessing

    def without_augmentation(self) -> Self:
        plain = copy.copy(self)
        plain.pipeline = copy.copy(self.pipeline)
        plain.pipeline.transforms, plain.pipeline.min_crop_area = [], None
        return plain


def _of_groups(found: ByClass, groups: Mapping[Path, str] | None, column: str, shares: Shares) -> ByClass:
    """The images of the groups that this split has."""
    if groups is None:
        raise ConfigError(f'data.split_by: data.labels needs a column "{column}" with a value in every row.')
    files = [file for own in found.values() for file in own]
    classes = np.repeat(np.arange(len(found)), list(map(len, found.values())))
    indices = shares.by_group(np.array([groups[file] for file in files]), f'data.split_by: "{column}"', classes)
    chosen = {files[index] for index in indices}
    if shares.split == "train":
        log.info(f'data.split_by: images with the same "{column}" stay together.')
    return {name: [file for file in own if file in chosen] for name, own in found.items()}


def _digest(by_class: dict[str, list[Path]]) -> str:
    return digest(list(by_class), files_digest(list(by_class.values())))


def _listing(root: Path, labels: str, columns: Mapping[str, Any]) -> Mapping[str, ByClass]:
    file_column, label_column, split_by = map(columns.get, ("file_column", "label_column", "split_by"))
    return labelled_images(
        root, labels, file_column, label_column, split_by=split_by, multilabel=bool(columns.get("multilabel"))
    )


def has_split(
    root: Path, split: str, labels: str | None = None, split_folders: bool = True, **columns: str | None
) -> bool:
    """Whether the validation or test images are in a folder of their own."""
    if split not in ("val", "test"):
        return False
    if labels:
        return split in _listing(root, labels, columns)
    return split_folders and split in class_splits(check_folder("data.root", root))


def has_test_split(root: Path, labels: str | None = None, split_folders: bool = True, **columns: str | None) -> bool:
    """Whether `root` has a test/ to score beside its train/. A competition's often has no labels."""
    named = [child for child in subfolders(root) if split_named(child.name) == "test"]
    if not (named and split_folders):
        return False
    if labels:
        sides = _listing(root, labels, columns)
        test, known, found = named[0], set(sides.get("train", ())), set(sides.get("test", ()))
    else:
        if "train" not in (splits := class_splits(root)):
            return False
        if "test" not in splits and len(named) > 1:
            log.warning(f"Neither {named[0]} nor {named[1].name} is scored. Give one class folders and the name test.")
            return False
        test = splits.get("test", named[0])
        known, found = ({nfc(c.name) for c in subfolders(s)} for s in (splits["train"], test))
    if found and found <= known:
        return True
    lack = "data.labels has no rows for it" if labels else "it has no folder for each class"
    why = f'the training set has no class "{min(found - known)}"' if found else lack
    log.warning(f"{test} is not scored: {why}. Set data.score_test=false to skip it without this message.")
    return False


def one_class_advice(root: Path, name: str, labels: str | None) -> str:
    if labels:
        return f'data.labels: {labels} gives all images one class, "{name}". Check data.label_column.'
    folder = class_splits(root).get("train", root)
    meant = folder / name
    while meant.is_dir() and len(inner := subfolders(meant)) == 1:
        meant = inner[0]
    if meant.is_dir() and subfolders(meant):
        fix = f"Try data.root={meant}" + ("" if folder == root else f", or move its folders up into {folder}.")
    else:
        fix = "Put each class's images in a folder of its own, or name a CSV file of their classes in data.labels."
    return f'data.root: {folder} has one class only, "{name}", so every score would be perfect. {fix}'


def _listed(root: Path, split: FolderSplit, path: Path, sides: Listing) -> tuple[ByClass, bool]:
    """The images of `split` by class, and whether those must still be split by the seed."""
    if split in ("val", "test") and split in sides:
        return sides[split], False
    if split == "all" and len(sides) == 1:
        return next(iter(sides.values())), True
    if split == "test" or "train" not in sides:
        side = "test" if split == "test" else "training"
        raise ConfigError(
            f"data.labels: {path} lists no {side} images in {root}. Name another file, or another data.root."
        )
    return sides["train"], "val" not in sides


def _folder_of(root: Path, split: FolderSplit, split_folders: bool = True) -> tuple[Path, bool]:
    """The folder with the images of `split`, and whether those must still be split by the seed."""
    splits = class_splits(root) if split_folders else {}
    if split == "test":
        if "test" not in splits:
            raise ConfigError(f"data.root: {root} has no test/ with a folder for each class. Add it, or set data.test.")
        return splits["test"], False
    if "val" in splits and split == "val":
        return splits["val"], False
    if "val" in splits and split == "all":
        raise ConfigError(f"{root} has split folders, but none for this split. Name the folder to score.")
    if "val" in splits and "train" not in splits:
        raise ConfigError(
            f"data.root: {root} has a folder for validation but no train/ with a folder for each class. Add it. "
            "If its folders are classes, set data.split_folders=false."
        )
    if split == "train" and split_folders:
        _refuse_flat_splits(root, splits)
        warn_about_layout(root, splits)
    return splits.get("train", root), "val" not in splits


def _refuse_flat_splits(root: Path, splits: dict[str, Path]) -> None:
    names = [child.name for child in subfolders(root)]
    kinds = set(map(split_named, names))
    if "train" not in splits and "train" in kinds and len(kinds) > 1 and None not in kinds:
        raise ConfigError(
            f"data.root: {', '.join(names)} in {root} are named as splits, but the training images are not in class "
            "folders. Put them into one folder for each class, or name a CSV file of their classes in data.labels. If "
            "these are the classes, set data.split_folders=false."
        )


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    named = sorted((nfc(child.name), child) for child in subfolders(folder))
    found: dict[str, list[Path]] = {}
    for name, child in named:
        if images := list_images(child):
            found.setdefault(name, []).extend(images)
    if not found:
        raise ConfigError(
            f"data.root: {folder} has no folders with images. Put each class's images in {folder}/<class>/, "
            "or name a CSV file of their classes in data.labels."
        )
    return found
