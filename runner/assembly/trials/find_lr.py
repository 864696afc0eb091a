"""Training for a few steps at rising rates, to see which ones the loss falls at."""

import logging
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runner.assembly.assemble import Start, assemble
from runner.assembly.blueprint import read_blueprint
from runner.assembly.preflight import checked
from runner.config.settings import GuardSettings
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, Diverged
from runner.optim.curves import exponential
from runner.parallel.group import Group
from runner.parallel.hardware import check_ranks, choose_threads, configured_for, device_type, open_device

log = logging.getLogger(__name__)
FEWEST = 10  # steps, which also show how much the loss scatters
_SMOOTHING = 0.8
_BLOWN_UP = 3  # times the size of the first loss, above the lowest


@dataclass
class Search:
    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    smoothed: list[float] = field(default_factory=list)
    diverged: bool = False

    def add(self, rate: float, loss: float) -> None:
        share = (1 - _SMOOTHING) / (1 - _SMOOTHING ** (len(self.losses) + 1))  # The first values get their full weight.
        before = self.smoothed[-1] if self.smoothed else loss
        self.rates.append(rate)
        self.losses.append(loss)
        self.smoothed.append(before + share * (loss - before))
        lowest = min(self.smoothed)
        self.diverged = self.smoothed[-1] > lowest + _BLOWN_UP * max(abs(self.losses[0]), abs(lowest))

    @property
    def lowest(self) -> int | None:
        """Where the loss was lowest, if it fell by more than it scatters."""
        if len(self.losses) < FEWEST:
            return None
        index = min(range(FEWEST // 2, len(self.losses)), key=self.smoothed.__getitem__)
        first = self.losses[: FEWEST // 2]
        return index if self.smoothed[index] < statistics.fmean(first) - 2 * statistics.stdev(first) else None

    @property
    def suggestion(self) -> float | None:
        """At the lowest loss the rate is already close to diverging, so this is a tenth of it."""
        return None if self.lowest is None else float(f"{self.rates[self.lowest] / 10:.2g}")

    def as_json(self) -> dict[str, Any]:
        found = {"lr": self.rates, "loss": self.losses, "smoothed": self.smoothed}
        return found | {"diverged": self.diverged, "suggestion": self.suggestion}


def find_lr(config: dict[str, Any], start: float, end: float, steps: int) -> Search:
    blueprint = checked(read_blueprint(config))
    settings = blueprint.settings.without_ramp(0)
    if settings.debug.mode:
        raise ConfigError("debug: find-lr makes no run to debug. Leave it out.")
    if settings.launcher.nproc not in ("auto", 1) or settings.launcher.max_nodes != 1:
        log.info("find-lr takes the whole batch on one device. If that does not fit, raise trainer.accumulate.")
    check_ranks(settings, 1, 1)
    # The guard would hide the divergence that is looked for, and compiling takes longer than these few steps.
    settings = replace(settings, guard=GuardSettings(), trainer=replace(settings.trainer, compile=False))
    group = Group(device=open_device(device_type(settings), 0))
    with (
        configured_for(settings.trainer, choose_threads(settings, group, None)),
        TemporaryDirectory() as scratch,
        ExitStack() as cleanup,
    ):
        trainer = assemble(replace(blueprint, settings=settings), group, Start(Path(scratch)), cleanup).trainer
        assert trainer
        return _search(trainer, [exponential(start, end, step / (steps - 1)) for step in range(steps)], blueprint.lr)


def _search(trainer: Trainer, rates: list[float], top_lr: float | None) -> Search:
    """Train one step at each rate, with all else as at step 0. Callbacks run too, as training may rely on them."""
    run, schedule, search = trainer.run, trainer.schedule, Search()
    own = [each.optimizer.defaults.get("lr") or 1.0 for each in schedule.each]
    trainer.callbacks.call("at_start", run)
    schedule.apply(0)
    trainer.train_step.rewire()
    for step, batch in enumerate(trainer.loader.batches(0, len(rates))):
        for each, lr in zip(schedule.each, own, strict=True):
            each.set(rates[step] * (lr / (top_lr or own[0])))
        try:
            trainer.stats.add(step, trainer.train_step(step, batch))
            trainer.stats.flush()
            run.step = step + 1
            trainer.callbacks.call("after_step", run)
        except Exception as error:  # A task may refuse NaN, as torch.distributions do.
            blown_up = isinstance(error, Diverged) or not all(p.isfinite().all() for p in run.model.parameters())
            if step == 0 or not blown_up:
                raise
            search.diverged = True
            break
        schedule.train_mode()
        if "loss" in trainer.stats.series:
            search.add(rates[step], trainer.stats.series["loss"].values[-1])
        if search.diverged:
            break
    return search
