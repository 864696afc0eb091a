"""Finding image files and reading them as upright RGB."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from runner.data.limits import check_file
from runner.errors import ConfigError, require

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)
MAX_PIXELS = 100_000_000
MAX_MIB = 256
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
_ORIENTATION = 0x0112
PixelRange = tuple[float, float] | None  # the values of a 16-bit or float image that become black and white
_said: set[str] = set()


def is_litter(name: str) -> bool:
    """Whether a file is hidden, or one that Windows or macOS leaves behind."""
    return name.startswith(".") or name.lower() in _LITTER


def list_images(folder: Path, quiet: bool = False) -> list[Path]:
    """The images in and under `folder`, in an order that is the same on every machine."""
    images: list[Path] = []
    others: list[Path] = []
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link leads in a circle.
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not is_litter(name))
        for name in sorted(names):
            if not is_litter(name):
                (images if name.lower().endswith(SUFFIXES) else others).append(Path(parent, name))
    if others and not quiet:
        log.warning(f"{len(others)} files in {folder} are not images of a known type and are skipped: {others[0].name}")
    return images


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """An image's stored width and height, and its EXIF orientation."""
    with opened_image(path) as image:
        # Pillow turns a TIFF upright by itself.
        orientation = 1 if image.format == "TIFF" else image.getexif().get(_ORIENTATION, 1)
        return image.size, orientation if orientation in range(1, 9) else 1


def check_image(path: Path) -> None:
    """Refuse, from its header alone, a file that is no image or is too large."""
    with opened_image(path):
        pass


def read_image(path: Path, pixel_range: PixelRange = None) -> Any:
    return read_reduced(path, None, pixel_range)[0]


def read_reduced(path: Path, side: int | None, pixel_range: PixelRange = None) -> tuple[Any, bool]:
    """The image, and whether it was reduced. A JPEG is decoded at 1/2, 1/4 or 1/8 if both sides keep `side` pixels."""
    pillow, operations = require("PIL.Image", "vision"), require("PIL.ImageOps", "vision")
    with opened_image(path) as stored:
        whole = stored.size
        if side:
            stored.draft(None, (side, side))
        is_reduced, image = stored.size != whole, operations.exif_transpose(stored)
        if is_deep(image):  # Converting it would clip it to white.
            image = pillow.fromarray(_eight_bits(image, pixel_range, path))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB"), is_reduced


def is_deep(image: "Image") -> bool:
    """Whether it has more than 8 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def _eight_bits(image: "Image", pixel_range: PixelRange, source: object) -> np.ndarray:
    low, high = pixel_range or (0, 1 if image.mode == "F" else 65535)
    values = (np.asarray(image, dtype=np.float64) - low) / (high - low)
    if pixel_range:
        values = values.clip(0, 1)
    if not (values.min() >= 0 and values.max() <= 1):
        raise ValueError("its values are NaN, or outside 0..65535 for integers, or 0..1 for floats")
    if not pixel_range and values.min() < values.max() < 2 / 255:
        say_dark(
            source,
            "It uses little of the range of its format. For data=image_folder and data=masks, a new run can set "
            "data.pixel_range=[low,high]. For other data, convert the images to 8 bits.",
        )
    return (values * 255).round().astype(np.uint8)


def say_dark(source: object, advice: str) -> None:
    if advice not in _said:
        _said.add(advice)
        log.warning(f"{source} comes out nearly black. {advice}")


def to_tensor(image: Any) -> torch.Tensor:
    """Shape (C, H, W), values in 0..1."""
    array = np.atleast_3d(np.array(image))
    return torch.from_numpy(array).permute(2, 0, 1).contiguous().float().div_(255)


@contextmanager
def opened_image(path: Path) -> Iterator[Any]:
    """What goes wrong while it is open becomes an error that names the file."""
    pillow = require("PIL.Image", "vision")
    check_file(path, MAX_MIB, "an image")
    too_large = ConfigError(f"{path} has more than the {MAX_PIXELS:,} pixels allowed in an image. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except pillow.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = "it is not an image of a known type" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise ConfigError(f"Cannot read {path}: {reason}. Replace or remove the file.") from error
