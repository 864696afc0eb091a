"""Torchvision's own Faster R-CNN, on a ResNet of your choice."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from runner.config.checks import Count, Positive
from runner.errors import ConfigError, require, suggestion
from runner.models.zoo import timm_model

_BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "wide_resnet50_2")


def faster_rcnn(
    num_classes: Count,
    name: str = "resnet50",
    pretrained: bool = True,
    stages: Literal[1, 2, 3, 4] = 4,
    fpn: bool = True,
    anchor_sizes: Sequence[Positive] = (32, 64, 128, 256, 512),
    aspect_ratios: Sequence[Positive] = (0.5, 1.0, 2.0),
    freeze_norm: bool = False,
    **options: Any,
) -> nn.Module:
    """`num_classes` leaves out the background. `name` may carry timm's tag for its weights: resnet18.a1_in1k."""
    torchvision = require("torchvision", "detection")
    detection = torchvision.models.detection
    architecture = name.partition(".")[0]
    if architecture not in _BACKBONES:
        raise ConfigError(f'model.name: "{name}" is not a backbone here. {suggestion(architecture, _BACKBONES)}')
    # FasterRCNN takes any keyword without a word.
    known = [*inspect.signature(detection.FasterRCNN).parameters, *inspect.signature(faster_rcnn).parameters]
    for option in options.keys() - known:
        raise ConfigError(f'model.{option}: FasterRCNN takes no "{option}". {suggestion(option, known)}')
    norm = torchvision.ops.FrozenBatchNorm2d if freeze_norm else nn.BatchNorm2d
    resnet = torchvision.models.get_model(architecture, num_classes=1, norm_layer=norm)
    if pretrained:  # timm's ResNets have torchvision's names.
        resnet.load_state_dict(timm_model(name, 1).state_dict())
    widths = [resnet.inplanes // 2 ** (4 - stage) for stage in range(1, stages + 1)]
    if fpn:
        if len(anchor_sizes) != stages + 1:
            raise ConfigError(f"model.anchor_sizes: the pyramid has {stages + 1} levels. Give one size for each.")
        levels = {f"layer{stage + 1}": str(stage) for stage in range(stages)}
        backbone = detection.backbone_utils.BackboneWithFPN(resnet, levels, widths, 256)
        sizes: Any = tuple((size,) for size in anchor_sizes)
    else:
        backbone = nn.Sequential(OrderedDict(list(resnet.named_children())[: 4 + stages]))
        backbone.out_channels = widths[-1]
        sizes = (tuple(anchor_sizes),)
    anchors = detection.anchor_utils.AnchorGenerator(sizes, (tuple(aspect_ratios),) * len(sizes))
    return detection.FasterRCNN(backbone, num_classes + 1, rpn_anchor_generator=anchors, **options)
