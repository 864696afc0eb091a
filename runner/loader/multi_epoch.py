"""A loader whose workers start once and read ahead across epochs."""

import logging
import os
import sys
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
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from runner.config.checks import Count
from runner.errors import ConfigError, RunError
from runner.loader.byte_images import ByteSource, in_bytes
from runner.loader.device_data import uses_a_device
from runner.loader.items import NO_SAMPLE
from runner.loader.source import Plan, Source
from runner.protocols import Batch
from runner.system.devices import backend, map_tensors, to_device
from runner.system.processes import die_with_parent, ignore_stop_signals, own_cores, stop_signals_held

if TYPE_CHECKING:
    from runner.loader.shared_workers import SharedWorkers

log = logging.getLogger(__name__)
# Whatever Python's default: a fork starts at once, and has this process for its parent. Only Linux's is safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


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
        self.reader = in_bytes(source)  # internal
        self._copies = torch.Stream(device) if backend(device.type).has_streams else None
        self._workers: Any = None
        self._first = self._next = 0
        self.reading: list[Any] = []  # each worker's `Source.reading`
        self.shared: SharedWorkers | None = None  # that read in the place of its own

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        for step in range(start, stop):
            batch = self.shared.read(self, step) if self.shared else self._read(step)
            if isinstance(batch, ConfigError):
                raise batch
            parts = [(self._move(part), samples) for part, samples in batch.parts]
            if isinstance(self.reader, ByteSource):
                parts = [(self.reader.finished(part), samples) for part, samples in parts]
            yield Batch(parts, batch.samples)

    def ready(self) -> int:
        if self._workers is None:
            return 0
        early = sum(len(task) == 2 for task in self._workers._task_info.values())
        with suppress(NotImplementedError):  # macOS cannot count a queue.
            return early + self._workers._data_queue.qsize()
        return early

    def worker_for(self, step: int) -> int | None:
        return (step - self._first) % self.num_workers if self.reading else None

    def awaited(self, step: int) -> tuple[object, int]:
        """The data set and the step that `_read(step)` waits for."""
        return self.source.dataset, step

    def close(self) -> None:
        if self.shared:
            self.shared.close()
        if self._workers is not None:
            workers, self._workers = self._workers, None
            workers._shutdown_workers()
            for process in workers._workers:  # One that is still reading ignores torch's SIGTERM.
                process.kill()
                process.join(5)  # Not even SIGKILL ends a read of some dead file systems.

    def _read(self, step: int) -> Batch | ConfigError:
        if not self.num_workers:
            return self.reader[step]
        if self._workers is None or step != self._next:
            self._start(step)
        self._next = step + 1
        try:
            return next(self._workers)
        except RunError:
            self._abandon(step)
            raise

    def _abandon(self, step: int) -> None:
        """Kill the worker if it hangs. Torch would wait for it, while the other ranks' patience runs out."""
        worker = self.worker_for(step)
        if worker is not None and self._workers._task_info.get(step - self._first) == (worker,):
            _remove_worker_pids(id(self._workers))  # Or torch reports that death as the cause.
            self._workers._worker_pids_set = False
            if self.reading[worker][0] != NO_SAMPLE:  # Then it holds no lock of torch's.
                self._workers._workers[worker].kill()

    def _start(self, step: int) -> None:
        self.close()
        self._first, self.reading = step, [RawArray("q", [NO_SAMPLE]) for _ in range(self.num_workers)]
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
                generator=torch.Generator(),  # or it would draw from the model's stream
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
            self._copies.wait_stream(compute)  # Their tensors cannot be seen, so their memory is guarded this way.
        return moved


class _Reader:
    """Hands a data set's own error over as a value, because torch would bury it in a traceback."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, task: tuple[int, Plan | None]) -> Batch | ConfigError:
        step, plan = task
        if plan:
            self.source.planned[step] = plan
        try:
            return self.source[step]
        except ConfigError as error:
            return error


def _plans(source: Source, first: int) -> Iterator[tuple[int, Plan | None]]:
    """Only this process works out an epoch's order, which takes 8 bytes for each sample."""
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
    info: Any = get_worker_info()
    info.dataset.source.reading = reading[worker]
