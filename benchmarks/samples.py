"""`eval --samples`: how well `suspect` finds wrong labels, and what a million rows cost."""

import io
import statistics
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from benchmarks.streams import measured
from runner.cli import main
from runner.data.images.fashion_mnist import CLASSES, FashionMNIST

_IMAGES, _FLIPPED, _FOLDS = 10_000, 0.05, 5
_QUIET = "logger=none", "trainer.device=cpu", "model=mlp", "~data.train", "~data.val"


class Flipped(TensorDataset):
    """The first images of Fashion-MNIST. Some have another label, drawn evenly from the nine wrong ones."""

    classes = CLASSES

    def __init__(self, draw: int) -> None:
        images, labels = (tensor[:_IMAGES].clone() for tensor in FashionMNIST("train").tensors)
        generator, self.is_flipped = np.random.default_rng(draw), np.zeros(_IMAGES, bool)
        self.is_flipped[generator.choice(_IMAGES, round(_FLIPPED * _IMAGES), replace=False)] = True
        super().__init__(images, (labels + torch.from_numpy(self.is_flipped * generator.integers(1, 10, _IMAGES))) % 10)


class Points(TensorDataset):
    """Ten classes, and an origin like a table's."""

    def __init__(self, size: int) -> None:
        points = torch.randn(size, 16, generator=torch.Generator().manual_seed(size))
        super().__init__(points, points[:, :10].argmax(1))

    def origin(self, index: int) -> dict[str, object]:
        return {"input": "points.csv", "row": index + 2}


def suspects(repeats: int) -> None:
    """Each round flips other labels."""
    import polars as pl
    from cleanlab.filter import find_label_issues

    print("| Draw | Method | Marked | Precision | Recall | F1 |\n|---|---|---|---|---|---|")
    for draw in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            data = f"+data.train={{_target_:{__name__}.Flipped,draw:{draw}}}", f"data.folds={_FOLDS}"
            sweep = f"data.fold=range({_FOLDS})", "sweep.parallel=1", f"hydra.sweep.dir={folder}/sweep"
            _run("--multirun", *_QUIET, *data, "trainer.epochs=5", *sweep)
            _run("eval", f"{folder}/sweep", "--samples", f"{folder}/rows.parquet")
            rows = pl.read_parquet(f"{folder}/rows.parquet").sort("index")
        dataset, probabilities = Flipped(draw), rows.select(f"p_{name}" for name in CLASSES).to_numpy()
        theirs = find_label_issues(dataset.tensors[1].numpy(), probabilities.astype(float), n_jobs=1)
        for name, marked in (("runner", rows["suspect"].to_numpy()), ("cleanlab", theirs)):
            hits, count, flipped = (marked & dataset.is_flipped).sum(), marked.sum(), dataset.is_flipped.sum()
            scores = f"{hits / count:.3f} | {hits / flipped:.3f} | {2 * hits / (count + flipped):.3f}"
            print(f"| {draw} | {name} | {count} | {scores} |", flush=True)


def rows(repeats: int) -> None:
    """Whole commands, in turn. The memory is the peak over that of a plain `eval`, which holds the dataset too."""
    print("| Rows | File | Seconds | Over plain `eval` | MiB more |\n|---|---|---|---|---|")
    for size, files in ((100_000, ["rows.csv"]), (1_000_000, ["rows.csv", "rows.parquet", "rows.jsonl"])):
        with tempfile.TemporaryDirectory() as folder:
            data = [f"+data.{split}={{_target_:{__name__}.Points,size:1000}}" for split in ("train", "val")]
            _run(*_QUIET, *data, "loader.batch_size=128", "trainer.epochs=1", f"hydra.run.dir={folder}/run")
            plain = "eval", f"{folder}/run", f"data.val.size={size}"
            commands = {"none": plain} | {file: (*plain, "--samples", f"{folder}/{file}") for file in files}
            turns = [
                {name: measured(Path(folder), *command) for name, command in commands.items()} for _ in range(repeats)
            ]
        medians = {name: [statistics.median(turn[name][at] for turn in turns) for at in (0, 1)] for name in commands}
        for name, (seconds, peak) in medians.items():
            over = f"{seconds / medians['none'][0]:.2f} | {peak - medians['none'][1]:.0f}"
            print(f"| {size:,} | {Path(name).suffix or name} | {seconds:.1f} | {over} |", flush=True)


def _run(*arguments: str) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
        if main(list(arguments)):
            raise RuntimeError(said.getvalue())
