"""`loader=default`: holds small tensor data sets on the device, and reads any other by batch."""

import torch

from runner.loader.in_memory import InMemory, fits, holds_arrays
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.source import Source
from runner.protocols import Loader


def choose(source: Source, device: torch.device, num_workers: int | None = None) -> Loader:
    if not num_workers and holds_arrays(source) and fits(source, device):
        return InMemory(source, device)
    return MultiEpoch(source, device, num_workers)
