"""Streams as users write them. The first value of a sample is its number."""

import itertools
import os
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.data import IterableDataset, get_worker_info

from runner import Output

reads = []


def sample(number, noise=0.0):
    reads.append(number)
    values = torch.sin(torch.arange(16.0) * (number % 3 + 1)) + (noise * torch.randn(16) if noise else 0)
    values[0] = number / 1024
    return values.view(1, 4, 4), number % 3


def noting(model, batch, run):
    """A task that writes down the numbers of each step's samples."""
    images, labels = batch
    numbers = images.flatten(1)[:, 0] * 1024
    if model.training and run.optimizer:
        with open(Path(run.directory, f"seen{run.group.rank}"), "a") as file:
            print(run.step, *numbers.round().long().tolist(), file=file)
    return Output({"loss": F.cross_entropy(model(images), labels)}, {"number": numbers.mean()})


class Plain(IterableDataset):
    """With no `size` it is endless. It shards itself by worker, as torch's manual advises."""

    def __init__(self, size=None, noise=0.0, start=0):
        self.size, self.noise, self.start = size, noise, start

    def numbers(self):
        return itertools.islice(itertools.count(self.start), self.size)

    def __iter__(self):
        worker = get_worker_info()
        numbers = itertools.islice(self.numbers(), *((worker.id, None, worker.num_workers) if worker else (None,)))
        return (sample(number, self.noise * (2 if worker else 1)) for number in numbers)


class Sized(Plain):
    def __init__(self, size, noise=0.0, stated=None):
        super().__init__(size, noise)
        self.stated = stated or size

    def __len__(self):
        return self.stated


class Shuffled(Plain):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def numbers(self):
        return random.Random(self.epoch).sample(range(self.size), self.size)


class Seeking(Plain):
    """Its state is exact, and is the dict that it goes on changing. It never forgets a state that it has loaded."""

    def __iter__(self):
        self.state = {"next": self.start}
        for number in range(self.start, self.size or 10**9):
            self.state["next"] = number + 1
            yield sample(number, self.noise)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.start = state["next"]


class Slipping(Seeking):
    """Its state is exact only at first."""

    def load_state_dict(self, state):
        self.start = state["next"] + (state["next"] > 20)


class Unrepeatable(Plain):
    def numbers(self):
        return random.SystemRandom().sample(range(self.size), self.size)


class Edited(Plain):
    """Once there is a file named `edited`, sample `at` is another."""

    def __init__(self, at, **rest):
        super().__init__(**rest)
        self.at = at

    def numbers(self):
        return (n + 3 * (n == self.at and os.path.exists("edited")) for n in super().numbers())


class ByRank(Plain):
    """From sample `start` on, each rank has its own."""

    def numbers(self):
        return itertools.chain(range(self.start), itertools.count(self.start + dist.get_rank(), dist.get_world_size()))


class Once(Plain):
    def __init__(self, **rest):
        super().__init__(**rest)
        self.generator = super().__iter__()

    def __iter__(self):
        yield from self.generator


class Hanging(Plain):
    def numbers(self):
        return (time.sleep(60) if number == 40 else number for number in super().numbers())


class Poisoned(Plain):
    def __iter__(self):
        return ((x * torch.nan if n == 30 else x, y) for n, (x, y) in enumerate(super().__iter__()))
