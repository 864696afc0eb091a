"""Rebuilding the model of a stored run, for `eval`, `predict` and `export`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch

from runner.build.experiment import Subject, build_subject
from runner.config.amend import amend, changes
from runner.config.spec import RunSpec
from runner.config.tree import under
from runner.engine.weights import run_weights
from runner.errors import ConfigError
from runner.run_dir import RunDir

_USED: tuple[str, ...] = ("data", "loader", "model", "task", "seed")
_USED += tuple(f"trainer.{key}" for key in ("device", "precision", "threads", "channels_last", "deterministic"))


def stored_spec(run: RunDir, overrides: list[str]) -> tuple[RunSpec, dict[str, Any]]:
    record = run.read()
    stored = RunSpec.from_record(str(run.path), record)
    spec = amend(stored, overrides)
    if unused := [key for key in changes(stored, spec) if not under(key, *_USED) and key not in spec.links]:
        raise ConfigError(f"{unused[0]} only matters in training. Leave it out.")
    return spec, record


@contextmanager
def restored(run: RunDir, spec: RunSpec, record: dict[str, Any], best: bool, with_val: bool) -> Iterator[Subject]:
    """The run's model with its weights, in eval mode. Inside, what users' code prints goes to stderr."""
    weights = run_weights(run, best)
    with spec.surroundings(), redirect_stdout(sys.stderr):
        subject = build_subject(spec.config, record["facts"], ("val",) if with_val else ())
        own = subject.model.state_dict()
        try:
            subject.model.load_state_dict({k: v for k, v in own.items() if not torch.is_tensor(v)} | weights)
        except RuntimeError as error:
            raise ConfigError(f"The weights of {run.path} do not fit the model.\n{error}") from error
        subject.model.eval()
        yield subject
