"""Images with a class for each pixel: images/ and masks/, under train/ and val/ or in one tree that the seed splits."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch

from runner.config.checks import Count, Fraction, Range, Whole
from runner.data.digests import Digests, files_digest
from runner.data.images.checks import check_images
from runner.data.images.preprocessing import Preprocessing
from runner.data.images.reading import list_images, opened_image, read_header, read_image, to_tensor
from runner.data.images.split_folders import named_splits
from runner.data.limits import check_folder
from runner.data.splitting import split_indices
from runner.errors import ConfigError, require
from runner.protocols import Row
from runner.tasks.conventions import IGNORED

if TYPE_CHECKING:
    from PIL.Image import Image

Side = Annotated[float, Range("above 0 and up to 1", lambda x: 0 < x <= 1)]
Pair = tuple[Path, Path]


class Masks:
    """An item is an image of (3, size, size) and its mask of (size, size), in which -100 marks ignored pixels."""

    def __init__(
        self,
        root: str,
        split: Literal["train", "val", "test", "all"],
        classes: Sequence[str] | None = None,
        values: Sequence[Whole] | None = None,
        ignore_label: Whole | None = 255,
        size: Count = 128,
        flip: bool = False,
        min_crop_side: Side = 1.0,
        val_share: Fraction = 0.2,
        seed: Whole = 0,
    ) -> None:
        self.size, self.flip, self.min_crop_side = size, flip, min_crop_side
        self.preprocessing: Preprocessing | None = None
        folder, is_shared = _folder_of(check_folder("data.root", root), split)
        self._found = self.pairs = _pairs(folder)
        if is_shared:
            self.pairs = [self._found[index] for index in split_indices(len(self._found), val_share, seed, split)]
        check_images([image for image, _ in self.pairs])
        # A class may occur only among the images that are held out.
        seen = _values_in(self.pairs if classes or values else self._found)
        if values is None:
            count = len(classes) if classes else _count(seen, ignore_label)
            values = range(count)
        self.classes = list(classes or map(str, values))
        if len(set(values)) != len(values) or len(values) != len(self.classes):
            raise ConfigError("data.values must have one value for each of data.classes, and none twice.")
        self._labels = np.full(max([*values, *seen]) + 1, IGNORED)
        self._labels[list(values)] = range(len(values))
        for value, mask in seen.items():
            if value not in values and value != ignore_label:
                raise ConfigError(
                    f"{mask} has the value {value}, which is none of the {len(values)} classes. "
                    "Correct the mask, or set data.classes, data.values or data.ignore_label."
                )
        if isinstance(values, range) and ignore_label is not None and ignore_label in values:
            self._labels[ignore_label] = IGNORED

    def __len__(self) -> int:
        return len(self.pairs)

    def origin(self, index: int) -> Row:
        return {"input": str(self.pairs[index][0])}

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        from PIL.Image import Resampling

        image, mask = read_image(self.pairs[index][0]), _read_mask(self.pairs[index][1])
        zoom, across, down, coin = torch.rand(4).tolist()
        width, height = (round(side * (1 - zoom * (1 - self.min_crop_side))) or 1 for side in image.size)
        left, top = round(across * (image.width - width)), round(down * (image.height - height))
        box, square = (left, top, left + width, top + height), (self.size, self.size)
        pixels = to_tensor(image.resize(square, box=box))
        labels = torch.from_numpy(self._labels[np.asarray(mask.resize(square, Resampling.NEAREST, box))])
        if self.flip and coin < 0.5:
            pixels, labels = pixels.flip(-1), labels.flip(-1)
        return self.preprocessing.normalise(pixels) if self.preprocessing else pixels, labels

    def facts(self) -> dict[str, Any]:
        return {"task": "segmentation", "classes": self.classes, "input_shape": [3, self.size, self.size]}

    def content_digests(self) -> Digests:
        source, is_cut = _digest(self._found), self.pairs != self._found
        return Digests(source, _digest(self.pairs) if is_cut else source, is_cut)

    def without_augmentation(self) -> "Masks":
        plain = copy.copy(self)
        plain.flip, plain.min_crop_side = False, 1.0
        return plain

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing


def _digest(pairs: list[Pair]) -> str:
    return files_digest([[image for image, _ in pairs], [mask for _, mask in pairs]])


def mask_splits(root: Path) -> dict[str, Path]:
    """The folders of splits. One with a plain name counts even if it lacks images/, and is then refused."""
    return named_splits(root, lambda folder: folder.name in ("train", "val", "test") or (folder / "images").is_dir())


def _folder_of(root: Path, split: str) -> tuple[Path, bool]:
    """The folder with the files of `split`, and whether those must still be split by the seed."""
    splits = mask_splits(root)
    if split == "test" or (split != "all" and "val" in splits):
        return splits.get(split, root / split), False
    return splits.get("train", root), True


def _pairs(folder: Path) -> list[Pair]:
    images, masks = _by_name(folder / "images"), _by_name(folder / "masks")
    for name in sorted(images.keys() ^ masks.keys()):
        file, lacking = (images[name], "masks") if name in images else (masks[name], "images")
        raise ConfigError(f"{file} has no file of the same name in {folder / lacking}. Add that, or remove this one.")
    return [(image, masks[name]) for name, image in images.items()]


def _by_name(folder: Path) -> dict[Path, Path]:
    found: dict[Path, Path] = {}
    for file in list_images(folder):
        if (other := found.setdefault(file.relative_to(folder).with_suffix(""), file)) != file:
            raise ConfigError(f"{file} and {other.name} have the same name. Rename or remove one.")
    if not found:
        raise ConfigError(f"data.root: there are no images in {folder}. It needs images/ and masks/ side by side.")
    return found


def _read_mask(path: Path) -> "Image":
    """Its pixels are the stored numbers: a palette's indices, or grey levels."""
    with opened_image(path) as mask:
        if mask.format != "PNG" or mask.mode not in ("1", "L", "P", "I", "I;16"):
            raise ConfigError(
                f"{path} is a {mask.format} in mode {mask.mode}. Save masks as palette or grey PNG files, "
                "whose values are class numbers."
            )
        return require("PIL.Image", "vision").fromarray(np.asarray(mask).astype(np.int32))


def _values_in(pairs: list[Pair]) -> dict[int, Path]:
    """Each value, with a mask that has it."""
    seen: dict[int, Path] = {}
    for image, path in pairs:
        mask, (size, orientation) = _read_mask(path), read_header(image)
        if mask.size != (upright := size[::-1] if orientation > 4 else size):
            raise ConfigError(f"{path} has the size {mask.size}, and its image {upright}. Make them the same.")
        seen = dict.fromkeys(np.bincount(np.asarray(mask).ravel()).nonzero()[0].tolist(), path) | seen
    return seen


def _count(seen: dict[int, Path], ignore_label: int | None) -> int:
    used = sorted(seen.keys() - {ignore_label})
    if len(used) < 2 or used[-1] >= 4 * len(used) + 16:
        raise ConfigError(
            f"data.values: the masks have the values {str(sorted(seen))[:80]}, which are not class numbers counted "
            f"from 0, with {ignore_label} ignored. List each class's value, as in data.values=[0,255]."
        )
    return used[-1] + 1
