"""The work that every contender does, and how it is timed."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from runner.data.images.arrays import ImageArrays
from runner.data.images.fashion_mnist import FashionMNIST
from runner.models.cnn import CNN
from runner.models.mlp import MLP
from runner.stats.reporter import Reporter

Batch = list[torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """A small classifier on Fashion-MNIST. Other workloads replace what differs."""

    name: str  # mlp or cnn
    steps: int
    warm_up: int  # steps that are not timed
    ranks: int = 1
    device: str = "cpu"
    batch: int = 64
    bf16: bool = False
    made_up: bool = False  # data, so that nothing is downloaded
    score_name: ClassVar = "val/accuracy"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return MLP([1, 28, 28], 10, [32, 16]) if self.name == "mlp" else CNN([1, 28, 28], 10, [16, 32], hidden=64)

    def data(self, split: str = "train") -> Dataset[Any]:
        return Noise(split) if self.made_up else FashionMNIST(split)

    def optimizer(self, model: nn.Module, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, **options)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def loader(self) -> DataLoader[Any]:
        """As a tutorial has it."""
        return DataLoader(self.data(), self.batch, shuffle=True, drop_last=True)

    def batches(self, device: torch.device, rank: int) -> Iterator[Batch]:
        """As a tuned loop has them: indexed out of tensors on the device."""
        data = self.data()
        assert isinstance(data, TensorDataset)
        inputs, targets = (tensor.to(device) for tensor in data.tensors)
        while True:
            order = torch.randperm(len(targets))[: len(targets) // self.batch * self.batch].to(device)
            for indices in order.view(-1, self.ranks, self.batch // self.ranks)[:, rank]:
                yield [inputs.index_select(0, indices), targets[indices]]

    def score(self, model: nn.Module) -> float:
        device, hits = next(model.parameters()).device, []
        with torch.no_grad():
            for inputs, labels in DataLoader(self.data("val"), 250):
                hits.append(model.eval()(inputs.to(device)).argmax(1).cpu() == labels)
        return float(torch.cat(hits).float().mean())

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device, torch.bfloat16)

    def recipe(self) -> list[str]:
        model = ["model.hidden=[32,16]"] if self.name == "mlp" else ["model.channels=[16,32]", "model.hidden=64"]
        noise = [f"data.{split}._target_=benchmarks.workload.Noise" for split in ("train", "val")]
        data = noise if self.made_up else ["data=fashion_mnist"]
        optimizer = ["optimizer.lr=0.02", "optimizer.momentum=0.9", "optimizer.weight_decay=0"]
        return [f"model={self.name}", *model, *data, *optimizer]

    def overrides(self) -> list[str]:
        """The same for runner. Its logging is as it comes; like the others, it validates only at the end."""
        length = [f"trainer.max_steps={self.steps}", f"trainer.val_every_steps={self.steps}"]
        machine = ["trainer.threads=1", f"trainer.device={self.device}", f"launcher.nproc={self.ranks}"]
        machine += ["trainer.precision=bf16"] * self.bf16
        common = ["lr_policy=constant", f"loader.batch_size={self.batch}", "loader.drop_last=true"]
        watch = f"callbacks.watch={{_target_:{__name__}.Stopwatch,steps:{self.steps},warm_up:{self.warm_up}}}"
        return [*self.recipe(), *length, *machine, *common, watch]

    def stopwatch(self) -> "Stopwatch":
        return Stopwatch(self.steps, self.warm_up)


class Noise(ImageArrays):
    """In the shape of Fashion-MNIST. The class is the brightest of ten pixels."""

    def __init__(self, split: str) -> None:
        generator = torch.Generator().manual_seed(int(split == "train"))
        images = torch.randint(256, (4096, 1, 28, 28), generator=generator, dtype=torch.uint8)
        super().__init__(images.numpy(), images[:, 0, 0, :10].argmax(1).numpy(), list("0123456789"), white=255)


class Stopwatch:
    """Told of each finished step, it times those after the warm-up."""

    def __init__(self, steps: int, warm_up: int) -> None:
        self.steps, self.warm_up, self.done = steps, warm_up, 0

    def tick(self) -> bool:
        """True at the last step."""
        self.done += 1
        if self.done == self.warm_up:
            self.began = now()
        if self.done == self.steps:
            self.rate = (self.steps - self.warm_up) / (now() - self.began)
        return self.done == self.steps

    def at_start(self, run: Any) -> None:
        """As a callback of runner. An `after_step` would make the ranks vote at each step, as no plain run does."""
        advance = Reporter.advance

        def ticking(reporter: Reporter, step: int) -> None:
            advance(reporter, step)
            if self.tick():
                Reporter.advance = advance
                if run.group.leader:
                    (run.directory / "rate").write_text(str(self.rate))

        Reporter.advance = ticking


def now() -> float:
    """Once a GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
