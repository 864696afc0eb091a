"""Hydra accepts launchers and sweepers only from this namespace, and imports all of it at every start."""

from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper

from runner.sweep.launcher import SweepLauncher
from runner.sweep.sweeper import SearchSweeper


class RunnerLauncher(SweepLauncher, Launcher):
    pass


class OptunaSweeper(SearchSweeper, Sweeper):
    pass
