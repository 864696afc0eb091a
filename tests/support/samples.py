"""Small folders and tables, the configs that train on them, and components for tests of data."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from runner import Output
from tests.support.parts import Blobs

QUICK = ["trainer.epochs=3", "loader.batch_size=4", "loader.num_workers=0", "trainer.threads=1", "logger=none"]
FOLDER = [*QUICK, "data=image_folder", "data.root=photos", "data.size=4"]
TABLE = [*QUICK, "data=csv", "task=regression", "data.path=rows.csv", "data.target=y", "optimizer.lr=0.01"]


def write_folder(root, each=10, seed=0):
    """Bitmaps, so that all files have one size and the classes have the same file names."""
    rng = np.random.default_rng(seed)
    for name, level in (("dark", 0), ("light", 150)):
        Path(root, name).mkdir(parents=True)
        for index in range(each):
            pixels = rng.integers(level, level + 100, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{index}.bmp"))


def write_patients(root, patients=80, each=4, side=8):
    """Each patient has similar images and a label at random, so nothing can be learnt of a new patient."""
    rng, lines = np.random.default_rng(0), ["file,patient,diagnosis"]
    Path(root).mkdir(parents=True)
    for patient, label in enumerate(rng.permutation(patients) % 2):
        base = rng.integers(10, 246, size=(side, side, 3))
        for index in range(each):
            pixels = (base + rng.integers(-10, 10, size=base.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(Path(root, f"{patient}_{index}.bmp"))
            lines.append(f"{patient}_{index}.bmp,p{patient},{('ill', 'well')[label]}")
    Path(root, "labels.csv").write_text("\n".join(lines) + "\n")


def write_table(path, rows=20, scale=1, seed=0):
    values = np.random.default_rng(seed).normal(size=rows).round(3)
    Path(path).write_text("x,y\n" + "".join(f"{x},{2 * x * scale:.3f}\n" for x in values))


class FromFile(Blobs):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + float(Path("shift.txt").read_text()), label


class OwnGenerators(Blobs):
    def __init__(self, size, seed):
        super().__init__(size)
        self.draws = [torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)]

    def __getitem__(self, index):
        first, second, third = self.draws
        noise = torch.rand((), generator=first) + second.random() + third.random() + torch.rand(())
        return self.images[index] + noise, self.labels[index], np.random.default_rng().random()


class Counting:
    """A task whose metric is the number of steps that it has trained."""

    steps = 0

    def __call__(self, model, batch):
        self.steps += model.training
        return Output({"loss": F.cross_entropy(model(batch[0]), batch[1])}, {"steps": float(self.steps)})

    def predict(self, model, inputs):
        return [{"steps": self.steps}] * len(inputs)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
