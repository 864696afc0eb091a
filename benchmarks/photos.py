"""A folder of large photos: reading it, fine-tuning on it, and what reduced decoding does to the accuracy."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import contenders
from benchmarks.loops import COMPILED, EAGER
from benchmarks.race import race
from benchmarks.workload import Batch, Workload, now
from runner.data.images.fashion_mnist import FashionMNIST
from runner.data.images.folder import ImageFolder
from runner.data.images.preprocessing import Preprocessing
from runner.loader.augment import Augment
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.processes import cores

_CLASSES, _AREA = 4, 0.6
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class Photos(Workload):
    """ResNet-18 with the augmentation of `experiment=finetune`, and all of its layers training."""

    root: str
    size: int = 224

    @property
    def workers(self) -> int:
        return 0 if self.device == "cpu" else min(8, cores() - 1)

    def model(self) -> nn.Module:
        import timm

        torch.manual_seed(0)
        return timm.create_model("resnet18", num_classes=_CLASSES)

    def data(self, split: str = "train") -> Dataset[Any]:
        from torchvision import datasets
        from torchvision import transforms as T

        cubic = T.InterpolationMode.BICUBIC
        steps = [T.RandomResizedCrop(self.size, (_AREA, 1), interpolation=cubic), T.RandomHorizontalFlip()]
        steps = steps if split == "train" else [T.Resize(self.size, cubic), T.CenterCrop(self.size)]
        return datasets.ImageFolder(f"{self.root}/{split}", T.Compose([*steps, T.ToTensor(), T.Normalize(_MEAN, _STD)]))

    def optimizer(self, model: nn.Module, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01, **options)

    def loader(self) -> DataLoader[Any]:
        options = {"num_workers": self.workers, "persistent_workers": self.workers > 0, "drop_last": True}
        return DataLoader(self.data(), self.batch, shuffle=True, pin_memory=self.device == "cuda", **options)

    def timm_loader(self) -> Iterable[Batch]:
        from timm.data import ImageDataset, create_loader

        return create_loader(
            ImageDataset(f"{self.root}/train"),
            (3, self.size, self.size),
            self.batch,
            is_training=True,
            scale=(_AREA, 1),
            color_jitter=0,
            interpolation="bicubic",
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            device=torch.device(self.device),
        )

    def runner_loader(self) -> Iterator[Iterable[object]]:
        """Each epoch's batches, after the checks and the fingerprint that a run makes."""
        data = ImageFolder(self.root, "train", size=self.size, min_crop_area=_AREA, reduce_jpegs=True)
        data.use_preprocessing(Preprocessing(self.size, 0.95, "bicubic", _MEAN, _STD))
        data.content_digests()
        order = Order(len(data), self.batch, drop_last=True)
        loader = MultiEpoch(Source(data, order, augment=Augment(flip=True)), torch.device(self.device), self.workers)
        try:
            for first in range(0, sys.maxsize, order.steps_per_epoch):
                yield loader.batches(first, first + order.steps_per_epoch)
        finally:
            loader.close()

    def batches(self, device: torch.device, rank: int) -> Iterator[Batch]:
        for batch in chain.from_iterable(repeat(self.loader())):
            yield [tensor.to(device, non_blocking=True) for tensor in batch]

    def recipe(self) -> list[str]:
        model = ["model=timm", "model.name=resnet18", "model.pretrained=false"]
        data = [f"data.root={self.root}", f"data.size={self.size}", f"data.min_crop_area={_AREA}"]
        optimizer = ["optimizer=adamw", "optimizer.lr=1e-3", "optimizer.weight_decay=0.01"]
        return [*model, "data=image_folder", *data, "data.augment.flip=true", *optimizer]


def tuned_with_timm(work: Any) -> contenders.Result:
    return contenders.tuned_loop(work, chain.from_iterable(repeat(work.timm_loader())))


def runner(work: Workload, *overrides: str) -> contenders.Result:
    with _empty_cache():
        return contenders.runner(work, *overrides)


def runner_compiled(work: Workload) -> contenders.Result:
    return runner(work, "trainer.compile=true")


ENTRANTS = EAGER | {"runner": runner, "tuned loop, timm's loader": tuned_with_timm}


@contextmanager
def made_up_photos(train: int, val: int, size: tuple[int, int] = (1800, 1200), garments: bool = False) -> Iterator[str]:
    """JPEGs of quality 90, with noise of equal strength in every octave, as a natural scene has.

    It lies over a tint for each class, or over Fashion-MNIST's T-shirts, pullovers, coats and shirts.
    """
    random, textures = np.random.default_rng(0), []
    for _ in range(4):
        octaves = (random.normal(0, 9, (size[1] >> n, size[0] >> n)).astype(np.float32) for n in range(1, 7))
        textures.append(sum(np.asarray(Image.fromarray(each).resize(size, Image.BICUBIC)) for each in octaves))
    images, labels = FashionMNIST("train").tensors if garments else (None, None)
    with tempfile.TemporaryDirectory() as root:
        for number in range(train + val):
            label, folder = number % _CLASSES, "train" if number < train else "val"
            ground = np.full(size[::-1], 64.0 + 40 * label, np.float32)
            if garments:
                image = images[labels == 2 * label][number // _CLASSES, 0].numpy()
                image = 30 + 190 * (image - image.min()) / np.ptp(image)
                ground = np.asarray(Image.fromarray(image).resize(size, Image.BICUBIC))
            grey = ground + np.roll(textures[random.integers(4)], random.integers(size[1], size=2), (0, 1))
            colours = np.dstack([grey + 0.3 * textures[index] for index in random.permutation(4)[:3]])
            (path := Path(root, folder, str(label), f"{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(colours.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        yield root


def photos(repeats: int, device: str = "cpu") -> None:
    count = 96 if device == "cpu" else 1024
    with made_up_photos(count, 4) as root:
        reading(Photos("photos", 0, 0, device=device, batch=16, root=root), min(repeats, 7))


def reading(work: Photos, repeats: int) -> None:
    torch.set_num_threads(1)
    files = list(Path(work.root).glob("train/*/*.jpg"))
    loaders = {
        "torchvision": lambda: repeat(work.loader()),
        "timm": lambda: repeat(work.timm_loader()),
        "runner": work.runner_loader,
    }
    times: dict[str, list[list[float]]] = {name: [] for name in loaders}
    for _ in range(repeats + 1):  # The first round pays for the imports.
        for name, epochs in loaders.items():
            with _empty_cache():
                marks, each = [now()], epochs()
                for _ in range(2):
                    sum(1 for _ in next(each))
                    marks.append(now())
            times[name].append(np.diff(marks).tolist())
    print(f"{len(files)} photos of {statistics.fmean(file.stat().st_size for file in files) / 1000:.0f} kB\n")
    print("| ms a photo | first epoch | to torchvision | later epochs | to torchvision |\n|---|---|---|---|---|")
    for name, found in times.items():
        seconds = np.median(found[1:], axis=0) * 1000 / len(files)
        ratios = np.median(np.divide(times["torchvision"], found)[1:], axis=0)
        print(f"| {name} | {seconds[0]:.1f} | {ratios[0]:.2f} | {seconds[1]:.1f} | {ratios[1]:.2f} |", flush=True)


def finetune(repeats: int, device: str = "cpu") -> None:
    """The first epoch is the warm-up."""
    count, batch = (24, 8) if device == "cpu" else (1024, 64)
    with made_up_photos(count, 4) as root:
        epoch = count // batch
        work = Photos("photos", 4 * epoch, epoch, device=device, batch=batch, bf16=device == "cuda", root=root)
        compiled = COMPILED | {"runner, compiled": runner_compiled}
        race(work, ENTRANTS | compiled | {"Lightning": contenders.lightning}, min(repeats, 3))


def reduction(repeats: int, device: str = "cpu") -> None:
    """`experiment=finetune`, with its pretrained ResNet-18 and its 80 steps. Both ways run at once."""
    print("| seed | decoded whole | reduced |\n|---|---|---|")
    with made_up_photos(160, 400, garments=True) as root, _empty_cache():
        recipe = ["experiment=finetune", f"data.root={root}", "trainer.val_every_steps=80", "data.cache=true"]
        recipe += ["trainer.threads=1", f"trainer.device={device}", "launcher.nproc=1", "logger=none"]
        for seed in range(min(repeats, 3)):
            runs = {way: f"{root}/.run-{seed}-{way}" for way in ("false", "true")}
            command = [sys.executable, "-m", "runner", *recipe, f"seed={seed}"]
            own = ([f"data.reduce_jpegs={way}", f"hydra.run.dir={run}"] for way, run in runs.items())
            processes = [subprocess.Popen(command + each, stdout=subprocess.DEVNULL) for each in own]
            if {process.wait() for process in processes} != {0}:
                raise RuntimeError("A run failed.")
            scores = [json.loads(Path(run, "run.json").read_text())["metrics"]["val/accuracy"] for run in runs.values()]
            print(f"| {seed} | {scores[0]:.3f} | {scores[1]:.3f} |", flush=True)


@contextmanager
def _empty_cache() -> Iterator[None]:
    from huggingface_hub.constants import HF_HOME

    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache, HF_HOME=HF_HOME):
        yield
