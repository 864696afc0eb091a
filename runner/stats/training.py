"""The statistics of training steps, kept on the device until a line is due."""

import logging
import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from runner.config.batches import Tally
from runner.errors import Diverged
from runner.protocols import Batch
from runner.stats.smoothing import SmoothedValue, Timer, clock_time
from runner.stats.throughput import Throughput
from runner.system.devices import backend
from runner.tensors.sharded import whole

if TYPE_CHECKING:
    from runner.parallel.group import Group

log = logging.getLogger(__name__)
T = TypeVar("T")
Scalar = torch.Tensor | float
# One forward pass: its named values, with the total under "loss", and the count that weights them.
Measured = tuple[dict[str, Scalar], Scalar]
_MOST_PENDING = 256
_WAIT_SAMPLE_SECONDS = 5
_NORMS = ("grad_norm", "grad_norm_max")


class TrainingStats:
    def __init__(
        self,
        total_steps: int,
        window: int,
        group: "Group",
        totals: Sequence[str] = (),
        tally: Tally | None = None,
        throughput: Throughput | None = None,
        can_read_ahead: bool = True,
    ) -> None:
        """`totals` name the losses of updates with their own tasks, which are a part of the step's loss."""
        self.total_steps, self.window, self.group, self.totals = total_steps, window, group, totals
        self.tally, self.throughput = tally, throughput
        self._changes = tally.changes if tally else set()
        self.series: dict[str, SmoothedValue] = {}
        self.timer = Timer()
        self.memory = 0.0
        self.on_losses: Callable[[dict[int, float]], None] = lambda losses: None  # gets each step's own, in order
        self.users_names: set[str] = set()  # that `run.log` has written
        self._pending: list[tuple[int, list[Measured]]] = []
        self._norms: list[torch.Tensor] = []
        self._largest: dict[str, float] = {}  # loss and gradient norm, since the last line
        self._waited = self._elapsed = 0.0
        self._wait_reported = not can_read_ahead

    def fetch(self, batches: Iterator[T]) -> T:
        """The next batch, with the wait for it counted."""
        began = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - began
        if self.throughput and isinstance(batch, Batch):
            self.throughput.count(batch.samples)
        return batch

    def add(self, step: int, passes: list[Measured], grad_norm: torch.Tensor | None = None) -> None:
        if step in self._changes:
            self._restart_rates(step)
        self._pending.append((step, passes))
        if grad_norm is not None:
            self._norms.append(grad_norm)
        if len(self._pending) >= _MOST_PENDING or self.timer.first is None or step + 1 in self._changes:
            self.flush()

    def flush(self) -> None:
        """Bring the pending steps to the host and merge them over ranks. Every rank must call this."""
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        device = self.group.device
        ranks = self.group.gather((_to_host([passes for _, passes in pending], device), peak_memory(device)))
        self.memory = max(memory for _, memory in ranks)
        losses = {}
        for (step, _), *shares in zip(pending, *(steps for steps, _ in ranks), strict=True):
            values = _weighted_means([measured for share in shares for measured in share])
            if own := [values[name] for name in self.totals if name in values]:
                values["loss"] = sum(own, values.get("loss", 0.0))
            if "loss" in values:
                losses[step] = values["loss"]
            if not math.isfinite(values.get("loss", 0.0)):
                self.on_losses(losses)
                raise Diverged(
                    f"The loss is {values['loss']} at step {step}. Lower optimizer.lr, set trainer.clip_grad_norm, or "
                    "check the data for NaN. `runner replay RUN --step worst` finds the sample or the layer, as "
                    "debug=anomaly does during training, and guard.nonfinite=skip skips such steps."
                )
            self.note_peak(values.get("loss", math.nan))
            for name, value in values.items():
                if name not in self.series:
                    self.series[name] = SmoothedValue(self.window)
                self.series[name].add(value)
        self.on_losses(losses)
        if self._norms:
            norms, self._norms = torch.stack([whole(norm) for norm in self._norms]), []
            self.note_peak(max(filter(math.isfinite, norms.tolist()), default=math.nan), "grad_norm")
        self._time(len(pending))

    def note_peak(self, value: float, name: str = "loss") -> None:
        if math.isfinite(value) and value > self._largest.get(name, -math.inf):
            self._largest[name] = value

    def norms(self, latest: float | None) -> dict[str, float]:
        """The gradient's norms for a log line. A name that the task or `run.log` has used stays the user's."""
        found = zip(_NORMS, (latest, self._largest.pop("grad_norm", None)), strict=True)
        return {k: v for k, v in found if v is not None and k not in self.series and k not in self.users_names}

    def row(self, step: int, lr: float, queued: int) -> dict[str, Any]:
        self.flush()
        peak = {"loss_max": self._largest.pop("loss")} if "loss" in self._largest else {}
        return (
            peak
            | ({} if (seconds := self.timer.total) is None else {"run_seconds": seconds})
            | (self._trained_on(step, self.tally) if self.tally else {})
            | (self.throughput.row(step, self.timer.mean) if self.throughput else {})
            | {name: series.median for name, series in self.series.items()}
            | {
                "iter": step,
                "lr": lr,
                "time": self.timer.mean,
                "eta": clock_time(self.timer.mean * (self.total_steps - step - 1)),
                "mb_qsize": queued,
                "mem": self.memory,
            }
        )

    def state_dict(self) -> dict[str, Any]:
        series = {name: value.state_dict() for name, value in self.series.items()}
        state = {"series": series, "timer": self.timer.state_dict(), "largest": self._largest}
        return state | ({"users_names": taken} if (taken := sorted(self.users_names.intersection(_NORMS))) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.timer.load_state_dict(state["timer"])
        self._largest = dict(state.get("largest", {}))
        self.users_names.update(state.get("users_names", ()))
        for name, saved in state["series"].items():
            self.series[name] = SmoothedValue(self.window)
            self.series[name].load_state_dict(saved)

    def _trained_on(self, step: int, tally: Tally) -> dict[str, float]:
        (samples, tokens), batch = tally.before(step + 1), tally.full_batch_tokens(step)
        row: dict[str, float] = {}
        if batch:
            row |= {"tokens": tokens, "tokens_per_s": batch / (self.timer.mean or math.inf)}
        if len(tally.batches.sizes) > 1:
            row |= {"batch_size": tally.batches.size(step), "samples_seen": samples}
        return row

    def _restart_rates(self, step: int) -> None:
        """`step` has more or less work than the steps before it, so their mean time no longer holds."""
        self.timer.seconds, self.timer.steps = 0.0, 0
        if self.throughput and self.tally:
            self.throughput.samples, self.throughput.steps = self.tally.batches.size(step), 1

    def _time(self, steps: int) -> None:
        warming_up = self.timer.first is None
        self._elapsed += self.timer.lap(steps)
        if self._elapsed < _WAIT_SAMPLE_SECONDS and not warming_up:
            return
        share, self._waited, self._elapsed = self._waited / self._elapsed, 0.0, 0.0
        if share > 0.4 and not (warming_up or self._wait_reported):
            self._wait_reported = True
            log.warning(f"Training waits for its data {share:.0%} of the time. Raise loader.num_workers.")


def peak_memory(device: torch.device) -> float:
    """In MiB: the memory allocated on the device, or where it gives no figure the resident memory of the process."""
    if (peak := backend(device.type).peak_memory(device)) is not None:
        return peak / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _to_host(steps: list[list[Measured]], device: torch.device) -> list[list[tuple[dict[str, float], float]]]:
    """The same structure with numbers for tensors."""
    number: Callable[[Scalar], float] = float if device.type == "cpu" else _fetched_at_once(steps)
    return [[({k: number(v) for k, v in values.items()}, number(n)) for values, n in passes] for passes in steps]


def _fetched_at_once(steps: list[list[Measured]]) -> Callable[[Scalar], float]:
    """A `float` for the scalars of `steps`, asked for in order, that costs one transfer from the accelerator."""
    scalars = [x for passes in steps for values, count in passes for x in (*values.values(), count)]
    remote = [x for x in scalars if isinstance(x, torch.Tensor) and not x.is_cpu]
    fetched = iter(torch.stack([x.reshape(()).float() for x in remote]).tolist() if remote else ())
    return lambda x: next(fetched) if isinstance(x, torch.Tensor) and not x.is_cpu else float(x)


def _weighted_means(passes: list[tuple[dict[str, float], float]]) -> dict[str, float]:
    if len(passes) == 1:
        return passes[0][0] if passes[0][1] else {}
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for values, count in passes:
        for name, value in values.items() if count else ():  # A mean over nothing may be NaN, and says nothing.
            sums[name] += value * count
            counts[name] += count
    return {name: total / counts[name] for name, total in sums.items()}
