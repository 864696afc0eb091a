"""The values in mask files, and which class each stands for. A colour is packed into one number."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from runner.data.images.mask_layouts import Pair
from runner.data.images.reading import opened_image, read_header
from runner.errors import ConfigError

log = logging.getLogger(__name__)
Value = int | str | Sequence[int]  # as the config has it: a number, "#rrggbb" or [r, g, b]
Seen = dict[int, Path]  # each value, with a mask that has it
_COLOUR = 1 << 24  # marks a colour that is not a grey. A grey is its level, whichever way it is stored.
_HEX = re.compile(r"#[0-9a-fA-F]{6}")
_MOST_COLOURS = 200


def is_colour(value: object) -> bool:
    return bool(_HEX.fullmatch(value)) if isinstance(value, str) else isinstance(value, Sequence)


def packed(key: str, value: Value) -> int:
    if isinstance(value, int):
        return value
    parts = (bytes.fromhex(value[1:]) if is_colour(value) else b"") if isinstance(value, str) else value
    if len(parts) != 3 or not all(0 <= part <= 255 for part in parts):
        raise ConfigError(f"{key}: {value!r} is not a number or a colour. Write a colour as [255,0,0].")
    return int(_packed(np.array(list(parts), np.uint8)))


def has_colours(seen: Seen) -> bool:
    return max(seen, default=0) >= _COLOUR


def colour_name(value: int) -> str:
    return f"#{value - _COLOUR if value >= _COLOUR else value * 0x010101:06x}"


def shown(value: int, as_colour: bool = False) -> str:
    is_listed = as_colour or value >= _COLOUR
    return str(list(bytes.fromhex(colour_name(value)[1:]))).replace(" ", "") if is_listed else str(value)


def read_mask(path: Path, as_colours: bool = False) -> np.ndarray:
    """Grey levels, packed colours, or a palette's indices. With `as_colours`, a palette gives its colours."""
    with opened_image(path) as mask:
        if mask.format in ("JPEG", "MPO"):
            raise ConfigError(f"{path} is a JPEG, whose compression changes a mask's values. Save masks as PNG files.")
        if len(mask.getbands()) > 1 or (as_colours and mask.mode in ("P", "1")):
            return _packed(np.asarray(mask.convert("RGB")))
        stored = np.asarray(mask)
        if mask.mode == "F" and not ((np.abs(stored) < _COLOUR) & (stored == stored.round())).all():
            raise ValueError("a mask needs whole numbers, and this one has fractions or missing values")
        return stored.astype(np.int32)


def _packed(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(pixels.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue).astype(np.int32)


def values_in(pairs: list[Pair], as_colours: bool = False) -> Seen:
    seen: Seen = {}
    for image, path in pairs:
        mask, (size, orientation) = read_mask(path, as_colours), read_header(image)
        if mask.shape[::-1] != (upright := size[::-1] if orientation > 4 else size):
            raise ConfigError(f"{path} has the size {mask.shape[::-1]}, and its image {upright}. Make them the same.")
        is_small = mask.min() >= 0 and mask.max() < 2**16  # Counting is much quicker than sorting.
        found = np.bincount(mask.ravel()).nonzero()[0] if is_small else np.unique(mask)
        seen = dict.fromkeys(found.tolist(), path) | seen
        if has_colours(seen) and len(seen) > _MOST_COLOURS:
            raise ConfigError(
                f"{path} brings the masks to more than {_MOST_COLOURS} colours, so they cannot each be a class. Save "
                "the masks without smoothed edges, and resize them only by the nearest neighbour."
            )
    return seen


def count_classes(seen: Seen, ignored: int | None) -> int:
    used = sorted(seen.keys() - {ignored})
    if len(used) < 2 or used[0] < 0 or used[-1] >= 4 * len(used) + 16:
        raise not_class_numbers(seen, ignored)
    return used[-1] + 1


def not_class_numbers(seen: Seen, ignored: int | None) -> ConfigError:
    return ConfigError(
        f"data.values: the masks have the values {str(sorted(seen))[:80]}, which are not class numbers counted "
        f"from 0, with {ignored} ignored. List each class's value, as in data.values=[0,255]."
    )


def unordered_colours(seen: Seen) -> ConfigError:
    colours = ",".join(shown(value, as_colour=True) for value in sorted(seen)[:32])
    return ConfigError(
        "data.values: the masks are in colour, and runner cannot know which colour is which of data.classes. "
        f"Put the masks' colours into the order of the classes: 'data.values=[{colours}]'."
    )


def say_absent(split: str, names: Sequence[str], seen: Collection[int], ignored: int | None) -> None:
    """`names` are the classes that no mask of the split has."""
    listed = ", ".join(f'"{name}"' for name in names[:10]) + (", ..." if len(names) > 10 else "")
    if split != "train":
        log.info(f"The masks to score have no pixel of {listed}. Such a class counts in miou only if it is predicted.")
        return
    hint = ""
    if ignored is not None and ignored in seen:
        hint = f" Pixels of the value {shown(ignored)} are ignored; if they are a class, list it there."
    log.warning(
        f"The training masks have no pixel of {listed}, which the model therefore cannot learn. "
        f"Check data.classes and data.values.{hint}"
    )
