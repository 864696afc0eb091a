"""The ranks of a run. With one rank every operation here is local."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.errors import ConfigError
from runner.parallel.agreement import Vote, cast
from runner.system.devices import CPU

T = TypeVar("T")
_ENVELOPE = 4096  # bytes
BUCKET_BYTES = 25 * 2**20  # as in DDP


def buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors in lists of one type and device, each small enough to copy and send as one message."""
    lists: dict[object, tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        bucket, size = lists.pop(kind, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield bucket
        else:
            lists[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in lists.values())


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device = CPU
    first_on_host: bool = True
    ranks_on_host: int = 1

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        # `all_gather_object` takes two collectives, one for the sizes. A log period's values need only one.
        packed = pickle.dumps(value)
        envelope = bytearray(b"\1" + packed if len(packed) < _ENVELOPE else b"\0").ljust(_ENVELOPE, b"\0")
        received = [row.tobytes() for row in self.stack(torch.frombuffer(envelope, dtype=torch.uint8)).numpy()]
        if all(row[0] for row in received):
            return [pickle.loads(row[1:]) for row in received]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def collect(self, value: T) -> list[T]:
        """As `gather` on the leader, and empty on the other ranks. It is for values that may be large."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.leader else []
        dist.gather_object(value, values or None)
        return values

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's `tensor`, along a new first dimension."""
        if self.size == 1:
            return tensor[None]
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor)
        return torch.stack(parts)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def share_buffers(self, model: torch.nn.Module) -> None:
        """Give every rank the leader's buffers, such as batch-norm statistics."""
        self.broadcast(model.buffers())

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every rank the leader's values. They travel as flat copies, since NCCL takes only contiguous tensors."""
        for bucket in buckets(tensors) if self.size > 1 else ():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            dist.broadcast(flat, 0)
            if not self.leader:
                for tensor, piece in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                    tensor.copy_(piece.view(tensor.shape))

    def vote(self, vote: Vote, timeout: timedelta | None = None) -> Callable[[], Vote]:
        """Send this rank's vote. The function that this returns waits for the result."""
        return cast(vote, timeout) if self.size > 1 else lambda: vote

    @contextmanager
    def together(self) -> Iterator[None]:
        """End the block on all ranks at once. A `ConfigError` on any of them is raised on all.

        If the block communicates, it must fail on all ranks alike, because a rank leaves it at its error.
        """
        own = None
        try:
            yield
        except ConfigError as error:
            own = error
        if self.vote(Vote(failed=own is not None))().failed:
            first = next(filter(None, self.gather(own and str(own))))
            raise own or ConfigError(first)
