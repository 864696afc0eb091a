"""The user's own code that the runs in tests/stored/ name. Like them, it never changes."""

import os
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn


def detector(num_classes):
    """Torchvision's Faster R-CNN with a few thousand parameters."""
    from torchvision.models.detection import anchor_utils, faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    backbone.out_channels = 8
    return faster_rcnn.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((12, 16),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(8 * 3 * 3, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, num_classes + 1),
        rpn_post_nms_top_n_train=8,
        rpn_post_nms_top_n_test=8,
        box_detections_per_img=2,
    )


class Pause:
    """Waits where PAUSE_AT=<run's folder>:<steps> says, so that a signal from outside arrives at that step."""

    def after_step(self, run):
        if os.environ.get("PAUSE_AT") == f"{run.directory.name}:{run.step}":
            Path("paused").touch()
            time.sleep(3)


class Stream(torch.utils.data.IterableDataset):
    """Endless noise in the shape of the digits."""

    classes = tuple("0123456789")

    def __iter__(self):
        while True:
            image = torch.rand(1, 8, 8)
            yield image, int(image.flatten()[:10].argmax())


class Cramped(nn.Sequential):
    """A classifier of digits that runs out of memory above three samples, while the file `cramped` exists."""

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 10))

    def forward(self, images):
        if len(images) > 3 and self.training and Path("cramped").exists():
            raise torch.OutOfMemoryError
        return super().forward(images)


class Remembering(nn.Sequential):
    """A classifier of digits with a counter, a generator and a queue of tensors that are in no `state_dict`."""

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 10))
        self.calls, self.generator, self.recent = 0, np.random.default_rng(0), deque(maxlen=2)

    def forward(self, images):
        if self.training:
            self.calls += 1
            self.recent.append(images.mean(0))
            images = images - sum(self.recent) * self.generator.random() / self.calls
        return super().forward(images)
