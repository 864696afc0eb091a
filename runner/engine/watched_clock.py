"""Noticing that users' code has asked for the run's length, since its steps may then depend on that."""

from pathlib import Path

from runner.config.clock import Clock


def watched(clock: Clock, mark: Path) -> Clock:
    """The same clock, which makes the file `mark` when its length is read. The engine uses `run.engine_clock`."""
    names = {"total_steps", "epochs", "__dict__"} | ({"steps_per_epoch"} if clock.epochs == 1 else set())

    def read(self: Clock, name: str) -> object:
        if name in names:
            names.clear()
            mark.touch()
        return object.__getattribute__(self, name)

    kind = type(type(clock).__name__, (type(clock),), {"__getattribute__": read})
    return kind(clock.total_steps, clock.steps_per_epoch)
