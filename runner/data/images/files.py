"""Image files without labels, for `predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.config.checks import Count
from runner.data.images.pipeline import Pipeline
from runner.data.images.pixel_range import RangeSetting, given_range
from runner.data.images.preprocessing import Preprocessing
from runner.data.images.reading import list_images, read_image, to_tensor


class _Files:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = [file for path in paths for file in (list_images(path) if path.is_dir() else [path])]

    def __len__(self) -> int:
        return len(self.files)

    def origin(self, index: int) -> dict[str, Any]:
        return {"input": str(self.files[index])}


class WholeImages(_Files):
    """Each image at its own size, as a detector takes it."""

    def __getitem__(self, index: int) -> torch.Tensor:
        return to_tensor(read_image(self.files[index]))

    def collate(self, images: list[torch.Tensor]) -> Any:
        return images


class ImageFiles(_Files):
    """Prepared like the validation images of `data=image_folder`."""

    def __init__(
        self,
        paths: Sequence[Path],
        size: Count | None = None,
        reduce_jpegs: bool = False,
        pixel_range: RangeSetting = None,
    ) -> None:
        super().__init__(paths)
        self.pipeline = Pipeline(size, reduce_jpegs=reduce_jpegs)
        self.pipeline.pixel_range = given_range(pixel_range)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.pipeline(self.files[index])

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.pipeline.preprocessing = preprocessing


class SmallImageFiles(_Files):
    """Brought to the shape of a data set that is held as arrays."""

    def __init__(self, paths: Sequence[Path], input_shape: Sequence[Count], pixel_range: RangeSetting = None) -> None:
        super().__init__(paths)
        self.channels, self.height, self.width = input_shape
        self.pixel_range = given_range(pixel_range)
        self.preprocessing: Preprocessing | None = None

    def __getitem__(self, index: int) -> torch.Tensor:
        image = read_image(self.files[index], self.pixel_range).convert("L" if self.channels == 1 else "RGB")
        tensor = to_tensor(image.resize((self.width, self.height)))
        return self.preprocessing.normalise(tensor) if self.preprocessing else tensor

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
