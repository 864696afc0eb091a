"""A segmentation's masks at the images' own sizes, as arrays or as PNG files."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from runner.data.images.files import ImageFiles, SmallImageFiles
from runner.data.images.reading import read_header
from runner.errors import ConfigError, require
from runner.protocols import Dataset, InputMembers, Row
from runner.system.files import atomic

log = logging.getLogger(__name__)
_MARK = "Software", "runner predict"  # in each PNG, so that no other file is ever written over


class Masks:
    """They are written to `folder`, or without one kept in `arrays`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder and folder.expanduser().absolute()
        self.arrays: list[np.ndarray] = []
        self._images: Sequence[Path] = ()  # where each input is a whole image file, stretched
        self._targets: list[Path] = []

    def begin(self, dataset: Dataset, members: InputMembers, given: Sequence[Path]) -> None:
        """`given` are the files and folders that the user named."""
        if isinstance(dataset, ImageFiles):
            raise ConfigError(
                "--masks: the run's data.predict crops each image, so a mask would not cover it. "
                "Set data.predict._target_=runner.data.images.files.SmallImageFiles, or give tensors from Python."
            )
        if isinstance(dataset, SmallImageFiles):
            self._images = dataset.files
        elif given:
            log.info("data.predict is your own, so each mask has the size of the model's input, not of the file.")
        if self.folder:
            origins = [members.origin(n).get("input") for n in range(len(dataset))] if members.origin and given else []
            files = [Path(origin) for origin in origins if isinstance(origin, str | os.PathLike)]
            names = _names(files, given) if len(files) == len(dataset) else map("{}.png".format, range(len(dataset)))
            self._targets = [self.folder / name for name in names]
            _refuse_harm(self.folder, self._targets, given, files)

    def add(self, index: int, probabilities: Tensor, input_size: Sequence[int]) -> Row:
        """The columns to add to the rows of this input."""
        if self._images:
            (width, height), orientation = read_header(self._images[index])
            input_size = (width, height) if orientation > 4 else (height, width)
        mask = _likeliest(probabilities, input_size)
        if not self.folder:
            self.arrays.append(mask)
            return {}
        _write(self._targets[index], mask, len(probabilities))
        return {"mask": str(self._targets[index])}


def _likeliest(probabilities: Tensor, size: Sequence[int]) -> np.ndarray:
    """Logarithms are resized, as validation resizes logits. A class at a time, since a photo may be large."""
    best, mask = torch.full(tuple(size), -torch.inf), torch.zeros(tuple(size), dtype=torch.long)
    for label, plane in enumerate(probabilities.float().clamp_min(torch.finfo(torch.float32).tiny).log()):
        scores = F.interpolate(plane[None, None], tuple(size), mode="bilinear")[0, 0]
        mask.masked_fill_(scores > best, label)
        best = torch.maximum(best, scores)
    return mask.numpy()


def _names(files: list[Path], given: Sequence[Path]) -> list[str]:
    """Each file's path from the folder that holds all inputs. Where two would clash, they keep their suffixes."""
    folders = [path if path.is_dir() else path.parent for path in given] + [file.parent for file in files]
    root = os.path.commonpath([os.path.abspath(folder) for folder in folders])
    paths = [os.path.relpath(file, root) for file in files]
    names = {path: f"{os.path.splitext(path)[0]}.png" for path in paths}
    counts = Counter(name.casefold() for name in names.values())  # Some file systems ignore case.
    names = {path: f"{path}.png" if counts[name.casefold()] > 1 else name for path, name in names.items()}
    owners: dict[str, str] = {}
    for path, name in names.items():
        if (other := owners.setdefault(name.casefold(), path)) != path:
            raise ConfigError(f"--masks: the masks of {other} and {path} would have the same name. Rename one.")
    return [names[path] for path in paths]


def _refuse_harm(folder: Path, targets: list[Path], given: Sequence[Path], files: list[Path]) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--masks: {folder} is a file. Name a folder.")
    for path in given:
        if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
            raise ConfigError(f"--masks: the masks would lie among the inputs in {path}. Choose a folder outside it.")
    inputs = {file.resolve() for file in files}
    for target in filter(Path.exists, targets):
        if target.resolve() in inputs or not _is_predicted(target):
            what = "one of the inputs" if target.resolve() in inputs else "not a mask that predict wrote"
            raise ConfigError(f"--masks: {target} would be written over, and is {what}. Choose another folder.")


def _is_predicted(path: Path) -> bool:
    with suppress(OSError), require("PIL.Image", "vision").open(path, formats=["PNG"]) as image:
        return bool(image.info.get(_MARK[0]) == _MARK[1])
    return False


def _write(path: Path, mask: np.ndarray, classes: int) -> None:
    image = require("PIL.Image", "vision").fromarray(mask.astype(np.uint8 if classes <= 256 else np.uint16))
    if classes <= 256:  # PASCAL VOC's colours, so that a viewer shows more than black.
        image.putpalette([sum((n >> 3 * i + c & 1) << 7 - i for i in range(3)) for n in range(256) for c in range(3)])
    notes = require("PIL.PngImagePlugin", "vision").PngInfo()
    notes.add_text(*_MARK)
    with atomic(path) as temporary:
        image.save(temporary, "PNG", pnginfo=notes)
