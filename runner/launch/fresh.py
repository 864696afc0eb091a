"""Ranks for a user's script or notebook, started from an interpreter of their own.

A fork after torch has worked can hang, and a spawn would run the user's script again.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, TextIO

import cloudpickle

from runner.config.python_objects import argument_for
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.launch.outcome import Outcome
from runner.launch.signals import StopSignals
from runner.system.processes import allow_fork, describe_exit, die_with_parent, stop_signals_held
from runner.system.streams import outlasting_reader

_MAIN = "from runner.launch.fresh import serve; serve()"


class Pickled(Mapping[str, object]):
    """Objects that each rank unpickles on first use, so that the process which forks the ranks does no torch work."""

    def __init__(self, objects: Mapping[str, object], path: Path) -> None:
        self.names, self.path = list(objects), path
        try:
            with path.open("wb") as file:
                cloudpickle.dump(dict(objects), file)  # In one go, so that what they share stays shared.
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            key = next((key for key, value in objects.items() if not _pickles(value)), self.names[0])
            raise ConfigError(
                f"{argument_for(key)}= cannot be sent to the other ranks: {error}.\n"
                "Have it open files and connections when it is first used, or set launcher.nproc=1."
            ) from error

    @cached_property
    def _objects(self) -> dict[str, object]:
        with self.path.open("rb") as file:
            return pickle.load(file)

    def __getitem__(self, key: str) -> object:
        return self._objects[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def launch_afresh(spec: RunSpec) -> Outcome:
    with outlasting_reader(), tempfile.TemporaryDirectory(prefix="runner-") as scratch, StopSignals(guest=True) as stop:
        folder = Path(scratch)
        (folder / "spec").write_bytes(pickle.dumps(replace(spec, objects=Pickled(spec.objects, folder / "objects"))))
        # A notebook shows only what is written to its own `sys.stdout`.
        pipe = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
        sys.stdout.flush()
        with stop_signals_held():
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, scratch, str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                text=True,
                errors="replace",
            )
        streams = ((process.stdout, sys.stdout), (process.stderr, sys.stderr)) if pipe else ()
        relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in streams]
        try:
            for relay in relays:
                relay.start()
            while process.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
                if stop.number:
                    process.send_signal(stop.number)
        finally:
            process.kill()
            process.wait()
        for relay in relays:
            relay.join(5)
        if (folder / "outcome").exists():
            return Outcome(**json.loads((folder / "outcome").read_text()))
        message = f"The launcher {describe_exit(process.wait())}."
        return Outcome(128 + stop.number if stop.number else 1, message=message)


def serve() -> None:
    """The main function of the interpreter that `launch_afresh` starts."""
    from runner.launch.start import launch

    folder = Path(sys.argv[1])
    die_with_parent(int(sys.argv[2]))
    allow_fork()
    with outlasting_reader():
        outcome = launch(pickle.loads((folder / "spec").read_bytes()), supervised=True)
    (folder / "outcome").write_text(json.dumps(vars(outcome)))


def _relay(lines: IO[str], stream: TextIO) -> None:
    with lines:
        for line in lines:
            stream.write(line)
            stream.flush()


def _pickles(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError, RuntimeError):
        return False
    return True
