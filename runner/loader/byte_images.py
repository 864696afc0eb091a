"""Images that stay bytes until their batch is on its device, which is a quarter of the traffic."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.loader.source import Source, stacked


@dataclass(frozen=True)
class ByteForm:
    """A view of a data set whose images may still be uint8 of shape (H, W, C). `finish` turns those into floats."""

    read: Callable[[int], tuple[Any, ...]]
    finish: Callable[[Tensor], Tensor]  # of a batch, on any device; it treats all pixels alike

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.read(index)


def byte_form(dataset: object) -> ByteForm | None:
    """Looks at the class, because a wrapper's `__getattr__` would return the form of the data set inside it."""
    method = getattr(type(dataset), "_byte_form", None)
    return method(dataset) if method else None


class ByteBatch(NamedTuple):
    batch: list[Any]  # with images of shape (N, C, H, W)
    draws: Tensor | None


@dataclass
class ByteSource(Source):
    dataset: ByteForm
    whole: object = field(kw_only=True)  # the dataset that has this form

    def finished(self, part: Any) -> Any:
        if not isinstance(part, ByteBatch):
            return part
        (images, *rest), draws = part
        if draws is not None and not self.augment.shift:  # A shift fills with zeros of the finished image.
            images, draws = self.augment(images, draws), None
        images = self.dataset.finish(images.permute(0, 2, 3, 1))
        return [images if draws is None else self.augment(images, draws), *rest]

    def _holder(self) -> object:
        return self.whole

    def _collated(self, items: list[Any], draws: Tensor | None) -> Any:
        are_bytes = [image.dtype == torch.uint8 for image, *_ in items]
        if all(are_bytes) and len({image.shape for image, *_ in items}) == 1:
            return ByteBatch(stacked([(image.permute(2, 0, 1), *rest) for image, *rest in items]), draws)
        pairs = zip(are_bytes, items, strict=True)
        done = [(self.dataset.finish(image[None])[0] if is_raw else image, *rest) for is_raw, (image, *rest) in pairs]
        return super()._collated(done, draws)


def in_bytes(source: Source) -> Source:
    """A source that reads bytes, where possible. A user's collate function must get the data set's usual items."""
    if type(source) is not Source or source.collate or not (form := byte_form(source.dataset)):
        return source
    return ByteSource(
        form, source.order, None, source.augment, source.repeats, seeded_as=source.seeded_as, whole=source.dataset
    )
