"""Finding broken and truncated images before training, without decoding the sound ones."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from runner.data.images.reading import opened_image
from runner.errors import ConfigError
from runner.system.progress import counted

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_MOST_NAMED = 20
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}
_STRIPS, _TILES = (273, 279), (324, 325)  # TIFF's tags for offsets and lengths


def check_images(files: Sequence[Path]) -> None:
    """Refuse broken images. The error names them all, so that one round of repairs is enough."""
    faults = []
    for index in counted(len(files), "Checking images"):
        path = files[index]
        try:
            with opened_image(path) as image:
                # Many sound files have bytes after their end, so only the decoder may refuse one.
                if not _ends_as_stated(image, path):
                    image.draft(None, (1, 1))
                    image.load()
        except ConfigError as error:
            faults.append(str(error))
    if faults:
        more = [f"And {len(faults) - _MOST_NAMED:,} more."] if len(faults) > _MOST_NAMED else []
        raise ConfigError("\n".join([*faults[:_MOST_NAMED], *more]))


def _ends_as_stated(image: "ImageFile", path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        head, size = file.read(8), file.seek(0, os.SEEK_END)
        if ending := _ENDINGS.get(image.format or ""):
            file.seek(-len(ending), os.SEEK_END)
            return file.read() == ending
    if image.format == "WEBP":
        return int.from_bytes(head[4:8], "little") + 8 <= size
    if image.format == "BMP":
        return int.from_bytes(head[2:6], "little") == size
    if image.format == "TIFF":
        tags = image.getexif()
        offsets, lengths = (np.atleast_1d(tags.get(tag, ())) for tag in (_STRIPS if _STRIPS[0] in tags else _TILES))
        return 0 < len(offsets) == len(lengths) and int((offsets + lengths).max()) <= size
    codec, _, offset, _ = image.tile[0]  # PPM
    depth = {"L": 1, "RGB": 3, "I": 2}.get(image.mode)
    return codec == "raw" and depth is not None and offset + image.width * image.height * depth <= size
