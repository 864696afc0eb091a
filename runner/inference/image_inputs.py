"""Images for a stored run's model, from files or from Pillow, prepared as in its validation."""

import copy
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

from runner.assembly.experiment import Components, make_dataset
from runner.assembly.instantiate import factory
from runner.data.images.files import ImageFiles, SmallImageFiles, WholeImages
from runner.data.images.pipeline import Pipeline
from runner.data.images.preprocessing import Preprocessing
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.protocols import Dataset, DatasetMembers, ModelMembers

if TYPE_CHECKING:
    from PIL.Image import Image

MakeReader = Callable[[list[Path]], Dataset]
_READERS = [f"{kind.__module__}.{kind.__name__}" for kind in (ImageFiles, SmallImageFiles, WholeImages)]
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_image(value: object) -> "TypeGuard[Image]":
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def has_builtin_reader(components: Components) -> bool:
    part = components.blueprint.data.get("predict")
    return part is not None and isinstance(part.node, dict) and part.name in _READERS


def image_reader(components: Components) -> MakeReader:
    """Makes a dataset of inputs from image files. It can be used after the run is closed."""
    data, preprocessing = components.blueprint.data, read(ModelMembers, components.model).preprocessing
    if "predict" in data and (has_builtin_reader(components) or not data["predict"].name.startswith("runner.")):
        return partial(_adapted, factory("data.predict", data["predict"].node, components.facts, 1), preprocessing)
    if "predict" not in data and "val" in data and "data.val" in components.blueprint.data["val"].objects:
        val = make_dataset(data["val"], components.facts, model=components.model)
        if isinstance(pipeline := getattr(val, "pipeline", None), Pipeline):
            return partial(_with_pipeline, pipeline)
    raise ConfigError(
        "runner does not know how this run prepares an image, because no data.predict of it reads image files. "
        "Apply your dataset's own transform, and give the tensors."
    )


def _adapted(make: MakeReader, preprocessing: Preprocessing | None, paths: list[Path]) -> Dataset:
    reader = make(paths)
    if preprocessing is not None and (use := read(DatasetMembers, reader).use_preprocessing):
        use(preprocessing)
    return reader


def _with_pipeline(pipeline: Pipeline, paths: list[Path]) -> Dataset:
    reader = ImageFiles(paths)
    reader.pipeline = copy.copy(pipeline)
    reader.pipeline.cache = None
    return reader


@dataclass(frozen=True)
class Preprocess:
    make_reader: MakeReader

    def __call__(self, image: "str | os.PathLike[str] | Image") -> Tensor:
        if is_image(image):
            with as_files([image]) as paths:
                return self.make_reader(paths)[0]
        if not isinstance(image, str | os.PathLike):
            raise ConfigError(f"preprocess takes the path of an image or a PIL image, not a {type(image).__name__}.")
        if not (path := Path(image).expanduser().absolute()).is_file():
            raise ConfigError(f"preprocess: {path} is not a file. Give one image.")
        return self.make_reader([path])[0]


@contextmanager
def as_files(images: "Sequence[Image]") -> Iterator[list[Path]]:
    """Lossless temporary files, named by number, so that the images take the very way that files take."""
    with TemporaryDirectory(prefix="runner-") as folder:
        yield [_saved(image, Path(folder, str(number))) for number, image in enumerate(images)]


def _saved(image: "Image", stem: Path) -> Path:
    from PIL import ImageOps

    if source := _unchanged_jpeg(image):  # With data.reduce_jpegs, it is decoded at a smaller scale.
        return shutil.copyfile(source, stem.with_suffix(".jpg"))
    upright = ImageOps.exif_transpose(image)
    if upright.mode in _PNG_MODES:
        upright.save(path := stem.with_suffix(".png"), compress_level=0)
    else:
        is_deep = upright.mode.startswith(("I", "F"))
        upright = upright if is_deep else upright.convert("RGBA" if upright.has_transparency_data else "RGB")
        upright.save(path := stem.with_suffix(".tif"), compression="raw")
    return path


def _unchanged_jpeg(image: "Image") -> str | None:
    from PIL import Image

    if image.format in ("JPEG", "MPO") and (name := getattr(image, "filename", None)):
        with suppress(OSError), Image.open(name) as stored:
            if (stored.size, stored.getexif(), stored.tobytes()) == (image.size, image.getexif(), image.tobytes()):
                return str(name)
    return None


def preprocessing_as_run(components: Components) -> Preprocessing | None:
    """The model's `preprocessing`, with the size and the fitting that the run's data used in place of the weights'."""
    own = read(ModelMembers, components.model).preprocessing
    if not (isinstance(own, Preprocessing) and has_builtin_reader(components)):
        return None
    reader = image_reader(components)([])
    if isinstance(reader, ImageFiles):
        return replace(own, size=reader.pipeline.requested or own.size)
    if isinstance(reader, SmallImageFiles):
        return replace(own, size=reader.height, crop_share=1.0, interpolation="bicubic", crop_mode="squash")
    return None
