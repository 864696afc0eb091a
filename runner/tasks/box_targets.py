"""Normalising the box head's regression targets for each class, as Faster R-CNN's first solver did."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.introspection.layer_summary import untouched
from runner.introspection.members import read
from runner.protocols import DatasetMembers
from runner.system.devices import CPU, device_of, to_device
from runner.tasks.target_scaling import TargetScaling

LAYER = "roi_heads.box_predictor.bbox_pred"
MOST_IMAGES = 1000
_FOREGROUND_IOU = 0.5
_FEWEST_TARGETS = 20  # A rarer class gets the statistics of all classes together.
_LEAST_STD = 0.01


def measure(model: Any, dataset: Any) -> dict[str, Any]:
    """The targets' means and standard deviations, over the training boxes and the anchors that overlap them.

    Anchors stand in for the proposals, which an untrained model cannot give.
    """
    from torchvision.ops import box_iou

    coder, anchors_for = _plain_coder(), _Anchors(model)
    geometry = read(DatasetMembers, dataset).geometry or partial(_geometry, dataset)
    deltas, labels = [], []
    for index in range(0, len(dataset), math.ceil(len(dataset) / MOST_IMAGES)):
        size, boxes, classes = to_device(geometry(index), CPU)
        if len(boxes):
            scale, anchors = anchors_for(size)
            candidates = torch.cat([anchors, boxes := boxes * scale])
            overlap, match = box_iou(candidates, boxes).max(dim=1)
            close = overlap >= _FOREGROUND_IOU
            deltas.append(coder.encode_single(boxes[match[close]], candidates[close]))
            labels.append(classes[match[close]])
    all_deltas, all_labels = torch.cat(deltas or [torch.zeros(1, 4)]), torch.cat(labels or [torch.zeros(1)])
    mean, std = [0.0] * 4, [1.0] * 4  # The background has no box.
    for label in range(1, model.get_submodule(LAYER).out_features // 4):
        own = all_deltas[all_labels == label]
        sample = own if len(own) >= _FEWEST_TARGETS else all_deltas
        mean += sample.mean(dim=0).tolist()
        std += sample.std(dim=0, correction=0).clamp(min=_LEAST_STD).tolist()
    return {"layer": LAYER, "mean": mean, "std": std}


class Normalisation:
    """While installed, the box head trains on normalised targets and its predictions are scaled back."""

    def __init__(self, model: Any, fold: TargetScaling) -> None:
        self.heads = model.roi_heads
        self.mean, self.std = torch.tensor(fold.mean), torch.tensor(fold.std)
        self.heads.box_coder = _plain_coder()
        self.heads.select_training_samples = self._select
        self.hook = model.get_submodule(LAYER).register_forward_hook(self._scale_back)

    def remove(self) -> None:
        self.hook.remove()
        del self.heads.select_training_samples

    def _select(self, proposals: Any, targets: Any) -> Any:
        *matches, labels, deltas = type(self.heads).select_training_samples(self.heads, proposals, targets)
        mean, std = (statistic.view(-1, 4) for statistic in self._on(deltas[0].device))
        return *matches, labels, [(d - mean[own]) / std[own] for d, own in zip(deltas, labels, strict=True)]

    def _scale_back(self, layer: Any, _: Any, output: Tensor) -> Tensor:
        mean, std = self._on(output.device)
        return output if self.heads.training else output * std + mean

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        self.mean, self.std = self.mean.to(device), self.std.to(device)
        return self.mean, self.std


class _Anchors:
    """For an image's size: the factor that the model resizes it by, and its anchors then."""

    def __init__(self, model: Any) -> None:
        self.model = model
        with untouched(model):
            features = model.backbone(torch.zeros(1, 3, 256, 256, device=device_of(model)))
        maps = features.values() if isinstance(features, dict) else [features]
        self.strides = [256 // feature.shape[-1] for feature in maps]

    def __call__(self, size: tuple[int, int]) -> tuple[float, Tensor]:
        from torchvision.models.detection.image_list import ImageList

        transform = self.model.transform
        scale = min(transform.min_size[-1] / min(size), transform.max_size / max(size))
        width, height = (math.ceil(side * scale / max(self.strides)) * max(self.strides) for side in size)
        features = [torch.empty(1, 0, height // stride, width // stride) for stride in self.strides]
        images = ImageList(torch.empty(1, 0, height, width), [(height, width)])
        return scale, self.model.rpn.anchor_generator(images, features)[0]


def _geometry(dataset: Any, index: int) -> tuple[tuple[int, int], Tensor, Tensor]:
    image, target = dataset[index]
    return (image.shape[2], image.shape[1]), target["boxes"].float(), target["labels"]


def _plain_coder() -> Any:
    from torchvision.models.detection._utils import BoxCoder

    return BoxCoder((1.0, 1.0, 1.0, 1.0))
