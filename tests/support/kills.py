"""Killing a run at random moments until it has finished."""

import contextlib
import itertools
import signal
import time

from tests.support.processes import Command, alive, pids_of, wait_for
from tests.support.runs import EVERYTHING, TINY, callback


def config(ranks, epochs):
    extras = ["loader.num_workers=1", "checkpoint.every_steps=3", callback("Census"), callback("Pace", seconds=0.01)]
    return [*TINY, *EVERYTHING, *extras, f"launcher.nproc={ranks}", f"trainer.epochs={epochs}"]


def run_with_kills(arguments, directory, ranks, rng, most):
    """Return how many times the run was killed."""
    for kills in itertools.count():
        started = len(pids_of(directory))
        command = Command("resume", directory) if kills else Command(*arguments, f"hydra.run.dir={directory}")
        try:
            # From the moment that training begins, so that kills land in steps, validations and saves.
            wait_for(lambda: len(pids_of(directory)) >= started + ranks or not command.process.is_alive())  # noqa: B023
            if kills < most:
                time.sleep(rng.uniform(0, 0.6))
                with contextlib.suppress(ProcessLookupError):
                    command.signal(signal.SIGKILL, group=rng.random() < 0.5)
            if command.wait() != -signal.SIGKILL:
                command.wait(expect=0)
                return kills
            wait_for(lambda: not alive(pids_of(directory)))
        finally:
            command.end()
