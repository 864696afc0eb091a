"""Small labelled images, held in memory."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.data.digests import Digests, digest, spread
from runner.data.images.preprocessing import Preprocessing

Split = Literal["train", "val"]
Portion = Literal["train", "val", "all"]
_IMAGES_DIGESTED = 2048


class Scaled(NamedTuple):
    """The content of `ImageArrays`, without tensors, so that a sweep can keep it."""

    images: np.ndarray
    labels: np.ndarray
    classes: list[str]
    digest: str


def scale(images: np.ndarray, labels: np.ndarray, classes: Sequence[str], white: int = 255) -> Scaled:
    scaled, labels = images.astype(np.float32, order="C"), labels.astype(np.int64)
    torch.from_numpy(scaled).div_(white)
    return Scaled(scaled, labels, list(classes), digest(images[spread(len(images), _IMAGES_DIGESTED)], labels))


class ImageArrays(TensorDataset):
    """Images of shape (N, C, H, W), scaled from 0..`white` to 0..1."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: Sequence[str], white: int = 255) -> None:
        self._hold(scale(images, labels, classes, white))

    def _hold(self, content: Scaled) -> None:
        super().__init__(torch.from_numpy(content.images), torch.from_numpy(content.labels))
        self.classes, self.input_shape, self._digest = content.classes, list(content.images.shape[1:]), content.digest

    def facts(self) -> dict[str, Any]:
        return {"classes": self.classes, "input_shape": self.input_shape}

    def content_digests(self) -> Digests:
        return Digests(self._digest, self._digest)

    def use_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.tensors = (preprocessing.normalise(self.tensors[0]), self.tensors[1])
