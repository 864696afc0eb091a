"""The runs of a sweep's best setting, for the commands that take a sweep in place of a run."""

import logging
from pathlib import Path

from runner.errors import ConfigError
from runner.report.leaderboard import Leaderboard, Row, text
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
    if len(board.rows) > 1:
        setting = " ".join(f"{key}={text(value)}" for key, value in winner.config.items())
        log.info(f"The best of {len(board.rows)} settings by {board.title} is {setting}.")
    return winner
