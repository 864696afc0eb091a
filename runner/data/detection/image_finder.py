"""Finding the image that an annotation names by a path of some other machine."""

import os
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from runner.data.images.reading import list_images
from runner.data.text_files import nfc
from runner.errors import ConfigError


def written_path(text: str) -> PurePosixPath:
    return PurePosixPath(nfc(text.strip()).replace("\\", "/"))


class ImageFinder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._asked_as: dict[Path, PurePosixPath] = {}

    @cached_property
    def by_stem(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in list_images(self.folder, quiet=True):
            found.setdefault(nfc(path.stem), []).append(path)
        return found

    def find(self, written: str, where: str, beside: Path | None = None) -> Path:
        """The file at that path from `beside` or the folder, or else the one with its base name."""
        exact = (beside or self.folder) / written.replace("\\", "/")
        if os.path.isfile(exact):
            self._asked_as.setdefault(exact, written_path(written))
            return exact
        path = written_path(written)
        # Label Studio writes addresses, such as /data/local-files/?d=my%20photo.jpg.
        found = self._named(path) or self._named(written_path(unquote(written.rpartition("?d=")[2])))
        if not found:
            raise ConfigError(
                f'{where}: {self.folder} has no image "{path.name}". Add it (some tools export images only on '
                "request), or remove the entry."
            )
        image = the_one(found, where)
        if (other := self._asked_as.setdefault(image, path)) != path:
            raise ConfigError(f'{where}: {image} could be "{path}" or "{other}". Give each image a name of its own.')
        return image

    def _named(self, path: PurePosixPath) -> list[Path]:
        """Of several, those whose whole path in the folder ends the written one."""
        named = [image for image in self.by_stem.get(path.stem, ()) if image.suffix.lower() == path.suffix.lower()]
        inside = {image: written_path(str(image.relative_to(self.folder))).parts for image in named}
        return [image for image, parts in inside.items() if parts[1:] and path.parts[-len(parts) :] == parts] or named


def the_one(images: list[Path], where: str) -> Path:
    if len(images) > 1:
        raise ConfigError(f"{where}: its image could be {images[0]} or {images[1]}. Rename or remove one.")
    return images[0]
