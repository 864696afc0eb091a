"""COCO's mean average precision, computed by pycocotools."""

import contextlib
import io
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import require

_PICTURES = 4
_PICTURE_SIDE = 640
_SHOWN_SCORE = 0.5


class MeanAP:
    def __init__(self, classes: list[str] | None) -> None:
        self.classes = classes
        self.images: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.pictures: list[Tensor] = []

    def update(self, model: nn.Module, batch: Any, samples: int) -> None:
        images, targets = batch
        for image, target, found in zip(images, targets, model(images), strict=True):
            self.images.append((_arrays(target), _arrays(found)))
            if len(self.pictures) < _PICTURES:
                self.pictures.append(self._draw(image, target, found))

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
                # pycocotools ignores a box whose area is out of range, and matches it like any other.
                truths.append(entry | ({"iscrowd": 1} if crowd else {"area": -1}))
            scored = zip(_entries(number, found["boxes"], found["labels"]), found["scores"].tolist(), strict=True)
            detections += [entry | {"score": score} for entry, score in scored]
        categories = sorted({entry["category_id"] for entry in truths})
        if not categories:
            return {"map": math.nan, "map50": math.nan}
        with contextlib.redirect_stdout(io.StringIO()):
            pair = (_dataset(entries, len(images), categories) for entries in (truths, detections))
            evaluation = require("pycocotools.cocoeval", "detection").COCOeval(*pair, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        overall, at_half = (value if value >= 0 else math.nan for value in evaluation.stats[:2])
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
