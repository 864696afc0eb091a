"""A contender's speed as a share of the tuned loop's, with the two taking turns of 100 steps in one process.

A shared machine's speed drifts from second to second. Turns this short give both the same machine.
"""

import statistics
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.workload import Stopwatch, Workload, now

TURN = 100  # steps


@dataclass(frozen=True)
class Alternating(Workload):
    """runner has its default learning-rate policy here."""

    def stopwatch(self) -> Stopwatch:
        return TakingTurns(self.steps, self.warm_up, self.name, self.device, self.made_up)

    def overrides(self) -> list[str]:
        turns = f"_target_:{__name__}.TakingTurns,name:{self.name},device:{self.device},made_up:{self.made_up}"
        watch = f"callbacks.watch={{{turns},steps:{self.steps},warm_up:{self.warm_up}}}"
        return [each for each in super().overrides() if not each.startswith(("lr_policy", "callbacks"))] + [watch]


class TakingTurns(Stopwatch):
    """Its `rate` is the median, over the turns, of the tuned loop's time over the contender's."""

    def __init__(self, steps: int, warm_up: int, name: str, device: str, made_up: bool) -> None:
        super().__init__(steps, warm_up)
        self.work = Workload(name, steps, warm_up, device=device, made_up=made_up)
        self.model = self.work.model().to(device)
        self.optimizer = self.work.optimizer(self.model, fused=True)
        self.batches = self.work.batches(torch.device(device), 0)
        self.shares: list[float] = []
        self.began = now()

    def tick(self) -> bool:
        self.done += 1
        if self.done % TURN == 0:
            middle = now()
            for _ in range(TURN):
                self.optimizer.zero_grad()
                self.work.loss(self.model, next(self.batches)).backward()
                self.optimizer.step()
            if self.done > self.warm_up:
                self.shares.append((now() - middle) / (middle - self.began))
                self.rate = statistics.median(self.shares)
            self.began = now()
        return self.done == self.steps

    def at_start(self, run: Any) -> None:
        self.began = now()

    def after_step(self, run: Any) -> None:
        if self.tick():
            (run.directory / "rate").write_text(str(self.rate))
