"""A loader whose workers start once and read ahead across epochs."""

import gc
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.sharedctypes import RawArray
from pickle import PicklingError
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from runner.config.checks import Count
from runner.errors import ConfigError, RunError
from runner.loader.byte_images import ByteSource, in_bytes
from runner.loader.device_data import uses_a_device
from runner.loader.items import NO_SAMPLE
from runner.loader.source import Source, StepSamples
from runner.loader.waiting import Wait
from runner.protocols import Batch
from runner.system.devices import backend, map_tensors, to_device
from runner.system.processes import die_with_parent, ignore_stop_signals, own_cores, stop_signals_held

if TYPE_CHECKING:
    from runner.loader.shared_workers import SharedWorkers

log = logging.getLogger(__name__)
# A fork starts at once and has this process for its parent, but it is safe only on Linux.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_START_SECONDS, _START_TRIES = 10, 3
_READ_COUNT, _NOT_STARTED = 1, -1  # the place in a worker's `reading` that counts its batches, and its first value


class MultiEpoch:
    def __init__(
        self, source: Source, device: torch.device, num_workers: int | None = None, prefetch: Count = 4
    ) -> None:
        asked = num_workers
        if num_workers is None:
            # On a CPU the model needs every core. Beside an accelerator, the rank's share of them is free.
            num_workers = 0 if device.type == "cpu" else min(8, own_cores() - 1)
        if num_workers and uses_a_device(source):
            num_workers = 0
            if asked:
                log.warning(
                    f"loader.num_workers is ignored for the {'validation or test' if source.repeats else 'training'} "
                    "data: it is on a device, which workers cannot use. Keep it on the CPU: runner moves each batch."
                )
        self.source, self.device, self.num_workers, self.prefetch = source, device, num_workers, prefetch
        self.reader = in_bytes(source)
        self._copies = torch.Stream(device) if backend(device.type).has_streams else None
        self._workers: Any = None
        self._first = self._next = 0
        self.reading: list[Any] = []  # each worker's `Source.reading`, in shared memory
        self.shared: SharedWorkers | None = None  # workers that take the place of its own

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        for step in range(start, stop):
            batch = self.shared.read(self, step) if self.shared else self._read(step, self.source.dataset, step)
            if isinstance(batch, ConfigError):
                raise batch
            parts = [(self._move(part), samples) for part, samples in batch.parts]
            if isinstance(self.reader, ByteSource):
                parts = [(self.reader.finished(part), samples) for part, samples in parts]
            yield Batch(parts, batch.samples)

    def ready(self) -> int:
        read = sum(max(reading[_READ_COUNT], 0) for reading in self.reading)
        return max(read - (self._next - self._first), 0)

    def close(self) -> None:
        if self.shared:
            self.shared.close()
        workers, self._workers, self.reading = self._workers, None, []
        with suppress(AttributeError):  # If these private names go, torch ends the workers as it frees the iterator.
            workers._shutdown_workers()
            for process in workers._workers:  # One that is still reading ignores torch's SIGTERM.
                process.kill()
                process.join(5)  # On some dead file systems not even SIGKILL ends a read.

    def _read(self, index: int, dataset: object, step: int) -> Batch | ConfigError:
        """Item `index` of the reader. If it hangs, the message names `dataset` and `step`."""
        if not self.num_workers:
            with Wait(dataset, step, self.source.repeats, self.reader.reading):
                return self.reader[index]
        if self._workers is None or index != self._next:
            self._start(index)
        self._next = index + 1
        earlier, worker = divmod(index - self._first, self.num_workers)
        try:
            with Wait(dataset, step, self.source.repeats, self.reading[worker], worker):
                return next(self._workers)
        except RunError:
            if self.reading[worker][_READ_COUNT] <= earlier:
                self._kill(worker)
            raise

    def _kill(self, worker: int) -> None:
        """End a worker that hangs. Torch would wait for it, and meanwhile the other ranks would time out."""
        with suppress(AttributeError):  # If these private names go, `close` ends it, some seconds later.
            torch._C._remove_worker_pids(id(self._workers))  # Otherwise torch reports this death as the cause.
            self._workers._worker_pids_set = False
            if self.reading[worker][0] != NO_SAMPLE:  # Inside a sample, it holds none of torch's locks.
                self._workers._workers[worker].kill()

    def _start(self, step: int) -> None:
        """A fork can deadlock before it runs any code of ours, so start the workers again if one does not report.

        Under Python 3.11 that happens if a thread of a library, such as gloo's, asks for the GIL during the fork.
        """
        for _ in range(_START_TRIES):
            self._create_workers(step)
            deadline = time.monotonic() + _START_SECONDS
            while time.monotonic() < deadline:
                if START_METHOD != "fork" or all(reading[_READ_COUNT] != _NOT_STARTED for reading in self.reading):
                    return
                time.sleep(0.001)
            log.warning(f"A loader worker has not started within {_START_SECONDS} s.")

    def _create_workers(self, step: int) -> None:
        self.close()
        self._first, self.reading = step, [RawArray("q", [NO_SAMPLE, _NOT_STARTED]) for _ in range(self.num_workers)]
        with warnings.catch_warnings(), stop_signals_held():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader: DataLoader[Any] = DataLoader(
                _Reader(self.reader),  # type: ignore[arg-type]
                batch_size=None,
                sampler=_plans(self.source, step),
                collate_fn=_unchanged,
                num_workers=self.num_workers,
                prefetch_factor=self.prefetch,
                pin_memory=self._copies is not None,
                multiprocessing_context=START_METHOD,
                worker_init_fn=partial(_start_worker, os.getpid(), self.reading),
                generator=torch.Generator(),  # Otherwise it would draw from the global generator.
            )
            try:
                self._workers = iter(loader)
            except (PicklingError, AttributeError, TypeError) as error:
                if START_METHOD == "fork":
                    raise
                raise ConfigError(
                    f"loader.num_workers: on this system the data set and data.collate are pickled for each worker, "
                    f"which fails: {error}\nDefine them at the top level of a module, or set loader.num_workers=0."
                ) from error

    def _move(self, part: Any) -> Any:
        if self._copies is None:
            return to_device(part, self.device)
        # The host runs ahead of the GPU, so a copy on its own stream overlaps the step before.
        compute = torch.accelerator.current_stream(self.device)
        with self._copies:
            moved = to_device(part, self.device)
        compute.wait_stream(self._copies)
        hidden: list[object] = []

        def note_use(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu:
                tensor.record_stream(compute)
            return tensor

        map_tensors(note_use, moved, hidden.append)
        if hidden:
            self._copies.wait_stream(compute)  # This guards the memory of tensors that map_tensors cannot find.
        return moved


class _Reader:
    """Hands a data set's own error over as a value, because torch would bury it in a traceback."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, task: tuple[int, StepSamples | None]) -> Batch | ConfigError:
        step, plan = task
        try:
            return self.source.read(plan) if plan else self.source[step]
        except ConfigError as error:
            return error
        finally:
            self.source.reading[_READ_COUNT] += 1


def _plans(source: Source, first: int) -> Iterator[tuple[int, StepSamples | None]]:
    """Chooses each step's samples here, so that the workers need not each hold the epoch's order in memory."""
    for step in count(first):
        plan = None
        if type(source) is Source:
            with suppress(Exception):  # The worker meets the same error, and it is raised when that step is due.
                plan = source.plan(step)
        yield step, plan


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(parent: int, reading: list[Any], worker: int) -> None:
    # Ctrl-C and schedulers signal the whole process group, and the trainer needs its workers until it has saved.
    ignore_stop_signals()
    die_with_parent(parent)
    gc.freeze()  # Freeing the parent's garbage, such as a process group, would wait for threads that a fork lacks.
    info: Any = get_worker_info()
    info.dataset.source.reading = reading[worker]
    reading[worker][_READ_COUNT] = 0
