"""Which values of 16-bit and float images become black and white. One range serves a whole run."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from runner.config.checks import Auto
from runner.data.digests import spread
from runner.data.images.reading import PixelRange, is_deep, opened_image, say_dark
from runner.errors import ConfigError

log = logging.getLogger(__name__)
RangeSetting = Sequence[float] | Auto | None  # "auto" stays where the run has no measured range.
_LOOKED_AT, _MEASURED = 16, 256  # images
_PIXELS = 20_000  # of each image, for the quantiles
_NARROW = 1 / 4  # of the format's range. Anything wider keeps 64 levels or more as it is.
_STRAY = 0.001  # the share of pixels at each end that may be dead or hot


def given_range(setting: RangeSetting) -> PixelRange:
    if setting is None or isinstance(setting, str):
        return None
    if len(setting) != 2 or not -np.inf < setting[0] < setting[1] < np.inf:
        raise ConfigError(f"data.pixel_range: {list(setting)} is not a range. Give black and white, as in [0,4095].")
    return float(setting[0]), float(setting[1])


def range_facts(files: Sequence[Path], setting: RangeSetting, split: str) -> dict[str, list[float]]:
    """What the training set measures, so that the run's other readers get it for their `auto`."""
    if setting != "auto" or split != "train" or not (found := _measured(files)):
        return {}
    log.info(
        f"The images have more than 8 bits, and use the values from {found[0]:g} to {found[1]:g}. These become black "
        "and white. data.pixel_range=[low,high] sets another range."
    )
    return {"pixel_range": list(found)}


def _measured(files: Sequence[Path]) -> PixelRange:
    if not any(_is_deep(files[index]) for index in spread(len(files), _LOOKED_AT)):
        return None
    samples, ends, white = [], [], 1
    for index in spread(len(files), _MEASURED):
        with opened_image(files[index]) as image:
            if is_deep(image):
                values, white = np.asarray(image).ravel(), max(white, 1 if image.mode == "F" else 65535)
                if not np.isfinite(values).all():
                    raise ValueError("it has values that are NaN or infinite")
                ends += [float(values.min()), float(values.max())]
                samples.append(values[:: len(values) // _PIXELS | 1].astype(np.float64))
    low, high = min(ends, default=0), max(ends, default=0)
    if low == high:
        return None
    fits = low >= 0 and high <= white
    most = np.quantile(np.concatenate(samples), [_STRAY, 1 - _STRAY], method="nearest").tolist()
    if 0 < 8 * (most[1] - most[0]) < high - low:  # A few hot pixels must not turn all others black.
        low, high = most
    return None if fits and high - low >= _NARROW * white else (low, high)


def _is_deep(path: Path) -> bool:
    with suppress(ConfigError), opened_image(path) as image:  # A broken file is for `data.verify` to name.
        is_cut = image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile)
        if is_cut and image.format in ("PNG", "TIFF") and np.asarray(image)[..., :3].max() < 16:
            say_dark(path, "Only the upper 8 bits of a 16-bit colour image are read. Convert such images to 8 bits.")
        return is_deep(image)
    return False
