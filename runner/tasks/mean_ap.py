"""COCO's mean average precision, computed by pycocotools, with VOC's rule for difficult objects."""

import contextlib
import io
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.errors import require
from runner.protocols import Output

_PICTURES = 4
_PICTURE_SIDE = 640
_SHOWN_SCORE = 0.5
_COCO_LIMIT = 100


class MeanAP:
    """`plain_cocoeval` keeps pycocotools' limit of 100 boxes, and lets a difficult object excuse only one hit."""

    def __init__(self, classes: list[str] | None, plain_cocoeval: bool = False) -> None:
        self.classes, self.plain_cocoeval = classes, plain_cocoeval
        self.images: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.pictures: list[Tensor] = []

    def update(self, model: nn.Module, batch: Any, samples: int) -> Output:
        images, targets = batch
        for image, target, found in zip(images, targets, model(images), strict=True):
            self.images.append((_arrays(target), _arrays(found)))
            if len(self.pictures) < _PICTURES:
                self.pictures.append(self._draw(image, target, found))
        return Output({}, predictions=self.images[-len(images) :])

    def state(self) -> Any:
        return self.images

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        images = [image for state in states for image in state]
        # Equal scores are ranked in the order given, which must not depend on how images fell to ranks.
        images.sort(key=lambda image: (image[1]["scores"].tobytes(), image[0]["boxes"].tobytes()))
        truths, detections = [], []
        for number, (target, found) in enumerate(images):
            truths += _entries(number, target["boxes"], target["labels"])
            ignored = _entries(number, target.get("ignored_boxes", []), target.get("ignored_labels", []))
            for entry, crowd in zip(ignored, target.get("ignored_crowd", []), strict=True):
                # pycocotools ignores a box whose area is out of range after one hit, and a crowd after any number.
                once = self.plain_cocoeval and not crowd
                truths.append(entry | ({"area": -1} if once else {"iscrowd": 1, "difficult": not crowd}))
            scored = zip(_entries(number, found["boxes"], found["labels"]), found["scores"].tolist(), strict=True)
            detections += [entry | {"score": score} for entry, score in scored]
        categories = sorted({entry["category_id"] for entry in truths})
        if not categories:
            return {"map": math.nan, "map50": math.nan}
        with contextlib.redirect_stdout(io.StringIO()):
            pair = (_dataset(entries, len(images), categories) for entries in (truths, detections))
            evaluation = require("pycocotools.cocoeval", "detection").COCOeval(*pair, "bbox")
            most = max(1, *(len(found["scores"]) for _, found in images))
            settings = evaluation.params
            settings.maxDets = [_COCO_LIMIT if self.plain_cocoeval else most]
            settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], settings.areaRngLbl[:1]
            if any(entry.get("difficult") for entry in truths):
                evaluation.computeIoU = partial(_overlaps, evaluation)
            evaluation.evaluate()
            evaluation.accumulate()
        precision = evaluation.eval["precision"]  # by threshold first; -1 for a class with nothing to find
        overall, at_half = (p[p >= 0].mean() if (p >= 0).any() else math.nan for p in (precision, precision[0]))
        return {"map": overall, "map50": at_half}

    def _draw(self, image: Tensor, target: dict[str, Tensor], found: dict[str, Tensor]) -> Tensor:
        """True boxes in green and confident predictions in red."""
        from torchvision.utils import draw_bounding_boxes

        stride = math.ceil(max(image.shape) / _PICTURE_SIDE)
        picture = (image[:, ::stride, ::stride].clamp(0, 1) * 255).byte().cpu()
        sure = found["scores"] >= _SHOWN_SCORE
        names = [self.classes[label - 1] if self.classes else str(label) for label in found["labels"][sure].tolist()]
        for boxes, labels, colour in ((target["boxes"], None, "lime"), (found["boxes"][sure], names, "red")):
            if len(boxes):
                picture = draw_bounding_boxes(picture, boxes.float().cpu() / stride, labels, colors=colour, width=2)
        return picture


def _overlaps(evaluation: Any, image: int, category: int) -> Any:
    """COCOeval's `computeIoU` under VOC's rule: a box is excused if what it overlaps most is a difficult object."""
    truths = evaluation._gts[image, category]
    found = sorted(evaluation._dts[image, category], key=lambda entry: -entry["score"])
    if not (truths and found):
        return []
    difficult = np.array([entry.get("difficult", False) for entry in truths])
    crowd = np.array([entry["iscrowd"] for entry in truths], dtype=bool) & ~difficult
    boxes = ([entry["bbox"] for entry in entries] for entries in (found, truths))
    overlaps = require("pycocotools.mask", "detection").iou(*boxes, crowd.astype(np.uint8))
    on_difficult = difficult[np.where(crowd, -1, overlaps).argmax(axis=1)]
    return np.where(crowd | (on_difficult[:, None] == difficult), overlaps, 0)


def _arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: value.cpu() for name, value in values.items() if torch.is_tensor(value) and name != "masks"}
    return {name: (t.float() if t.is_floating_point() else t).numpy() for name, t in tensors.items()}


def _entries(image: int, boxes: Any, labels: Any) -> list[dict[str, Any]]:
    entries = []
    for box, label in zip(boxes, labels, strict=True):
        left, top, right, bottom = map(float, box)
        shape = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        entries.append({"image_id": image, "category_id": int(label), "iscrowd": 0, **shape})
    return entries


def _dataset(entries: list[dict[str, Any]], images: int, categories: list[int]) -> Any:
    dataset = require("pycocotools.coco", "detection").COCO()
    dataset.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": number} for number in categories],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    dataset.createIndex()
    return dataset
