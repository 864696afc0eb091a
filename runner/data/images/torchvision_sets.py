"""MNIST and CIFAR-10, fetched and read by torchvision."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.download import cache_dir
from runner.data.images.arrays import ImageArrays, Scaled, Split, scale
from runner.data.kept import kept
from runner.errors import ConfigError, first_line, require


class MNIST(ImageArrays):
    def __init__(self, split: Split, root: str | None = None, download: bool = True) -> None:
        def content(dataset: Any) -> Scaled:
            return scale(dataset.data.numpy()[:, None], dataset.targets.numpy(), list("0123456789"))

        self._hold(_read("MNIST", "MNIST/*/*", content, split, root, download))


class CIFAR10(ImageArrays):
    def __init__(self, split: Split, root: str | None = None, download: bool = True) -> None:
        def content(dataset: Any) -> Scaled:
            return scale(dataset.data.transpose(0, 3, 1, 2), np.array(dataset.targets), dataset.classes)

        self._hold(_read("CIFAR10", "cifar-10-batches-py/*", content, split, root, download))


def _read(
    name: str, pattern: str, content: Callable[[Any], Scaled], split: Split, root: str | None, download: bool
) -> Scaled:
    """`pattern` matches the files that torchvision reads."""
    folder = Path(root).expanduser() if root else cache_dir("torchvision")
    files = filter(Path.is_file, sorted(folder.glob(pattern)))
    return kept((name, folder, split), files, lambda: content(_load(name, split, folder, download)))


def _load(name: str, split: Split, folder: Path, download: bool) -> Any:
    kind = getattr(require("torchvision.datasets", "vision"), name)
    try:
        return kind(folder, train=split == "train", download=download)
    except (RuntimeError, OSError) as error:
        raise ConfigError(
            f"data.root: cannot get {name} in {folder}: {first_line(error)}\n"
            "Name a folder in which torchvision has it, or let it download with data.download=true."
        ) from error
