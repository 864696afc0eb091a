"""COCO's format: one JSON file for a folder of images."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.data.detection.boxes import CROWD, PLAIN, Annotated, Box, BoxDataset, Frame
from runner.data.detection.fields import class_name, flag, number, path_text, read_json, shortened, stated_size
from runner.data.detection.image_finder import ImageFinder
from runner.data.detection.splits import VAL_SHARE, AnnotationSet, SetFinder, Side, choose, only, side_of
from runner.data.images.reading import is_litter
from runner.data.limits import check_folder
from runner.errors import ConfigError

MAX_MIB = 1024
Named = tuple[str | None, str | None]  # a folder of images, and an annotation file
USUAL = {side: (f"{side}2017", f"annotations/instances_{side}2017.json") for side in ("train", "val")}
# What COCO and CVAT write beside instances_*.json, and Label Studio beside YOLO's files.
_OTHER_KINDS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_", "notes.")


class COCO(BoxDataset):
    """Classes are matched by name, so the ids may have gaps, and may differ from one file to another.

    Without a `split`, it has all of `annotations`. With one, the `paired_` names are those of the other side, and
    what is left at COCO's own names and is absent is looked for. `recut` cuts a file that both sides name.
    """

    def __init__(
        self,
        root: str,
        images: str,
        annotations: str,
        classes: Sequence[str] | None = None,
        flip: bool = False,
        box_frame: Frame = "auto",
        split: Side | None = None,
        paired_images: str | None = None,
        paired_annotations: str | None = None,
        val_share: float | None = None,
        seed: int = 0,
        recut: bool = False,
    ) -> None:
        base = check_folder("data.root", root)
        source, cut = AnnotationSet(annotations, (base / annotations,), base / images), None
        if split:
            own, other = (images, annotations), (paired_images, paired_annotations)
            found = sources(base, own, other) if split == "train" else sources(base, other, own)
            source, cut = choose(found, base, split, val_share or VAL_SHARE if recut else val_share, seed)
        (path,) = source.files
        content = read_json(path, MAX_MIB, "a COCO annotation file")
        try:
            names, entries = _read(content, path, ImageFinder(check_folder("data.root", source.images)))
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            advice = " For labelme's files, use data=labelme." if problem.endswith("'categories'") else ""
            raise ConfigError(f"{path} is not in COCO's format: {problem}.{advice}") from error
        super().__init__(entries, classes, flip, box_frame, cut, found=names)


def sources(root: Path, train: Named, val: Named) -> SetFinder:
    def source(side: str) -> AnnotationSet | None:
        images, annotations = {"train": train, "val": val}.get(side, (None, None))
        usual_images, usual_annotations = USUAL.get(side, (None, None))
        if annotations and (annotations != usual_annotations or (root / annotations).exists()):
            path = root / annotations
        elif (found := _found(root, side)) and not (side == "val" and train[1] and found == root / train[1]):
            path = found
        elif side == "val" and images not in (None, usual_images, train[0]):
            raise ConfigError(f"data.val_images: {root} has no annotations for {images}. Set data.val_annotations.")
        else:
            return None
        folder = root / images if images and (images != usual_images or (root / images).is_dir()) else images_of(path)
        return AnnotationSet(str(path), (path.resolve(),), folder.resolve())

    return source


def annotation_files(root: Path) -> list[Path]:
    folders = [path for path in root.glob("*") if side_of(path.name) or path.name.lower() == "annotations"]
    files = (path for folder in (root, *folders) for path in folder.glob("*.json"))
    return sorted(path for path in files if not is_litter(path.name) and not path.name.startswith(_OTHER_KINDS))


def images_of(file: Path) -> Path:
    """For x_val.json: images/val/, val/, images/ or its own folder; one level up for a file in annotations/."""
    base = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    subsets = (file.stem.removeprefix("instances_"), file.stem.rpartition("_")[2])
    names = [*(f"images/{name}" for name in subsets), *subsets, "images", "JPEGImages"]
    return next((base / name for name in names if (base / name).is_dir() and base / name != file.parent), base)


def _found(root: Path, side: str) -> Path | None:
    def side_of_file(path: Path) -> str | None:
        words = [*path.relative_to(root).parts[:-1], *re.split(r"[\W_]+", path.stem)]
        return next(filter(None, map(side_of, words)), None)

    sides = {path: side_of_file(path) for path in annotation_files(root)}
    fitting = [path for path in sides if sides[path] == side]
    if side == "train" and not any(sides.values()):
        fitting = list(sides)
    fix = "Name it with --data FILE." if side == "test" else f"Name it with data.{side}_annotations."
    return only(fitting, f"the {side} annotations", f"{fix} For labelme's files, use data=labelme.")


def _read(content: Any, path: Path, finder: ImageFinder) -> tuple[list[str], list[Annotated]]:
    categories = _by_id(content["categories"], f"{path}: categories")
    names = {key: class_name(entry["name"], f"{path}: category {key}") for key, entry in categories.items()}
    entries = {}
    for key, image in _by_id(content["images"], f"{path}: images").items():
        where = f"{path}: image {key}"
        size = stated_size(image.get("width"), image.get("height"), where)
        entries[key] = Annotated(finder.find(path_text(image["file_name"], where), where), where, size, [])
    for index, entry in enumerate(content["annotations"]):
        where = f"{path}: annotations[{index}]"
        for field, known in (("image_id", entries), ("category_id", names)):
            if _id(entry[field]) not in known:
                raise ConfigError(
                    f"{where}: the file defines no {field} {entry[field]!r}. Add it, or remove the entry."
                )
        if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
            raise ConfigError(f"{where}: bbox is {shortened(entry['bbox'])}. It must be [left, top, width, height].")
        left, top, width, height = (number(value, f"{where}: bbox") for value in entry["bbox"])
        kind = CROWD if flag(entry.get("iscrowd"), f"{where}: iscrowd") else PLAIN
        box = Box(names[_id(entry["category_id"])], (left, top, left + width, top + height), kind)
        entries[_id(entry["image_id"])].boxes.append(box)
    in_order = sorted(names, key=lambda key: (len(key), key))  # as numbers
    return list(dict.fromkeys(names[key] for key in in_order)), list(entries.values())


def _by_id(entries: list[Any], where: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in entries:
        if found.setdefault(_id(entry["id"]), entry) != entry:
            raise ConfigError(f"{where}: two entries have the id {entry['id']!r}. Give each its own.")
    return found


def _id(value: object) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")
