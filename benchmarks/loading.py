"""How long a step waits for its batch, at the start of an epoch and elsewhere."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source

_STEPS, _BATCH, _EPOCHS = 8, 8, 12
_SAMPLE_SECONDS, _STEP_SECONDS = 0.004, 0.025


class Slow(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return _STEPS * _BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(_SAMPLE_SECONDS)
        return torch.zeros(3, 32, 32)


def loading(_: int) -> None:
    ours = MultiEpoch(Source(Slow(), Order(len(Slow()), _BATCH)), torch.device("cpu"), num_workers=2)
    plain, persistent = (DataLoader(Slow(), _BATCH, True, num_workers=2, persistent_workers=p) for p in (False, True))
    print("| median wait, ms | first step of an epoch | other steps |\n|---|---|---|")
    for name, epochs in (
        ("runner", (ours.batches(epoch * _STEPS, (epoch + 1) * _STEPS) for epoch in range(_EPOCHS))),
        ("DataLoader", [plain] * _EPOCHS),
        ("DataLoader, persistent_workers", [persistent] * _EPOCHS),
    ):
        waits = [_waits(epoch) for epoch in epochs][1:]
        first, others = [epoch[0] for epoch in waits], [wait for epoch in waits for wait in epoch[1:]]
        print(f"| {name} | {statistics.median(first):.1f} | {statistics.median(others):.1f} |")
    ours.close()


def _waits(epoch: Iterable[Any]) -> list[float]:
    waits, asked = [], time.perf_counter()
    for _ in epoch:
        waits.append((time.perf_counter() - asked) * 1000)
        time.sleep(_STEP_SECONDS)
        asked = time.perf_counter()
    return waits
