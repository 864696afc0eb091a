"""Batches indexed straight out of arrays."""

import logging
from collections.abc import Iterator

import torch
from torch.utils.data import TensorDataset

from runner.errors import ConfigError
from runner.loader.packed import Packed
from runner.loader.source import Source
from runner.protocols import Batch
from runner.system.devices import backend, to_device

log = logging.getLogger(__name__)


def holds_arrays(source: Source) -> bool:
    """Whether indexing the tensors gives what reading item by item would."""
    plain = getattr(type(source.dataset), "__getitem__", None) in (TensorDataset.__getitem__, Packed.__getitem__)
    return plain and source.collate is None


def _is_packed(source: Source) -> bool:
    return isinstance(source.dataset, Packed) and source.dataset.is_packed


def _held(source: Source) -> tuple[torch.Tensor, ...]:
    return source.dataset.packed if _is_packed(source) else source.dataset.tensors


def fits(source: Source, device: torch.device) -> bool:
    """Whether the arrays leave most of a GPU to the model."""
    size = sum(tensor.nbytes for tensor in _held(source) if tensor.device != device)
    total = backend(device.type).total_memory(device)
    return total is None or size < total / 4


class InMemory:
    def __init__(self, source: Source, device: torch.device, num_workers: int | None = None) -> None:
        if not holds_arrays(source):
            raise ConfigError(
                f"loader=in_memory needs a TensorDataset and no data.collate, and the data is a "
                f"{type(source.dataset).__name__}. Use loader=multi_epoch."
            )
        if num_workers:
            log.warning("loader.num_workers is ignored: loader=in_memory has no workers.")
        self.source, self.device = source, device
        self.tensors = to_device(list(_held(source)), device)
        self.one_hot = source.dataset.one_hot.to(device) if _is_packed(source) else None

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        order, augment = self.source.order, self.source.augment
        current = -1
        for step in range(start, stop):
            epoch, offset, samples, spans = order.locate(step)
            if epoch != current:
                current, (shuffled, seeds) = epoch, order.draws(epoch)
                indices = to_device(torch.from_numpy(shuffled), self.device)
                if augment:
                    draws = to_device(augment.draws(order.seed, epoch, seeds), self.device)
            parts = []
            for span in spans:
                window = slice(offset + span.start, offset + span.stop)
                chosen = indices[window]
                batch = [tensor.index_select(0, chosen) for tensor in self.tensors]
                if self.one_hot:
                    batch = [self.one_hot(*batch[:2]), batch[2]]
                if augment:
                    batch[0] = augment(batch[0], draws[window])
                parts.append((batch, span.samples))
            yield Batch(parts, samples)

    def ready(self) -> int:
        return 0

    def close(self) -> None:
        pass
