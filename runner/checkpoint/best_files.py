"""Keeping `best.pt` and `run.json` in agreement, also when a run goes back to an earlier checkpoint.

An earlier best checkpoint is kept as `best_<step>.pt` for as long as a resume could return to it.
"""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from runner.checkpoint.files import step_of
from runner.checkpoint.shards.folders import SHARDS, Index, folder_of, index_of, sync_folder
from runner.errors import ConfigError
from runner.store.run_dir import RunDir
from runner.system.files import atomic, link_or_copy


def drop_unneeded(run: RunDir, best_step: int | None, without_best: Collection[int] = ()) -> None:
    """`without_best` are the steps of `checkpoint.spread`. An earlier best for each would double their number."""
    beaten, numbered = _beaten(run), {step for step, _ in run.checkpoint_files()}
    current = sorted(step for step in beaten if best_step and step < best_step)
    needed = {
        step
        for step, until in pairwise([*current, best_step or 0])
        if step not in numbered and any(step < other < until for other in numbered.difference(without_best))
    }
    for step in beaten.keys() - needed:
        beaten[step].unlink(missing_ok=True)


def file_of(run: RunDir, step: int) -> Path | None:
    """A checkpoint of the run that holds its weights after `step` updates."""
    numbered = [path for own, path in run.checkpoint_files() if own == step]
    candidates = (run.best, _beaten(run).get(step), *numbered)
    return next((path for path in candidates if path and step_of(path) == step), None)


def saved_steps(run: RunDir) -> dict[int, Path]:
    """Every checkpoint of the run, by its step."""
    best = {} if (step := step_of(run.best)) is None else {step: run.best}
    return best | _beaten(run) | dict(run.checkpoint_files())


def reinstate(run: RunDir, source: Path | None, keep_abandoned: bool) -> None:
    """Make `source` the best.pt of `run`, or leave it none."""
    if source == run.best:
        return
    if run.best.exists() and keep_abandoned:
        duplicate(run.best, run.best.with_name("best.pt.abandoned"))
    if source:
        duplicate(source, run.best)
    else:
        run.best.unlink(missing_ok=True)


def duplicate(source: Path, target: Path) -> None:
    """Uses a hard link where possible. That is safe because a checkpoint file is never changed in place."""
    with atomic(target) as temporary:
        link_or_copy(source, temporary)


def carry_shards(folder: Path, index: Index, run: RunDir) -> None:
    """Copies the shards of another run's checkpoint into `run`, so that the other run can be deleted."""
    if not folder.exists():
        raise ConfigError(
            f"{folder} has been deleted, because its run saved newer checkpoints. Set checkpoint.keep_every to keep "
            "older ones."
        )
    target = run.checkpoints / SHARDS / folder.name
    target.mkdir(parents=True, exist_ok=True)
    for name in index["files"]:
        if not (target / name).exists():
            duplicate(folder / name, target / name)
    sync_folder(target)


def carry_best(source: Path, run: RunDir) -> None:
    """Make another run's checkpoint the best.pt of `run`."""
    duplicate(source, run.best)
    if index := index_of(run.best):
        carry_shards(folder_of(source, index), index, run)


def _beaten(run: RunDir) -> dict[int, Path]:
    files = {path.stem.removeprefix("best_"): path for path in run.checkpoints.glob("best_*.pt")}
    return {int(step): path for step, path in files.items() if step.isdecimal()}
