"""Images with boxes, whatever format they were annotated in."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from runner.data.detection.splits import HoldOut, originals
from runner.data.digests import Digests, digest, files_digest
from runner.data.images.reading import read_header, read_image, to_tensor
from runner.errors import ConfigError, suggestion
from runner.protocols import Row

log = logging.getLogger(__name__)
Frame = Literal["auto", "upright", "stored"]
PLAIN, DIFFICULT, CROWD = 0, 1, 2
_NOTES = {
    "empty": "boxes are empty or outside their image, and are dropped",
    "shares": "images have only boxes within their first pixel, which look like fractions from 0 to 1, not pixels",
    "size": "images differ in size from their annotation; their boxes are used without scaling",
    "frame": "images are mirrored or turned by EXIF in a way that their size cannot show; their boxes are taken as "
    "drawn on the upright image (set data.box_frame=stored if they were drawn on the image as it is stored)",
}


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]  # left, top, right, bottom, in pixels
    kind: int = PLAIN


@dataclass
class Annotated:
    image: Path
    source: str  # where the annotation is, for messages
    size: tuple[float, float] | None  # as the annotation states it
    boxes: list[Box]
    is_relative: bool = False  # whether the corners are shares of the width and height


class Record(NamedTuple):
    image: Path
    size: tuple[int, int]  # upright width and height
    boxes: np.ndarray
    labels: np.ndarray  # from 1; 0 is the background
    kinds: np.ndarray


class BoxDataset:
    """An item is (image, target). Crowd and difficult boxes are kept apart: neither trained on nor scored."""

    def __init__(
        self,
        entries: Iterable[Annotated],
        classes: Sequence[str] | None,
        flip: bool,
        box_frame: Frame,
        cut: HoldOut | None = None,
        found: Sequence[str] = (),
    ) -> None:
        """`classes` are the training set's. That has None here, and takes those `found` in its annotations."""
        self.classes, self.flip = list(found if classes is None else classes), flip
        self._numbers = {name: number for number, name in enumerate(self.classes, 1)}
        self._notes: dict[str, list[str]] = {}  # for each key of _NOTES, the annotations that it is about
        self.records = self._uncut = [self._record(entry, box_frame) for entry in entries]
        if len(self._notes.get("shares", ())) >= max(sum(len(record.boxes) > 0 for record in self.records), 1):
            raise ConfigError(
                f"{self._notes['shares'][0]}: every box is in 0..1, and this format counts pixels. Multiply by the "
                "image's width and height, or export as YOLO and use data=yolo."
            )
        if cut:
            self.records = [self._uncut[index] for index in cut.indices([record.image for record in self._uncut])]
        self._is_cut = cut is not None
        for note, places in self._notes.items():
            log.warning(f"{len(places)} {_NOTES[note]}. The first is in {places[0]}.")
        if classes is None:
            self._warn_of_unused_classes()

    def __len__(self) -> int:
        return len(self.records)

    @property
    def groups(self) -> list[str] | None:
        found = originals([record.image for record in self.records])
        return found if len(set(found)) < len(found) else None

    def origin(self, index: int) -> Row:
        return {"input": str(self.records[index].image)}

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        record = self.records[index]
        image, boxes = to_tensor(read_image(record.image)), record.boxes
        if self.flip and torch.rand(()) < 0.5:
            image, boxes = image.flip(2), upright(boxes, record.size, 2)
        plain = record.kinds == PLAIN
        target = {
            "boxes": boxes[plain],
            "labels": record.labels[plain],
            "ignored_boxes": boxes[~plain],
            "ignored_labels": record.labels[~plain],
            "ignored_crowd": record.kinds[~plain] == CROWD,
        }
        return image, {name: torch.from_numpy(array) for name, array in target.items()}

    def geometry(self, index: int) -> tuple[tuple[int, int], torch.Tensor, torch.Tensor]:
        """An image's size and the boxes and labels to train on, without reading it."""
        record = self.records[index]
        plain = record.kinds == PLAIN
        return record.size, torch.from_numpy(record.boxes[plain]), torch.from_numpy(record.labels[plain])

    def without_augmentation(self) -> Self:
        plain = copy.copy(self)
        plain.flip = False
        return plain

    def facts(self) -> dict[str, Any]:
        return {"task": "detection", "classes": self.classes}

    def content_digests(self) -> Digests:
        items = self._digest(self.records)
        return Digests(self._digest(self._uncut) if self._is_cut else items, items, self._is_cut)

    def _warn_of_unused_classes(self) -> None:
        used = {label for record in self.records for label in record.labels.tolist()}
        if unused := [repr(name) for name, label in self._numbers.items() if label not in used]:
            log.warning(
                f"These classes have no box to train on: {', '.join(unused)}. They keep their numbers; "
                "if they are a tool's placeholders, that does no harm."
            )

    def _digest(self, records: list[Record]) -> str:
        annotations = (array for record in records for array in (record.boxes, record.labels, record.kinds))
        return digest(self.classes, files_digest([[record.image for record in records]]), *annotations)

    def _record(self, entry: Annotated, frame: Frame) -> Record:
        stored, orientation = read_header(entry.image)
        size = (stored[1], stored[0]) if orientation > 4 else stored
        for box in entry.boxes:
            if box.name not in self._numbers:
                raise ConfigError(
                    f'{entry.source}: the training set has no class "{box.name}". {suggestion(box.name, self.classes)}'
                )
        boxes = np.array([box.corners for box in entry.boxes], dtype=np.float32).reshape(-1, 4)
        if entry.is_relative:
            boxes *= np.array((stored if frame == "stored" else size) * 2, dtype=np.float32)
        elif min(size) > 2 and _are_shares(boxes):
            self._note("shares", entry)
        if entry.size not in (None, size, stored):
            self._note("size", entry)
        if frame == "stored" or (frame == "auto" and entry.size == stored != size):
            boxes = upright(boxes, stored, orientation)
        elif frame == "auto" and orientation > 1 and (size == stored or entry.size != size):
            self._note("frame", entry)
        boxes = boxes.clip(0, np.array(size * 2, dtype=np.float32))
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        self._note("empty", entry, int((~kept).sum()))
        labels = np.array([self._numbers[box.name] for box in entry.boxes], dtype=np.int64)
        kinds = np.array([box.kind for box in entry.boxes], dtype=np.int64)
        return Record(entry.image, size, boxes[kept], labels[kept], kinds[kept])

    def _note(self, note: str, entry: Annotated, count: int = 1) -> None:
        if count:
            self._notes.setdefault(note, []).extend([entry.source] * count)


def _are_shares(boxes: np.ndarray) -> bool:
    sizes = boxes[:, 2:] - boxes[:, :2]
    return bool((sizes > 0).all(axis=1).any() and max(boxes[:, :2].max(), sizes.max()) <= 1.01)


def enclosing(values: Sequence[float]) -> tuple[float, ...]:
    """The corners of the box around x1, y1, x2, y2, ..."""
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def upright(boxes: np.ndarray, stored: tuple[int, int], orientation: int) -> np.ndarray:
    """Boxes drawn on the stored pixels, moved as the EXIF orientation moves those."""
    left, top, right, bottom = boxes.T
    if orientation in (2, 3, 7, 8):
        left, right = stored[0] - right, stored[0] - left
    if orientation in (3, 4, 6, 7):
        top, bottom = stored[1] - bottom, stored[1] - top
    return np.stack([top, left, bottom, right] if orientation > 4 else [left, top, right, bottom], axis=1)
