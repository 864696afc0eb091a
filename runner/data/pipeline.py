"""From an image file to a model's input."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from runner.data.images import read_image, to_tensor
from runner.data.preprocessing import Preprocessing
from runner.errors import ConfigError, require

_DEFAULT = Preprocessing(size=64)


class Pipeline:
    """Read, apply `transforms`, bring to a square of `size`, and normalise as the model expects."""

    def __init__(
        self, size: int | None, transforms: Iterable[Callable[[Any], Any]] = (), min_crop_area: float | None = None
    ) -> None:
        require("torchvision", "vision")
        self.requested, self.transforms, self.min_crop_area = size, list(transforms), min_crop_area
        self.preprocessing = _DEFAULT
        if any(type(transform).__name__ == "Normalize" for transform in self.transforms):
            raise ConfigError(
                "data.transforms: Normalize would apply to training images alone. Leave it out: all images "
                "are normalised as the model's `preprocessing` says."
            )

    def __call__(self, path: Path) -> torch.Tensor:
        from torchvision.transforms import InterpolationMode, v2

        image = read_image(path)
        for transform in self.transforms:
            image = transform(image)
        size = self.requested or self.preprocessing.size
        mode = InterpolationMode(self.preprocessing.interpolation)
        if self.min_crop_area is not None:
            image = v2.RandomResizedCrop(size, (self.min_crop_area, 1.0), interpolation=mode)(image)
        elif not (self.transforms and v2.functional.get_size(image) == [size, size]):
            resized = v2.functional.resize(image, [int(size / self.preprocessing.crop_share)], mode)
            image = v2.functional.center_crop(resized, [size, size])
        if not isinstance(image, torch.Tensor):
            return self.preprocessing.normalise(to_tensor(image))
        tensor = v2.functional.to_dtype(image, torch.float32, scale=True).as_subclass(torch.Tensor)
        return self.preprocessing.normalise(tensor)
