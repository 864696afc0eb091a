"""Pascal VOC's format: an XML file for each image, in Annotations/ or beside it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from runner.data.detection.boxes import DIFFICULT, PLAIN, Annotated, Box, BoxDataset, Frame
from runner.data.detection.fields import flag, number, path_text, stated_size
from runner.data.detection.image_finder import ImageFinder, the_one, written_path
from runner.data.detection.splits import AnnotationSet, SetFinder, Side, choose, collection, files_under, only, side_of
from runner.data.limits import check_file, check_folder
from runner.data.text_files import nfc, read_text
from runner.errors import ConfigError, require, suggestion

log = logging.getLogger(__name__)
MAX_MIB = 10
_USUAL = ("train", "trainval", "val", "test")  # Where a list of such a name is absent, another set stands in.


class VOC(BoxDataset):
    """Without a `side`, it has all of `split`, or every annotated image. With one, `paired` is the other's split."""

    def __init__(
        self,
        root: str,
        split: str | None,
        classes: Sequence[str] | None = None,
        flip: bool = False,
        keep_difficult: bool = False,
        box_frame: Frame = "auto",
        side: Side | None = None,
        paired: str | None = None,
        val_share: float | None = None,
        seed: int = 0,
    ) -> None:
        folder = check_folder("data.root", root)
        if side:
            found = sources(folder, split, paired) if side == "train" else sources(folder, paired, split)
            source, cut = choose(found, folder, side, val_share, seed)
            if split and not cut and side != "all" and Path(source.name).stem != split:
                log.info(f'{folder} has no set named "{split}", so {source.name} is read for {side}.')
        else:
            source, cut = _all_of(folder) if split is None else _named(folder, split) or _listed(folder, split), None
        finder = ImageFinder(source.images)
        entries = [_read(path, finder, keep_difficult, side is None) for path in source.files]
        names = sorted({box.name for entry in entries for box in entry.boxes})
        if classes is None and not names:
            raise ConfigError(f"data.root: the annotations of {source.name} have no objects.")
        super().__init__(entries, classes, flip, box_frame, cut, found=names)


def sources(root: Path, train: str | None, val: str | None) -> SetFinder:
    def source(side: str) -> AnnotationSet | None:
        name = {"train": train, "val": val}.get(side, "test")
        if name is None:
            return _all_of(root) if side == "train" else None
        return _named(root, name) or (_named(root, "val") if (side, name) == ("val", "test") else None)

    return source


def _named(root: Path, name: str) -> AnnotationSet | None:
    lists = list((root / "ImageSets" / "Main").glob("[!.]*.txt"))
    if (root / "ImageSets" / "Main" / f"{name}.txt").is_file() or (lists and name not in _USUAL):
        return _listed(root, name)
    if name not in _USUAL:
        return _all_of(root / name) if (root / name).is_dir() else _listed(root, name)
    side = str(side_of(name))
    if not lists:
        folder = collection(root, side)
        return source if folder and (source := _all_of(folder)).files else None
    fitting = [path for path in lists if side_of(path.stem) == side]
    if side == "train" and not any(side_of(path.stem) for path in lists):
        fitting = lists
    listing = only(fitting, f"the {side} list", "Name it with data.train_split or data.val_split.")
    return _listed(root, listing.stem) if listing else None


def _all_of(folder: Path) -> AnnotationSet:
    annotations = _child(folder, "annotations")
    return AnnotationSet(str(annotations), files_under(annotations, ".xml"), _child(folder, "jpegimages", "images"))


def _child(folder: Path, *names: str) -> Path:
    children = {path.name.lower(): path for path in sorted(folder.iterdir(), reverse=True) if path.is_dir()}
    return next((children[name] for name in names if name in children), folder)


def _listed(root: Path, split: str) -> AnnotationSet:
    listing = root / "ImageSets" / "Main" / f"{split}.txt"
    if not listing.is_file():
        others = [path.stem for path in listing.parent.glob("*.txt")]
        raise ConfigError(
            f"{listing} does not exist; it should name one image on each line. {suggestion(split, others)}"
        )
    if not (names := [line.strip() for line in read_text(listing, MAX_MIB * 10).splitlines() if line.strip()]):
        raise ConfigError(f"{listing} is empty; it should name one image on each line.")
    annotations = _child(root, "annotations")
    files = tuple(annotations / f"{path_text(name, str(listing))}.xml" for name in names)
    return AnnotationSet(str(listing), files, _child(root, "jpegimages", "images"))


def _image(path: Path, file_name: str, finder: ImageFinder, takes_last: bool) -> Path:
    """By the annotation's name, or else by its <filename>. <path> is some other machine's."""
    written = written_path(file_name)
    found = finder.by_stem.get(nfc(path.stem)) or finder.by_stem.get(written.stem)
    if not found:
        raise ConfigError(f"{path}: {finder.folder} has no image {path.stem}.*. Add it, or leave the annotation out.")
    if len(found) > 1:
        inside = next((path.parent.relative_to(up) for up in path.parents if up.name.lower() == "annotations"), None)
        folders = (path.parent, finder.folder / (inside or ""))
        found = [image for image in found if image.parent in folders] or found
    if takes_last and len(found) > 1 and len({image.parent for image in found}) == 1:  # as stored runs did
        log.warning(f"{path}: its image could be {found[0]} or {found[-1]}. The second is used.")
        return found[-1]
    return the_one([image for image in found if nfc(image.name) == written.name] or found, str(path))


def _read(path: Path, finder: ImageFinder, keep_difficult: bool, takes_last: bool) -> Annotated:
    root = _parse(path)
    boxes = []
    for index, element in enumerate(root.findall("{*}object"), 1):
        where = f"{path}: object {index}"
        if not (label := nfc(element.findtext("{*}name", "").strip())):
            raise ConfigError(f"{where} has no <name>. Give it its class.")
        corners = tuple(
            number(element.findtext(f"{{*}}bndbox/{{*}}{side}"), f"{where}: <{side}>")
            for side in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = flag(element.findtext("{*}difficult"), f"{where}: <difficult>") and not keep_difficult
        boxes.append(Box(label, corners, DIFFICULT if difficult else PLAIN))
    size = stated_size(root.findtext("{*}size/{*}width"), root.findtext("{*}size/{*}height"), str(path))
    return Annotated(_image(path, root.findtext("{*}filename", ""), finder, takes_last), str(path), size, boxes)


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
