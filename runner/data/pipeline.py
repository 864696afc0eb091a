"""From an image file to a model's input."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from runner.data.images import read_image, to_tensor
from runner.data.preprocessing import READ, SCALE, Preprocessing, Step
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
            for step in self._fitting():
                image = _apply(step, image)
        if not isinstance(image, torch.Tensor):
            return self.preprocessing.normalise(to_tensor(image))
        tensor = v2.functional.to_dtype(image, torch.float32, scale=True).as_subclass(torch.Tensor)
        return self.preprocessing.normalise(tensor)

    def steps(self) -> list[Step]:
        """What it does to an image without augmentation, for other programs to repeat."""
        return [READ, *self._fitting(), SCALE, self.preprocessing.normalising()]

    def _fitting(self) -> list[Step]:
        wanted = self.preprocessing
        size = self.requested or wanted.size
        side, is_border = int(size / wanted.crop_share), wanted.crop_mode == "border"
        resizes: dict[str, Step] = {
            "center": {"op": "resize_shorter", "size": side},
            "squash": {"op": "resize", "width": side, "height": side},
            "border": {"op": "resize_longer", "size": side},
        }
        resize = resizes[wanted.crop_mode] | {"interpolation": wanted.interpolation}
        fill = [round(255 * value) for value in wanted.mean] if is_border else [0, 0, 0]
        padding = [{"op": "pad", "size": size, "fill": fill}] if is_border or side < size else []
        return [resize, *padding, {"op": "center_crop", "size": size}]


def _apply(step: Step, image: Any) -> Any:
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional as F

    height, width = F.get_size(image)
    if step["op"] == "center_crop":
        return F.center_crop(image, [step["size"]] * 2)
    if step["op"] == "pad":
        across, down = max(step["size"] - width, 0), max(step["size"] - height, 0)
        is_scaled = isinstance(image, torch.Tensor) and image.is_floating_point()
        fill = [value / 255 for value in step["fill"]] if is_scaled else step["fill"]
        sides = [across // 2, down // 2, (across + 1) // 2, (down + 1) // 2]
        return F.pad(image, sides, fill[: F.get_num_channels(image)])
    if step["op"] == "resize_longer":
        size = [max(1, round(side / (max(height, width) / step["size"]))) for side in (height, width)]
    else:
        size = [step["height"], step["width"]] if step["op"] == "resize" else [step["size"]]
    return F.resize(image, size, InterpolationMode(step["interpolation"]))
