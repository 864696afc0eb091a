"""Pascal VOC's layout: Annotations/, JPEGImages/ and ImageSets/Main/<split>.txt."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from runner.data.boxes import DIFFICULT, PLAIN, Annotated, Box, BoxDataset, Frame, flag, number, stated_size
from runner.data.images import is_litter, list_images
from runner.data.limits import check_file, check_folder
from runner.data.text_files import read_text
from runner.errors import ConfigError, require, suggestion

MAX_MIB = 10


class VOC(BoxDataset):
    """Without a `split`, it has every annotated image."""

    def __init__(
        self,
        root: str,
        split: str | None,
        classes: Sequence[str] | None = None,
        flip: bool = False,
        keep_difficult: bool = False,
        box_frame: Frame = "auto",
    ) -> None:
        folder = check_folder("data.root", root)
        images = _Images(check_folder("data.root", folder / "JPEGImages"))
        entries = [_read(folder, name, images, keep_difficult) for name in _names(folder, split)]
        names = sorted({box.name for entry in entries for box in entry.boxes})
        if classes is None and not names:
            raise ConfigError(f'data.root: the annotations of "{split}" in {folder} have no objects.')
        super().__init__(entries, names if classes is None else classes, flip, box_frame)


class _Images:
    """Finds an image by its annotation's name, or else by its <filename>. <path> is some other machine's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_stem = {_nfc(str(path.relative_to(folder).with_suffix(""))): path for path in list_images(folder)}

    def find(self, name: str, file_name: str, source: Path) -> Path:
        for stem in (name, Path(file_name.replace("\\", "/")).stem):
            if _nfc(stem) in self.by_stem:
                return self.by_stem[_nfc(stem)]
        raise ConfigError(f"{source}: {self.folder} has no image {name}.*. Add it, or take {name} out of the split.")


def _names(folder: Path, split: str | None) -> list[str]:
    if split is None:
        return sorted(path.stem for path in (folder / "Annotations").glob("*.xml") if not is_litter(path.name))
    listing = folder / "ImageSets" / "Main" / f"{split}.txt"
    if not listing.is_file():
        others = [path.stem for path in listing.parent.glob("*.txt")]
        raise ConfigError(
            f"{listing} does not exist; it should name one image on each line. {suggestion(split, others)}"
        )
    if not (names := [line.strip() for line in read_text(listing, MAX_MIB * 10).splitlines() if line.strip()]):
        raise ConfigError(f"{listing} is empty; it should name one image on each line.")
    return names


def _read(folder: Path, name: str, images: _Images, keep_difficult: bool) -> Annotated:
    path = folder / "Annotations" / f"{name}.xml"
    root = _parse(path)
    boxes = []
    for index, element in enumerate(root.findall("{*}object"), 1):
        where = f"{path}: object {index}"
        if not (label := _nfc(element.findtext("{*}name", "").strip())):
            raise ConfigError(f"{where} has no <name>. Give it its class.")
        corners = tuple(
            number(element.findtext(f"{{*}}bndbox/{{*}}{side}"), f"{where}: <{side}>")
            for side in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = flag(element.findtext("{*}difficult"), f"{where}: <difficult>") and not keep_difficult
        boxes.append(Box(label, corners, DIFFICULT if difficult else PLAIN))
    size = stated_size(root.findtext("{*}size/{*}width"), root.findtext("{*}size/{*}height"), str(path))
    return Annotated(images.find(name, root.findtext("{*}filename", "").strip(), path), str(path), size, boxes)


def _parse(path: Path) -> Any:
    safe = require("defusedxml.ElementTree", "detection")
    check_file(path, MAX_MIB, "a VOC annotation")
    try:
        root = safe.fromstring(path.read_bytes().lstrip())
    except require("defusedxml", "detection").DefusedXmlException as error:
        raise ConfigError(f"{path} declares XML entities, which are never expanded. Remove its DOCTYPE.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise ConfigError(f"{path} is not valid XML: {error}. Correct it, and save it as UTF-8.") from error
    if root.tag.rpartition("}")[2] != "annotation":
        raise ConfigError(f"{path} is not a VOC annotation: it begins with <{root.tag}>, not <annotation>.")
    return root


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
