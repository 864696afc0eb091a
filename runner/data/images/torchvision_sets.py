"""MNIST and CIFAR-10, fetched and read by torchvision."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.data.download import cache_dir
from runner.data.images.arrays import ImageArrays, Split
from runner.errors import ConfigError, first_line, require


class MNIST(ImageArrays):
    def __init__(self, split: Split, root: str | None = None, download: bool = True) -> None:
        dataset = _load("MNIST", split, root, download)
        super().__init__(dataset.data.numpy()[:, None], dataset.targets.numpy(), list("0123456789"))


class CIFAR10(ImageArrays):
    def __init__(self, split: Split, root: str | None = None, download: bool = True) -> None:
        dataset = _load("CIFAR10", split, root, download)
        super().__init__(dataset.data.transpose(0, 3, 1, 2), np.array(dataset.targets), dataset.classes)


def _load(name: str, split: Split, root: str | None, download: bool) -> Any:
    kind = getattr(require("torchvision.datasets", "vision"), name)
    folder = Path(root).expanduser() if root else cache_dir("torchvision")
    try:
        return kind(folder, train=split == "train", download=download)
    except (RuntimeError, OSError) as error:
        raise ConfigError(
            f"data.root: cannot get {name} in {folder}: {first_line(error)}\n"
            "Name a folder in which torchvision has it, or let it download with data.download=true."
        ) from error
