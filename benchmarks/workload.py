"""The work that every contender does, and how it is timed."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from runner.data.fashion_mnist import FashionMNIST
from runner.models.cnn import CNN
from runner.models.mlp import MLP

LR, MOMENTUM, BATCH = 0.02, 0.9, 64


@dataclass(frozen=True)
class Workload:
    name: str  # mlp or cnn
    steps: int
    warm_up: int  # steps that are not timed
    ranks: int = 1

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return MLP([1, 28, 28], 10, [32, 16]) if self.name == "mlp" else CNN([1, 28, 28], 10, [16, 32], hidden=64)

    def data(self) -> TensorDataset:
        return FashionMNIST("train")

    def optimizer(self, model: nn.Module, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM, **options)

    def overrides(self) -> list[str]:
        """The same for runner. Its logging is as it comes; like the others, it validates only at the end."""
        model = ["model.hidden=[32,16]"] if self.name == "mlp" else ["model.channels=[16,32]", "model.hidden=64"]
        optimizer = [f"optimizer.lr={LR}", f"optimizer.momentum={MOMENTUM}", "optimizer.weight_decay=0"]
        length = [f"trainer.max_steps={self.steps}", f"trainer.val_every_steps={self.steps}"]
        machine = ["trainer.threads=1", "trainer.device=cpu", f"launcher.nproc={self.ranks}"]
        common = ["data=fashion_mnist", "lr_policy=constant", f"loader.batch_size={BATCH}", "loader.drop_last=true"]
        return [f"model={self.name}", *model, *optimizer, *length, *machine, *common]


class Stopwatch:
    """Told of each finished step, it times those after the warm-up."""

    def __init__(self, steps: int, warm_up: int) -> None:
        self.steps, self.warm_up, self.done = steps, warm_up, 0

    def tick(self) -> bool:
        """True at the last step."""
        self.done += 1
        if self.done == self.warm_up:
            self.began = time.perf_counter()
        if self.done == self.steps:
            self.rate = (self.steps - self.warm_up) / (time.perf_counter() - self.began)
        return self.done == self.steps

    def after_step(self, run: Any) -> None:
        """As a callback of runner."""
        if self.tick() and run.group.leader:
            (run.directory / "rate").write_text(str(self.rate))


def accuracy(model: nn.Module) -> float:
    images, labels = FashionMNIST("val").tensors
    with torch.no_grad():
        return float((torch.cat([model.eval()(part) for part in images.split(250)]).argmax(1) == labels).float().mean())
