"""Decoded images on disk, a memory-mapped file for each, for all ranks, workers and jobs on a machine.

It fills as images are first read. A file is named by its source's path and by what was done to it, so splits, folds
and seeds share it. An image whose stamp has changed is decoded anew, and replaces the file.
"""

import logging
import mmap
import os
import shutil
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from runner.data.cache import stamp
from runner.data.digests import digest
from runner.data.download import cache_dir

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)
_TRAILER = struct.Struct("<IIQ")  # width, height, and the sum of the pixels' 64-bit words and the source's stamp
_SHARE = 0.1  # of the free space that `auto` may take


class PixelCache:
    def __init__(self, mode: Literal[True, "auto"], images: int) -> None:
        """`auto` keeps the JPEGs that were reduced, if as many as there are `images` would fit."""
        import PIL

        self.mode, self.images, self.version = mode, images, PIL.__version__
        self.root, self.is_writable = cache_dir("images").absolute(), True

    def read(self, path: Path, treatment: object, decode: Callable[[], tuple["Image", bool]]) -> "Image":
        try:
            stamped = stamp(path)
        except OSError:  # The decoder says what is wrong with the file.
            return decode()[0]
        name, mark = digest((stamped[0], treatment, self.version)), int(digest(stamped), 16)
        entry = self.root / name[:2] / name[2:]
        if (image := _load(entry, mark)) is not None:
            return image
        image, is_reduced = decode()
        if self.is_writable and (self.mode is True or is_reduced):
            try:
                self._store(entry, image, mark)
            except OSError as error:
                self.is_writable = False
                log.warning(
                    f"data.cache: cannot write to {self.root} ({error.strerror}), so further images are decoded each "
                    "time. Set XDG_CACHE_HOME to a folder that has room, or data.cache=false."
                )
        return image

    def _store(self, entry: Path, image: "Image", mark: int) -> None:
        entry.parent.mkdir(parents=True, exist_ok=True)
        pixels = image.tobytes()
        if self.mode == "auto" and self.images * len(pixels) > _SHARE * shutil.disk_usage(self.root).free:
            return
        # Not synced, which would take longer than decoding. The sum shows what a power cut has torn.
        temporary = entry.with_suffix(f".{os.getpid()}.partial")
        try:
            with temporary.open("wb") as file:
                file.writelines([pixels, _TRAILER.pack(*image.size, _sum(pixels, len(pixels), mark))])
            temporary.replace(entry)
        finally:
            temporary.unlink(missing_ok=True)


def _load(entry: Path, mark: int) -> "Image | None":
    from PIL import Image

    with (
        suppress(OSError, ValueError, struct.error),
        entry.open("rb", buffering=0) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        width, height, total = _TRAILER.unpack(content[-_TRAILER.size :])
        if 0 < (size := 3 * width * height) == len(content) - _TRAILER.size and _sum(content, size, mark) == total:
            return Image.frombytes("RGB", (width, height), content)  # type: ignore[arg-type]
    return None


def _sum(pixels: bytes | mmap.mmap, size: int, mark: int) -> int:
    words, rest = np.frombuffer(pixels, np.uint64, size // 8), pixels[size // 8 * 8 : size]
    return (int(words.sum()) + int.from_bytes(rest) + mark) % 2**64
