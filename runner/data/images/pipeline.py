"""From an image file to a model's input."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from runner.data.images.albumentations import applied, is_albumentations, steps_of
from runner.data.images.preprocessing import SCALE, Preprocessing, Step, read_step
from runner.data.images.reading import PixelRange, read_reduced, to_tensor
from runner.errors import ConfigError, require

if TYPE_CHECKING:
    from runner.data.images.pixel_cache import PixelCache

_DEFAULT = Preprocessing(size=64)
# Torchvision's transforms that count in no pixels, and so do the same to a smaller image.
_SCALE_FREE = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine", "RandomPerspective"),
    *("ColorJitter", "RandomPhotometricDistort", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize"),
    *("RandomSolarize", "RandomAutocontrast", "RandomEqualize", "RandomChannelPermutation", "RandomErasing"),
    *("ToImage", "ToTensor", "PILToTensor", "ToDtype"),
}


class Pipeline:
    """Read, apply `transforms`, bring to a square of `size`, and normalise as the model expects."""

    # Defaults for a Pipeline that an earlier release pickled.
    reduce_jpegs = False
    cache: "PixelCache | None" = None
    pixel_range: PixelRange = None

    def __init__(
        self,
        size: int | None,
        transforms: Iterable[Callable[[Any], Any]] = (),
        min_crop_area: float | None = None,
        reduce_jpegs: bool = False,
    ) -> None:
        require("torchvision", "vision")
        self.requested, self.transforms, self.min_crop_area = size, list(transforms), min_crop_area
        self.preprocessing, self.reduce_jpegs = _DEFAULT, reduce_jpegs
        steps = [step for transform in self.transforms for step in steps_of(transform)]
        if any(is_albumentations(step) and getattr(step, "processors", None) for step in steps):
            raise ConfigError(
                "data.transforms: these images have no boxes or keypoints. Leave out bbox_params and keypoint_params."
            )
        if any(type(step).__name__ == "Normalize" for step in steps):
            raise ConfigError(
                "data.transforms: Normalize would apply to training images alone. Leave it out: all images "
                "are normalised as the model's `preprocessing` says."
            )

    def __call__(self, path: Path) -> torch.Tensor:
        image = self.unfinished(path)
        return self.finish(image[None])[0] if image.dtype == torch.uint8 else image

    def unfinished(self, path: Path) -> torch.Tensor:
        """The image as uint8 of shape (H, W, C), for `finish`. If a transform makes a tensor, the final input."""
        from torchvision.transforms import InterpolationMode, v2

        image = self._decoded(path)
        for transform in self.transforms:
            image = applied(transform, image) if is_albumentations(transform) else transform(image)
        size = self.requested or self.preprocessing.size
        if self.min_crop_area is not None:
            mode = InterpolationMode(self.preprocessing.interpolation)
            crop = v2.RandomResizedCrop(size, (self.min_crop_area, 1.0), interpolation=mode)
            if self.reduce_jpegs and not self.transforms and mode.value in ("bilinear", "bicubic"):
                # Several times as quick as Pillow, from which it differs by rounding.
                return crop(torch.from_numpy(np.array(image)).permute(2, 0, 1)).permute(1, 2, 0)
            image = crop(image)
        elif self.transforms and v2.functional.get_size(image) != [size, size]:
            image = self._fitted(image)
        if isinstance(image, torch.Tensor):
            tensor = v2.functional.to_dtype(image, torch.float32, scale=True).as_subclass(torch.Tensor)
            return self.preprocessing.normalise(tensor)
        array = np.atleast_3d(np.array(image))
        return torch.from_numpy(array) if array.dtype == np.uint8 else self.preprocessing.normalise(to_tensor(image))

    def finish(self, images: torch.Tensor) -> torch.Tensor:
        """Turn a batch from `unfinished` into the model's input. The loader may do this on the device."""
        return self.preprocessing.from_bytes(images.permute(0, 3, 1, 2).contiguous())

    def kept_side(self) -> int | None:
        """The shorter side down to which a JPEG may be reduced, so that no crop of it is enlarged."""
        known = (t for t in self.transforms if type(t).__module__.startswith("torchvision."))
        if not self.reduce_jpegs or sum(type(t).__name__ in _SCALE_FREE for t in known) < len(self.transforms):
            return None
        share = self.preprocessing.crop_share if self.min_crop_area is None else math.sqrt(self.min_crop_area)
        return math.ceil((self.requested or self.preprocessing.size) / share) if share else None

    def steps(self) -> list[Step]:
        """What it does to an image without augmentation, for other programs to repeat."""
        read = read_step(self.pixel_range) | ({"draft": side} if (side := self.kept_side()) else {})
        return [read, *self._fitting(), SCALE, self.preprocessing.normalising()]

    def _decoded(self, path: Path) -> Any:
        """The image after the work that is the same in every epoch, from the cache if it is there."""
        side, is_plain = self.kept_side(), not self.transforms and self.min_crop_area is None

        def decode() -> tuple[Any, bool]:
            image, is_reduced = read_reduced(path, side, self.pixel_range)
            return self._fitted(image) if is_plain else image, is_reduced

        if self.cache is None or (self.cache.mode == "auto" and not side):
            return decode()[0]
        return self.cache.read(path, (side, self._fitting() if is_plain else None, *(self.pixel_range or ())), decode)

    def _fitted(self, image: Any) -> Any:
        for step in self._fitting():
            image = _apply(step, image)
        return image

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
