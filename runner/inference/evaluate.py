"""Scoring a stored run's model."""

from runner.build.blueprint import Part
from runner.build.experiment import make_dataset
from runner.build.trainer import build_validator, pass_size, place
from runner.engine.unit import Unit
from runner.errors import ConfigError
from runner.given import GIVEN
from runner.inference.load import Stored, opened
from runner.protocols import Dataset
from runner.run_dir import RunDir


def evaluate(stored: Stored, dataset: Dataset | None = None) -> dict[str, float]:
    """The metrics of validation, on `dataset` or else on the whole of the run's own validation set."""
    ranks = RunDir(stored.directory).read().get("world_size", 1)
    with opened(stored, ("val",) if dataset is None else ()) as (subject, group):
        if dataset is not None:
            part = Part("dataset", {GIVEN: "dataset"}, {"dataset": dataset})
            subject.val = make_dataset(part, subject.facts, model=subject.model)
        if subject.val is None:
            raise ConfigError("data.val is not set for this run. Name data that has it: data=<option>.")
        place(subject, group)
        # One rank's share of the batch is what is known to fit on a device.
        validator = build_validator(subject, Unit(subject.model, subject.bound_task), group, pass_size(subject, ranks))
        try:
            return validator()
        finally:
            validator.loader.close()
