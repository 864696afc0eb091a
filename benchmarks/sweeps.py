"""What pruning and sharing save, in steps and in seconds. Two jobs of one thread run at a time."""

import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

from runner.config.tree import select

_MACHINE = ["trainer.threads=1", "trainer.device=cpu", "logger=none", "log.period=100"]
_STEPS, _PERIOD = 1800, 200
_RECIPE = [*_MACHINE, "data=fashion_mnist", "model.hidden=[64]", "loader.batch_size=64"]
_RECIPE += [f"trainer.max_steps={_STEPS}", f"trainer.val_every_steps={_PERIOD}"]
_GRID = {"optimizer.lr": (0.003, 0.02, 0.1), "optimizer.weight_decay": (0, 0.001, 0.01), "model.dropout": (0, 0.2, 0.5)}
_WSD = [*_MACHINE, "lr_policy=wsd", "lr_policy.warmup_steps=100", "lr_policy.cooldown_share=0.1"]
_WSD += ["trainer.val_every_steps=500", "checkpoint.every_steps=500"]


def pruning(repeats: int) -> None:
    """Each seed is a sweep of its own. Then they are the repeats of one sweep, whose winner has the best mean."""
    seeds = [str(seed) for seed in range(min(repeats, 3))]
    ways = [*product(seeds, ("full grid", "halving", "Optuna's Hyperband"))]
    ways += product([",".join(seeds)], ("full grid", "halving")) if len(seeds) > 1 else []
    _race(ways)


def halving(_: int) -> None:
    """The first two rows of `pruning`."""
    grid, pruned = _race([("0", "full grid"), ("0", "halving")])
    print(f"\nHalving takes {pruned / grid:.2f} of the grid's time.")


def _race(ways: list[tuple[str, str]]) -> list[float]:
    """Print a row for each seed and method, and return their seconds."""
    print("| seed | | steps | seconds | the winner's accuracy |\n|---|---|---|---|---|")
    grid, times = [f"{key}={','.join(map(str, values))}" for key, values in _GRID.items()], []
    for seed, name in ways:
        with tempfile.TemporaryDirectory() as scratch:
            folder, began = Path(scratch, "sweep"), time.perf_counter()
            if name.startswith("Optuna"):
                _hyperband(folder, int(seed))
            else:
                _sweep(folder, *_RECIPE, *grid, f"seed={seed}", *(["sweep.prune=halving"] if name == "halving" else []))
            seconds, steps = time.perf_counter() - began, sum(record["step"] for record in _records(folder))
            print(f"| {seed} | {name} | {steps:,} | {seconds:.0f} | {_best_mean(folder):.4f} |", flush=True)
            times.append(seconds)
    return times


def sharing(_: int) -> None:
    grid = [*_WSD, "trainer.max_steps=1000,2000,3000,4000,5000"]
    with tempfile.TemporaryDirectory() as scratch:
        apart, shared, killed = (Path(scratch, name) for name in ("apart", "shared", "killed"))
        for folder, extra in ((apart, []), (shared, ["sweep.share=true"])):
            began = time.perf_counter()
            _sweep(folder, *grid, *extra)
            steps = sum(record["step"] - record.get("shared", {"step": 0})["step"] for record in _records(folder))
            print(f"{folder.name}: {steps:,} steps in {time.perf_counter() - began:.1f} s")
        process = subprocess.Popen(_command(killed, *grid, "sweep.share=true"), stdout=subprocess.DEVNULL)
        while not (killed / "1").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
        process.wait()
        subprocess.run([sys.executable, "-m", "runner", "resume", str(killed)], check=True, capture_output=True)
        for folder in (shared, killed):
            files = [[(top / f"{job}/model.safetensors").read_bytes() for job in range(5)] for top in (folder, apart)]
            print(f"{folder.name}: {sum(map(bytes.__eq__, *files))} of 5 jobs have the weights of their run alone")


def _command(folder: Path, *overrides: str) -> list[str]:
    return [sys.executable, "-m", "runner", "-m", *overrides, "sweep.parallel=2", f"hydra.sweep.dir={folder}"]


def _sweep(folder: Path, *overrides: str) -> None:
    subprocess.run(_command(folder, *overrides), check=True, capture_output=True)


def _records(folder: Path) -> list[dict]:
    return [json.loads(path.read_text()) for path in folder.glob("*/run.json")]


def _best_mean(folder: Path) -> float:
    scores: dict[tuple[float, ...], list[float]] = {}
    for record in _records(folder):
        if record["step"] == _STEPS:
            setting = tuple(select(record["config"], key) for key in _GRID)
            scores.setdefault(setting, []).append(record["metrics"]["val/accuracy"])
    return max(map(statistics.fmean, scores.values()))


def _hyperband(folder: Path, seed: int) -> None:
    """The same settings in random order, trained by runner's Python API in two processes that stay."""
    folder.mkdir()
    study, settings = _study(folder), list(product(*_GRID.values()))
    for values in random.Random(seed).sample(settings, len(settings)):
        study.enqueue_trial(dict(zip(_GRID, values, strict=True)))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_trial, [folder] * len(settings), [seed] * len(settings)))


def _study(folder: Path):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(folder / "study.log"))),
        pruner=optuna.pruners.HyperbandPruner(_PERIOD, _STEPS, 3),
        study_name="hyperband",
        direction="maximize",
        load_if_exists=True,
    )


def _trial(folder: Path, seed: int) -> None:
    import optuna

    import runner

    study = _study(folder)
    trial = study.ask()

    class Report:
        def after_validation(self, run) -> None:
            trial.report(run.metrics["val/accuracy"], run.step)
            if run.step < _STEPS and trial.should_prune():
                run.stop("pruned")

    setting = [f"{key}={trial.suggest_categorical(key, values)}" for key, values in _GRID.items()]
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        directory = folder / str(trial.number)
        result = runner.train(*_RECIPE, *setting, f"seed={seed}", callbacks={"report": Report()}, directory=directory)
    if json.loads((directory / "run.json").read_text())["step"] < _STEPS:
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    else:
        study.tell(trial, result.metrics["val/accuracy"])
