"""COCO's format: one JSON file for a folder of images."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.data.boxes import CROWD, PLAIN, Annotated, Box, BoxDataset, Frame, flag, number, stated_size
from runner.data.limits import check_file, check_folder
from runner.errors import ConfigError

MAX_MIB = 1024


class COCO(BoxDataset):
    """Classes are matched by name, so the ids may have gaps, and may differ from one file to another."""

    def __init__(
        self,
        root: str,
        images: str,
        annotations: str,
        classes: Sequence[str] | None = None,
        flip: bool = False,
        box_frame: Frame = "auto",
    ) -> None:
        base = check_folder("data.root", root)
        path = base / annotations
        check_file(path, MAX_MIB, "a COCO annotation file")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from error
        try:
            names, entries = _read(content, path, check_folder("data.root", base / images))
        except (KeyError, TypeError, AttributeError) as error:
            problem = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            raise ConfigError(f"{path} is not in COCO's format: {problem}.") from error
        super().__init__(entries, names if classes is None else classes, flip, box_frame)


def _read(content: Any, path: Path, folder: Path) -> tuple[list[str], list[Annotated]]:
    categories = _by_id(content["categories"], f"{path}: categories")
    names = {key: _name(entry["name"], f"{path}: category {key}") for key, entry in categories.items()}
    entries = {}
    for key, image in _by_id(content["images"], f"{path}: images").items():
        where = f"{path}: image {key}"
        size = stated_size(image.get("width"), image.get("height"), where)
        entries[key] = Annotated(folder / image["file_name"].replace("\\", "/"), where, size, [])
    for index, entry in enumerate(content["annotations"]):
        where = f"{path}: annotations[{index}]"
        for field, known in (("image_id", entries), ("category_id", names)):
            if _id(entry[field]) not in known:
                raise ConfigError(
                    f"{where}: the file defines no {field} {entry[field]!r}. Add it, or remove the entry."
                )
        if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
            raise ConfigError(f"{where}: bbox is {entry['bbox']!r}. It must be [left, top, width, height].")
        left, top, width, height = (number(value, f"{where}: bbox") for value in entry["bbox"])
        kind = CROWD if flag(entry.get("iscrowd"), f"{where}: iscrowd") else PLAIN
        box = Box(names[_id(entry["category_id"])], (left, top, left + width, top + height), kind)
        entries[_id(entry["image_id"])].boxes.append(box)
    in_order = sorted(names, key=lambda key: (len(key), key))  # as numbers
    return list(dict.fromkeys(names[key] for key in in_order)), list(entries.values())


def _name(value: Any, where: str) -> str:
    if value is None or not str(value).strip():
        raise ConfigError(f"{where} has no name. Give it its class.")
    return unicodedata.normalize("NFC", str(value).strip())


def _by_id(entries: list[Any], where: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in entries:
        if found.setdefault(_id(entry["id"]), entry) != entry:
            raise ConfigError(f"{where}: two entries have the id {entry['id']!r}. Give each its own.")
    return found


def _id(value: Any) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")
