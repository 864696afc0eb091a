"""The runs of a sweep's best setting, for the commands that take a sweep in place of a run."""

import logging
from pathlib import Path

from runner.errors import ConfigError
from runner.report.leaderboard import Leaderboard
from runner.report.rows import Row
from runner.report.runs import find_runs
from runner.store.run_dir import SWEEP_FILE

log = logging.getLogger(__name__)


def is_sweep(directory: str | Path) -> bool:
    return Path(directory, SWEEP_FILE).is_file()


def best_setting(directory: str | Path) -> Row:
    """The winner of `runner compare`. Its `counted` are the finished repeats, without copies."""
    board = Leaderboard(find_runs([directory]))
    if not (winner := board.rows[0]).counted:
        raise ConfigError(f"{directory} has no finished run with a value of {board.metric}. See runner status.")
    tied = [row for row in board.rows if row.mean == winner.mean]
    winner = next(row for run in board.runs for row in tied if run is row.runs[0])  # The first job wins a tie.
    if len(board.rows) > 1:
        setting = " ".join(f"{key}={winner.cell(key)}" for key in winner.config if not winner.lacks(key))
        log.info(f"The best of {len(board.rows)} settings by {board.title} is {setting}.")
    return winner


def fold_runs(directory: str | Path) -> list[str]:
    """A run of the best setting for each fold."""
    runs = best_setting(directory).counted
    if runs[0].fold is None:
        raise ConfigError(
            f"{directory} is no sweep over folds, so it cannot be scored out of fold. Name one of its runs, such as "
            f"{runs[0].path}, or train with --multirun data.folds=5 'data.fold=range(5)'."
        )
    folds = runs[0].record["config"]["data"]["folds"]
    by_fold = {run.fold: run.path for run in reversed(runs)}
    if missing := [str(fold) for fold in range(folds) if fold not in by_fold]:
        raise ConfigError(
            f"{directory} has no finished run of data.fold={','.join(missing)}, so those samples have no score. "
            "Finish the sweep with runner resume, or name one of its runs."
        )
    if len(runs) > folds:
        log.info(f"Each fold is scored by the first of its repeats: {len(runs) - folds} further runs are not used.")
    return [by_fold[fold] for fold in range(folds)]
