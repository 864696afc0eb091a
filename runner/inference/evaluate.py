"""Scoring a stored run's model, and keeping the result."""

import json
import logging
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from runner.assembly.blueprint import Part, read_blueprint
from runner.assembly.data.splits import chosen_fold, set_names
from runner.assembly.experiment import make_dataset
from runner.assembly.metrics import metrics_for
from runner.assembly.placing import pass_size, place
from runner.assembly.trainer import build_validator
from runner.assembly.trials.language import try_language_model
from runner.config.python_objects import GIVEN
from runner.config.secrets import masked_words
from runner.config.spec import RunSpec
from runner.config.tree import flatten
from runner.data.digests import digest
from runner.engine.validation.named_sets import NamedSets
from runner.engine.validation.validator import as_lists
from runner.errors import ConfigError, RunError, first_line
from runner.inference.load import Stored, opened
from runner.inference.scored_data import ScoredData, Split, described
from runner.inference.training_data import training_data
from runner.protocols import Dataset
from runner.stats.named_arrays import Axes
from runner.store.evidence import EVIDENCE_FILE, EvidenceRecord, Summary
from runner.store.run_dir import RunDir, timestamp
from runner.system.files import finite, write_json
from runner.tasks.task_module import TaskModule

if TYPE_CHECKING:
    from runner.inference.samples.gathering import Gathering

log = logging.getLogger(__name__)
RESULTS_FILE = "evaluations.jsonl"


@dataclass
class Evaluation:
    metrics: dict[str, float]
    samples: int
    step: int  # of the weights
    data: dict[str, Any]  # what it was measured on
    arrays: dict[str, Any] = field(default_factory=dict)  # the metrics that are vectors or matrices
    array_classes: dict[str, Axes] = field(default_factory=dict)  # the classes of their "rows" and "columns"

    @property
    def subject(self) -> str:
        if folds := self.data.get("folds"):
            return f"each of {len(folds)} folds with the run that held it out"
        part = "all" if self.data["part"] == "all" else f"the {self.data['part']} split"
        return f"{part} of {self.data['path'] or 'the data'}"


def score(
    stored: Stored, data: Dataset | Path | None = None, split: Split = "val", gathering: "Gathering | None" = None
) -> Evaluation:
    """Score a data set, the files at a path, or the run's own `split`. `gathering` gets the samples' scores."""
    if split not in get_args(Split):
        raise ConfigError(f'split: {split!r} is not a split to score. Give "train", "val" or "test".')
    if split == "train" and data is not None:
        raise ConfigError(
            "--split train scores the run's own training data, and other data is scored whole. Leave one out."
        )
    if isinstance(data, Path) and not (data := data.expanduser().absolute()).exists():
        raise ConfigError(f"--data: {data} does not exist.")
    record = RunDir(stored.directory).read()
    with opened(stored, ("train",) if split == "train" else ()) as (components, group):
        if gathering and gathering.file:
            named = [*flatten(components.config["data"]).values(), *flatten(record["config"]["data"]).values(), data]
            _refuse_to_overwrite(gathering.file, named)
        names = set_names(components.blueprint) if split == "val" else []
        about: dict[str, Any]
        if split == "train":
            dataset, about = training_data(components, record)
        elif data is None or isinstance(data, Path):
            trained = read_blueprint(RunSpec.from_record(stored.directory, record).config, stored.objects)
            # Other data is read as the first set is, and takes no set's name.
            keys = [f"val.{name}" for name in names[: 1 if data else None]] or [split]
            chosen = [ScoredData(components, trained, record, key).choose(data) for key in keys]
            dataset, about = chosen[0]
            if names and data is None:
                components.val_sets = {name: found for name, (found, _) in zip(names, chosen, strict=True)}
        else:
            part = Part("dataset", {GIVEN: "dataset"}, {"dataset": data})
            dataset, about = make_dataset(part, components.facts, model=components.model), {}
        components.val = components.test = dataset
        probe = place(components, group)
        components.bound_task.metrics = metrics_for(components, dataset)
        # One rank's share of the batch is what is known to fit on a device.
        size = pass_size(components, record.get("world_size", 1))
        try_language_model(probe, components.bound_task, size)
        validator = build_validator(components, TaskModule(components.model, components.bound_task), group, size, split)
        try:
            if isinstance(validator, NamedSets):
                about = _of_sets(names, chosen, [each.samples for each in validator.validators])
            run = components.bound_task.run
            assert run
            fold = chosen_fold(components.config) if split == "val" and about.get("same_as_in_training") else None
            monitored = monitor["metric"] if (monitor := record.get("monitor")) else None
            metrics = gathering.score(components, validator, monitored, fold and fold[1]) if gathering else validator()
            arrays = as_lists(validator.arrays), validator.array_classes
            return Evaluation(metrics, validator.samples, run.step, about, *arrays)
        finally:
            validator.loader.close()


def _refuse_to_overwrite(file: Path, named: Sequence[object]) -> None:
    paths = [os.path.expanduser(value) for value in named if isinstance(value, str | Path)]
    if file.exists() and any(os.path.exists(path) and file.samefile(path) for path in paths):
        raise ConfigError(f"--samples: {file} is the run's own data, or the data to score. Choose another name.")


def score_folds(runs: Sequence[Stored], gathering: "Gathering") -> Evaluation:
    """Score each run's own fold. The metrics are the means over the folds, as in `runner compare`."""
    found = []
    for run in runs:
        found.append(score(run, gathering=gathering))
        if not found[-1].data["same_as_in_training"]:
            raise ConfigError(
                f"The data is not what {run.directory} has held out. Restore it, or score that run alone."
            )
    metrics = {name: statistics.fmean(each.metrics.get(name, math.nan) for each in found) for name in found[0].metrics}
    about = found[0].data | {
        "fingerprint": digest([each.data["fingerprint"] for each in found]),
        "folds": [run.directory for run in runs],
    }
    return Evaluation(metrics, sum(each.samples for each in found), found[0].step, about)


def _of_sets(names: list[str], chosen: list[tuple[Dataset, dict[str, Any]]], sizes: list[int]) -> dict[str, Any]:
    sets = {name: said | {"samples": size} for name, (_, said), size in zip(names, chosen, sizes, strict=True)}
    same = [said["same_as_in_training"] for said in sets.values()]
    is_same = False if False in same else None if None in same else True
    return described(None, "val", is_same, digest([said["fingerprint"] for said in sets.values()])) | {"sets": sets}


def save(stored: Stored, evaluation: Evaluation, summaries: Sequence[Summary] = ()) -> None:
    """Add a line to the run's results. Appending, unlike run.json, is safe while the run trains."""
    path = RunDir(stored.directory).path / RESULTS_FILE
    weights = "best" if stored.best else "last"
    entry: dict[str, object] = {
        "time": timestamp(),
        "weights": weights,
        "step": evaluation.step,
        "code": stored.code or "current",
        "overrides": masked_words(stored.overrides, {}),
        "data": evaluation.data,
        "samples": evaluation.samples,
        "metrics": finite(evaluation.metrics),
    } | ({"arrays": evaluation.arrays} if evaluation.arrays else {})
    entry |= {"array_classes": evaluation.array_classes} if evaluation.array_classes else {}
    entry |= {"intervals": [each["interval"] for each in summaries if each["interval"]]}
    steps = "" if "folds" in evaluation.data else f", after {evaluation.step:,} steps"
    scored = f"{evaluation.samples:,} samples, {evaluation.subject}, with the {weights} weights{steps}."
    evidence: EvidenceRecord = {"scored": scored, "sets": list(summaries)}
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
        write_json(path.with_name(EVIDENCE_FILE), evidence)
    except OSError as error:
        log.warning(f"The result is not saved: cannot write {path}: {error.strerror}.")
    except RunError as error:
        log.warning(f"The evidence for the report is not saved. {first_line(error)}")
