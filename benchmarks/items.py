"""Samples a second from a cheap `Dataset` of one's own, with no workers."""

import statistics
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from benchmarks.workload import now
from runner.loader.augment import Augment
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source

_BATCH, _SHIFT = 64, 4


class Cheap(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, count: int, *shape: int) -> None:
        self.inputs, self.labels = torch.rand(count, *shape), torch.randint(10, (count,)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.inputs[index], self.labels[index]


def items(repeats: int, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    print("| µs a sample | `DataLoader` | runner | runner's speed |\n|---|---|---|---|")
    for name, data, augment in (
        ("32 numbers", Cheap(64_000, 32), Augment()),
        ("3x32x32", Cheap(12_800, 3, 32, 32), Augment()),
        ("3x32x32, flipped and shifted", Cheap(12_800, 3, 32, 32), Augment(True, _SHIFT)),
    ):
        pairs = [[_seconds(read, data, augment, device) for read in (_by_hand, _by_runner)] for _ in range(repeats)]
        theirs, ours = (statistics.median(side) / len(data) * 1e6 for side in zip(*pairs, strict=True))
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {statistics.median(a / b for a, b in pairs):.2f} |", flush=True)


def _seconds(read: Callable[..., Iterable[object]], *arguments: object) -> float:
    began = now()
    sum(1 for _ in read(*arguments))
    return now() - began


def _by_runner(data: Cheap, augment: Augment, device: str) -> Iterable[object]:
    order = Order(len(data), _BATCH)
    source = Source(data, order, augment=augment, seeded_as="train")
    return MultiEpoch(source, torch.device(device), 0).batches(0, order.steps_per_epoch)


def _by_hand(data: Cheap, augment: Augment, device: str) -> Iterator[object]:
    for images, labels in DataLoader(data, _BATCH, shuffle=True):
        if augment:
            count, side = len(images), images.shape[-1]
            images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
            windows = F.pad(images, [_SHIFT] * 4).unfold(2, side, 1).unfold(3, side, 1)
            top, left = torch.randint(2 * _SHIFT + 1, (2, count))
            images = windows[torch.arange(count), :, top, left]
        yield images.to(device), labels.to(device)
