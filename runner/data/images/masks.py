"""Images with a class for each pixel: in split folders, or in one tree that the seed splits."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch

from runner.config.checks import Count, Fraction, Range, Whole
from runner.data.digests import Digests, files_digest
from runner.data.images import mask_values
from runner.data.images.checks import check_images
from runner.data.images.mask_layouts import Pair, pairs_of
from runner.data.images.mask_values import Value, is_colour, packed, read_mask, values_in
from runner.data.images.pixel_range import RangeSetting, given_range, range_facts
from runner.data.images.preprocessing import Preprocessing
from runner.data.images.reading import read_image, to_tensor
from runner.data.limits import check_folder
from runner.data.splitting import split_indices
from runner.errors import ConfigError
from runner.protocols import Row
from runner.tasks.conventions import IGNORED

Side = Annotated[float, Range("above 0 and up to 1", lambda x: 0 < x <= 1)]


class Masks:
    """An item is an image of (3, size, size) and its mask of (size, size), in which -100 marks ignored pixels."""

    def __init__(
        self,
        root: str,
        split: Literal["train", "val", "test", "all"],
        classes: Sequence[str] | None = None,
        values: Sequence[Value] | None = None,
        ignore_label: Value | None = 255,
        size: Count = 128,
        flip: bool = False,
        min_crop_side: Side = 1.0,
        val_share: Fraction = 0.2,
        seed: Whole = 0,
        pixel_range: RangeSetting = None,
    ) -> None:
        self.size, self.flip, self.min_crop_side = size, flip, min_crop_side
        self.preprocessing: Preprocessing | None = None
        self._found, is_shared = pairs_of(check_folder("data.root", root), split)
        self.pairs = self._found
        if is_shared:
            self.pairs = [self._found[index] for index in split_indices(len(self._found), val_share, seed, split)]
        check_images([image for image, _ in self.pairs])
        self._measured = range_facts([image for image, _ in self.pairs], pixel_range, split)
        self.pixel_range = given_range(self._measured.get("pixel_range", pixel_range))
        self._learn_classes(split, classes, values, ignore_label)

    def _learn_classes(
        self, split: str, classes: Sequence[str] | None, values: Sequence[Value] | None, ignore_label: Value | None
    ) -> None:
        if values is None and classes and all(map(is_colour, classes)):  # The training set named them so.
            values = classes
        ignored = None if ignore_label is None else packed("data.ignore_label", ignore_label)
        self._as_colours = any(map(is_colour, values or ()))
        # A class may occur only among the images that are held out.
        seen = values_in(self.pairs if classes or values else self._found, self._as_colours)
        if values is None and mask_values.has_colours(seen):
            self._as_colours, seen = True, values_in(self._found, as_colours=True)
            if classes:
                raise mask_values.unordered_colours(seen)
            # White is a class like any other, unless it is named as a colour.
            values = [mask_values.colour_name(v) for v in sorted(seen) if v != ignored or not is_colour(ignore_label)]
        if values is None:
            numbers = list(range(len(classes) if classes else mask_values.count_classes(seen, ignored)))
        else:
            numbers = [packed("data.values", value) for value in values]
        self.classes = list(classes or map(mask_values.colour_name if self._as_colours else str, numbers))
        if len(set(numbers)) != len(numbers) or len(numbers) != len(self.classes):
            raise ConfigError("data.values must have one value for each of data.classes, and none twice.")
        labels = {value: label for label, value in enumerate(numbers) if values is not None or value != ignored}
        for value, mask in seen.items():
            if value not in labels and value != ignored:
                raise ConfigError(
                    f"{mask} has the value {mask_values.shown(value, self._as_colours)}, which is none of the "
                    f"{len(numbers)} classes. Correct the mask, or set data.classes, data.values or data.ignore_label."
                    + " In a palette image the value is a colour's index, so you may not need data.values."
                    * (values is not None and not self._as_colours and 0 < value < len(numbers))
                )
        self._values = np.array(sorted({*labels, *seen}))
        self._labels = np.array([labels.get(value, IGNORED) for value in self._values.tolist()], np.int64)
        if absent := [self.classes[label] for value, label in labels.items() if value not in seen]:
            # Where all that is scored is of one class, every score is perfect.
            is_perfect = len(labels) - len(absent) < 2 and ignored in seen.keys() - labels.keys()
            if split == "train" and is_perfect and len(values_in(self._found, self._as_colours).keys() & labels) < 2:
                raise mask_values.not_class_numbers(seen, ignored)
            mask_values.say_absent(split, absent, seen.keys() - labels.keys(), ignored)

    def __len__(self) -> int:
        return len(self.pairs)

    def origin(self, index: int) -> Row:
        return {"input": str(self.pairs[index][0])}

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        from PIL.Image import Resampling, fromarray

        image = read_image(self.pairs[index][0], self.pixel_range)
        mask = fromarray(read_mask(self.pairs[index][1], self._as_colours))
        zoom, across, down, coin = torch.rand(4).tolist()
        width, height = (round(side * (1 - zoom * (1 - self.min_crop_side))) or 1 for side in image.size)
        left, top = round(across * (image.width - width)), round(down * (image.height - height))
        box, square = (left, top, left + width, top + height), (self.size, self.size)
        pixels = to_tensor(image.resize(square, box=box))
        values = np.asarray(mask.resize(square, Resampling.NEAREST, box))
        places = self._values.searchsorted(values).clip(max=len(self._values) - 1)
        labels = torch.from_numpy(np.where(self._values[places] == values, self._labels[places], IGNORED))
        if self.flip and coin < 0.5:
            pixels, labels = pixels.flip(-1), labels.flip(-1)
        return self.preprocessing.normalise(pixels) if self.preprocessing else pixels, labels

    def facts(self) -> dict[str, Any]:
        shape = [3, self.size, self.size]
        return {"task": "segmentation", "classes": self.classes, "input_shape": shape, **self._measured}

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
