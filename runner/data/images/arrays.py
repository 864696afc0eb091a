"""Small labelled images, held in memory."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.data.digests import Digests, digest, spread
from runner.data.images.preprocessing import Preprocessing

Split = Literal["train", "val"]
Portion = Literal["train", "val", "all"]
_IMAGES_DIGESTED = 2048


class ImageArrays(TensorDataset):
    """Images of shape (N, C, H, W), scaled from 0..`white` to 0..1."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: Sequence[str], white: int = 255) -> None:
        scaled = torch.from_numpy(images.astype(np.float32, order="C")).div_(white)
        super().__init__(scaled, torch.from_numpy(labels.astype(np.int64)))
        self.classes = list(classes)
        self.input_shape = list(images.shape[1:])
        self._digest = digest(images[spread(len(images), _IMAGES_DIGESTED)], labels.astype(np.int64))

    def facts(self) -> dict[str, Any]:
        return {"classes": self.classes, "input_shape": self.input_shape}

    def content_digests(self) -> Digests:
        return Digests(self._digest, self._digest)

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.tensors = (preprocessing.normalise(self.tensors[0]), self.tensors[1])
