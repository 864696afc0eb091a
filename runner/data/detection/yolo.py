"""YOLO's format: a text file for each image, with a class number and shares of the image's size on each line."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from runner.data.detection.boxes import Annotated, Box, BoxDataset, Frame, enclosing
from runner.data.detection.fields import class_name, number, path_text
from runner.data.detection.image_finder import ImageFinder, the_one, written_path
from runner.data.detection.splits import AnnotationSet, SetFinder, Side, choose, collection, only, side_folder, side_of
from runner.data.images.reading import is_litter, list_images
from runner.data.limits import check_folder
from runner.data.text_files import nfc, read_text
from runner.errors import ConfigError

log = logging.getLogger(__name__)
MAX_MIB = 10
_YAML_MIB = 1  # Parsing takes hundreds of times a file's size in memory.
_MOST_PATHS = 1000
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_OVERHANG = 0.5  # how far a box may reach beyond its image before it counts as being in other units


class YOLO(BoxDataset):
    """An image with an empty label file, or with none, has no objects."""

    def __init__(
        self,
        root: str,
        split: Side,
        classes: Sequence[str] | None = None,
        flip: bool = False,
        box_frame: Frame = "auto",
        val_share: float | None = None,
        seed: int = 0,
    ) -> None:
        base = check_folder("data.root", root)
        source, cut = choose(sources(base), base, split, val_share, seed)
        description = _description(base)
        names = _names(base, description)
        labels = _label_files(source)
        entries = []
        for image, label in zip(source.files, labels, strict=True):
            boxes = _boxes(label, names, "kpt_shape" in description) if label else []
            entries.append(Annotated(image, str(label or image), None, boxes, is_relative=True))
        super().__init__(entries, classes, flip, box_frame, cut, found=list(dict.fromkeys(names)))


def sources(root: Path) -> SetFinder:
    return partial(_source, root, _description(root))


def _description(root: Path) -> dict[str, Any]:
    """The content of data.yaml, or of Darknet's obj.data."""
    files = [path for path in root.glob("*") if path.suffix in (".yaml", ".yml") and not is_litter(path.name)]
    described = {path: _yaml(path) for path in [path for path in files if path.stem == "data"] or files}
    fitting = (path for path, content in described.items() if path.stem == "data" or "names" in content)
    if path := only(fitting, "the description of the data", "Rename the right one to data.yaml."):
        return _checked(path, described[path])
    lines = read_text(root / "obj.data", MAX_MIB).splitlines() if (root / "obj.data").is_file() else []
    pairs = (line.partition("#")[0].partition("=") for line in lines)
    return _checked(root / "obj.data", {key.strip(): value.strip() for key, _, value in pairs if side_of(key.strip())})


def _checked(file: Path, description: dict[str, Any]) -> dict[str, Any]:
    """YAML's aliases let a small file stand for a vast value, so each is looked at before anything spells it out."""
    for key, value in description.items():
        if key == "path" and value:
            path_text(value, f"{file}: path")
        elif side_of(key):
            if len(entries := value if isinstance(value, list) else [value]) > _MOST_PATHS:
                raise ConfigError(f"{file}: {key} has over {_MOST_PATHS:,} paths. Name a text file that lists them.")
            for entry in entries:
                if written_path(path_text(entry, f"{file}: {key}")).parts in (("/",), ("//",)):
                    raise ConfigError(f'{file}: {key} is "{entry}", the whole disk. Name the folder of the images.')
    if names := description.get("names"):
        listed = list(names.values()) if isinstance(names, dict) else names
        if not (isinstance(listed, list) and all(isinstance(name, str) for name in listed)):
            raise ConfigError(f"{file}: names must be a list, as in names: [cat, dog].")
        if sum(map(len, listed)) > _YAML_MIB * 2**20:
            raise ConfigError(f"{file}: its aliases make the names longer than {_YAML_MIB} MiB. Write them out.")
    return description


def _yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path, _YAML_MIB), yaml.BaseLoader)  # All is text: a class may be "no" or "01".
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}\nCorrect it.") from error
    return content if isinstance(content, dict) else {}


def _names(root: Path, description: dict[str, Any]) -> list[str]:
    where, names = f"the names in the YAML file of {root}", description.get("names")
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise ConfigError(f"data.root: {where} are not numbered 0, 1, 2, ... Number them without gaps.")
        names = [names[str(index)] for index in range(len(names))]
    if names:
        return [class_name(name, f"data.root: class {index} of {where}") for index, name in enumerate(names)]
    depths = ([path for name in _NAME_FILES for path in root.glob("*/" * depth + name)] for depth in range(3))
    if not (files := sorted(next(filter(None, depths), []))):
        raise ConfigError(f"data.root: {root} names no classes. Add a data.yaml with `names`, or a classes.txt.")
    lists = {tuple(map(str.strip, read_text(path, MAX_MIB).strip().splitlines())): path for path in files}
    path = only(lists.values(), "the list of classes, and they differ", "Make them the same, or remove one.")
    if () in lists:
        raise ConfigError(f"{path} is empty; it should name one class on each line.")
    return [class_name(name, f"{path}: line {line}") for line, name in enumerate(next(iter(lists)), 1)]


def _source(root: Path, description: dict[str, Any], side: str) -> AnnotationSet | None:
    stated = [value for key, value in description.items() if side_of(key) == side and value not in ("", "null", "~")]
    entries = [entry for value in stated for entry in (value if isinstance(value, list) else [value])]
    bases = [root / written_path(description.get("path") or ""), root]
    if not Path(os.path.realpath(bases[0])).is_relative_to(root.resolve()):  # A copy must not read the original.
        bases.reverse()
    places = [place for entry in entries if (place := _located(entry, bases))]
    if len(places) < len(entries):
        missing = next(entry for entry in entries if not _located(entry, bases))
        problem = f'{root} has no "{missing}", which its description names for {side}.'
        if places or (side == "train" and not _source(root, description, "val")):
            raise ConfigError(f"data.root: {problem} Correct that, or add it.")
        log.warning(problem)  # Roboflow names all three sets, also those that it did not write.
    if not places and (side != "train" or not entries):
        images = root / "images"
        folder = side_folder(root, side) or collection(images if images.is_dir() else root, side)
        if entries or not any(map(side_of, description)) or side != "train":
            places = [folder] if folder else []
    files = [file for place in places for file in (_images_in(place) if place.is_dir() else _listed(place, root))]
    if places and not files:
        raise ConfigError(f"data.root: {places[0]} has no images. Add them, or remove it.")
    return AnnotationSet(", ".join(map(str, places)), tuple(files), root) if files else None


def _images_in(folder: Path) -> list[Path]:
    return list_images(folder / "images" if (folder / "images").is_dir() else folder, quiet=True)


def _located(written: str, bases: list[Path]) -> Path | None:
    """Tools write paths from where they expect to be run: ../train/images, data/train.txt, /content/x/train."""
    path = written_path(written)
    parts = [part for part in path.parts if part not in ("/", "..")]
    tails = [parts[start:] for start in range(len(parts)) if start == 0 or "/".join(parts[start:]).lower() != "images"]
    places = [*(base.joinpath(*tail) for tail in tails for base in bases), *(base / path for base in bases)]
    exact = next((place for place in places if os.path.exists(place)), None)
    return exact or next(filter(None, (_in_any_case(base, tail) for tail in tails for base in bases)), None)


def _in_any_case(place: Path, parts: Sequence[str]) -> Path | None:
    """As Windows and macOS find a path."""
    for part in parts:
        if os.path.exists(place / part):
            place /= part
            continue
        if not os.path.isdir(place):
            return None
        spellings = (path for path in place.glob("*") if nfc(path.name).lower() == part.lower())
        if not (found := only(spellings, f'"{part}"', "Rename one.")):
            return None
        place = found
    return place


def _listed(listing: Path, root: Path) -> list[Path]:
    finder, lines = ImageFinder(root), enumerate(read_text(listing, MAX_MIB * 10).splitlines(), 1)
    return [
        _located(path_text(line, where), [listing.parent, root]) or finder.find(line.strip(), where)
        for line, where in ((line, f"{listing}: line {index}") for index, line in lines if line.strip())
    ]


def _label_files(source: AnnotationSet) -> list[Path | None]:
    """For each image: in labels/ where the image is in images/, or else beside it."""
    by_folder = {folder: _texts_for(folder) for folder in {image.parent for image in source.files}}
    owners: dict[Path, Path] = {}
    labels: list[Path | None] = []
    for image in source.files:
        if label := by_folder[image.parent].get(nfc(image.stem)):
            the_one(sorted({owners.setdefault(label, image), image}), str(label))
        labels.append(label)
    if not owners:
        raise ConfigError(f"data.root: no image of {source.name} has a label file. Put <image>.txt in labels/.")
    if bare := [image for image, label in zip(source.files, labels, strict=True) if not label]:
        log.warning(f"{len(bare)} images have no label file, and count as having no objects. The first is {bare[0]}.")
    stems = {folder: {nfc(path.stem) for path in list_images(folder, quiet=True)} for folder in by_folder}
    texts = ((path, stem in stems[folder]) for folder, found in by_folder.items() for stem, path in found.items())
    if lost := sorted(path for path, has_image in texts if not has_image and "labels" in path.parent.parts):
        log.warning(f"{len(lost)} label files have no image of a known type, and are skipped. The first is {lost[0]}.")
    return labels


def _texts_for(images: Path) -> dict[str, Path]:
    parts, folders = images.parts, [images]
    if places := [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]:
        folders += filter(None, [_in_any_case(Path(*parts[: places[-1]]), ["labels", *parts[places[-1] + 1 :]])])
    texts = (path for folder in folders for path in folder.glob("[!.]*.[tT][xX][tT]"))
    return {nfc(path.stem): path for path in texts if path.name not in _NAME_FILES}


def _boxes(path: Path, names: list[str], has_keypoints: bool) -> list[Box]:
    boxes = []
    for index, line in enumerate(read_text(path, MAX_MIB).splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        where = f"{path}: line {index}"
        label, *values = (number(word, where) for word in words)
        if not (label.is_integer() and 0 <= label < len(names)):
            raise ConfigError(
                f"{where}: the classes are 0 to {len(names) - 1}, and {words[0]} is not one of them. Add it to the "
                "class names."
            )
        if has_keypoints or (len(values) == 5 and words[-1].isdigit()):  # CVAT adds the number of a track.
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise ConfigError(f"{where} has {len(words)} values. Write: class x y width height, or class x1 y1 x2 ...")
        if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values):
            raise ConfigError(f"{where}: YOLO's numbers are in 0..1. Divide pixels by the image's width and height.")
        x, y, width, height = values[:4]
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        boxes.append(Box(names[int(label)], corners if len(values) == 4 else enclosing(values)))
    return boxes
