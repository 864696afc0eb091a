"""Data sets and samplers as users write them."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Subset

from runner.data.images.digits import Digits


def rare_digits():
    """120 of each even digit, and 6 of each odd one."""
    digits = Digits("train")
    rows = [np.flatnonzero(digits.tensors[1] == digit)[: 6 if digit % 2 else 120] for digit in range(10)]
    return Subset(digits, np.concatenate(rows).tolist())


class Numbered:
    def __init__(self, size=40):
        self.targets = [int(index % 8 == 0) for index in range(size)]
        self.sample_weights = [index % 4 for index in range(size)]
        self.lengths = [index * 7 % size for index in range(size)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()]).float(), self.targets[index]


class Own:
    def __init__(self, dataset, kind):
        self.rows, self.kind, self.passes = list(range(len(dataset))), kind, 0
        self.generators = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]

    def __iter__(self):
        return iter(getattr(self, self.kind)())

    def in_place(self):
        random.shuffle(self.rows)
        return self.rows

    def global_torch(self):
        return torch.randperm(len(self.rows))

    def own_torch(self):
        return torch.randperm(len(self.rows), generator=self.generators[0]).tolist()

    def own_numpy(self):
        return self.generators[1].permutation(self.rows)

    def own_legacy(self):
        return self.generators[2].permutation(self.rows)

    def own_python(self):
        return self.generators[3].sample(self.rows, 30)

    def uneven(self):
        return np.split(np.random.randint(len(self.rows), size=30), [1, 8, 11, 21])

    def unseeded(self):
        return np.random.default_rng().permutation(self.rows)

    def counting(self):
        self.passes += 1
        return np.roll(np.random.permutation(self.rows), self.passes)

    def endless(self):
        return iter(int, 1)

    def outside(self):
        return [0, -1]

    def fractions(self):
        return [0.5]

    def empty_batch(self):
        return [[1], []]

    def by_rank(self):
        return np.roll(self.rows, int(os.environ["RANK"]))


class Growing:
    def __init__(self, after):
        self.after = after

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([[self.epoch, 9]] * (2 + (self.epoch >= self.after)))
