"""Rows that hold each category as one number, and become one-hot a batch at a time."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

_SMALL = 2**22  # A table of up to this many values is expanded at once, which is faster to read.


class OneHot(NamedTuple):
    slots: Tensor  # the feature that each column of numbers becomes
    starts: Tensor  # the first feature of each column of categories
    width: int

    def __call__(self, values: Tensor, codes: Tensor) -> Tensor:
        """A code of -1 is no category."""
        if not len(self.starts):
            return values
        features = values.new_zeros((*values.shape[:-1], self.width)).index_copy_(-1, self.slots, values)
        return features.scatter_(-1, self.starts + codes.clamp(min=0), (codes >= 0).to(values.dtype))

    def to(self, device: torch.device) -> "OneHot":
        return OneHot(self.slots.to(device), self.starts.to(device), self.width)


class Packed(TensorDataset):
    """Asking for `tensors` expands all rows. From then on those are the data, so that they can be changed."""

    def __init__(self, values: Tensor, codes: Tensor, one_hot: OneHot, targets: Tensor) -> None:
        self.packed, self.one_hot = (values, codes, targets), one_hot
        if not len(one_hot.starts) or len(targets) * one_hot.width <= _SMALL:
            self.tensors = one_hot(values, codes), targets

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.one_hot(*self.packed[:2]), self.packed[2]

    @cached_property
    def targets(self) -> Tensor:
        return self.packed[2] if self.is_packed else self.tensors[1]

    @property
    def is_packed(self) -> bool:
        return "tensors" not in vars(self)

    def __len__(self) -> int:
        return len(self.packed[2] if self.is_packed else self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        if not self.is_packed:
            return super().__getitem__(index)
        values, codes, targets = (tensor[index] for tensor in self.packed)
        return self.one_hot(values, codes), targets
