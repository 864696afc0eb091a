"""Datasets and a collate object that keep unseeded generators of their own."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from tests.support.parts import Blobs


def torch_generator():
    generator = torch.Generator()
    generator.seed()
    return generator


KINDS = {
    "numpy": np.random.default_rng,
    "legacy": np.random.RandomState,
    "python": random.Random,
    "torch": torch_generator,
    "philox": lambda: np.random.Generator(np.random.Philox()),
    "legacy_pcg": lambda: np.random.RandomState(np.random.PCG64()),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else float(generator.standard_normal())


class Draws:
    """A transform with two generators of each kind. Called, it gives a number from each."""

    __slots__ = ("generators",)

    def __init__(self):
        self.generators = {name: [make(), make()] for name, make in KINDS.items()}

    def __call__(self):
        return torch.tensor([draw(each) for pair in self.generators.values() for each in pair], dtype=torch.float64)


class Numbers:
    def __init__(self, size=16, draws=None):
        self.size, self.draws = size, draws or Draws()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.draws()


class Jittered(Blobs):
    def __init__(self, size, **rest):
        super().__init__(size, **rest)
        self.draws = Draws()

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + 0.1 * self.draws().sum().float(), label


class JitteredStream(IterableDataset):
    """Its state has its position, and not its generators."""

    def __init__(self, size, **_):
        self.data, self.next = Jittered(size), 0

    def __iter__(self):
        while self.next < len(self.data):
            self.next += 1
            yield self.data[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Collate:
    def __init__(self):
        self.draws = Draws()

    def __call__(self, items):
        images, labels = default_collate(items)
        return images + 0.1 * self.draws().sum().float(), labels


class Fresh(Blobs):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + np.random.default_rng().random(), label


def unseeded(image):
    shift = int(np.random.default_rng().integers(100))
    return image.point(lambda value: (value + shift) % 256)


class Lazy(Blobs):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng()
        image, label = super().__getitem__(index)
        return image + self.generator.random(), label
