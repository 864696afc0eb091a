"""Taking the mean of the weights, and writing it as a finished run."""

import copy
import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from runner.checkpoint.files import write_checkpoint
from runner.checkpoint.weights import write_weights
from runner.config.tree import override_key, under
from runner.errors import ConfigError
from runner.inference.averaging.batch_norm import measure, stale_norms
from runner.inference.averaging.kinship import ancestors, require_kinship, splits_trained_on
from runner.inference.evaluate import score
from runner.inference.export import step_of
from runner.inference.load import Stored, opened
from runner.inference.task_state import state_beside_weights
from runner.stats.console import logging_to_console
from runner.store.provenance.copies import last_code, latest_copy
from runner.store.record import AveragedWeights, RunRecord
from runner.store.run_dir import RunDir, locked, refuse_occupied, timestamp
from runner.system.files import finite, write_text

log = logging.getLogger(__name__)
_BATCHES = 500
_OF_TRAINING = ("parent", "shared", "skipped_steps", "stop_reason")  # entries of run.json


class Mean:
    """A running mean, in at least single precision. What is the same in all weights keeps its bits."""

    def __init__(self) -> None:
        self.of: list[AveragedWeights] = []
        self.differing: set[str] = set()
        self._tensors: dict[str, Tensor] = {}
        self._types: dict[str, torch.dtype] = {}

    def add(self, state: Mapping[str, object], directory: Path, step: int) -> None:
        weights = {name: value.cpu() for name, value in state.items() if isinstance(value, Tensor)}
        self.of.append({"directory": str(directory), "step": step})
        if len(self.of) == 1:
            self._types = {name: value.dtype for name, value in weights.items()}
            for name, value in weights.items():
                wide = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else value.dtype
                self._tensors[name] = value.to(wide, copy=True)
            return
        shapes = [{name: each.shape for name, each in tensors.items()} for tensors in (self._tensors, weights)]
        if odd := sorted(name for name, _ in shapes[0].items() ^ shapes[1].items()):
            raise ConfigError(
                f"{directory} has another model than {self.of[0]['directory']}: {odd[0]} differs in shape, or is in "
                "only one. Average runs of the same model."
            )
        for name, mean in self._tensors.items():
            if not torch.equal(mean, value := weights[name].to(mean.dtype)):
                self.differing.add(name)
                if mean.is_floating_point() or mean.is_complex():  # A counter stays the first run's.
                    mean.copy_(mean.lerp(value, 1 / len(self.of)).where(mean != value, mean))

    def weights(self) -> dict[str, Tensor]:
        return {name: mean.to(self._types[name]) for name, mean in self._tensors.items()}


def write_average(
    runs: Sequence[Stored], directory: Path, last: int | None = None, batches: int | None = None
) -> RunDir:
    """The new run has the first one's config and data."""
    if batches is not None and batches < 1:
        raise ConfigError(f"--batches: {batches} is too few. Give at least 1.")
    runs = [replace(run, directory=str(RunDir(run.directory).path)) for run in runs]
    sources, made = _sources(runs, last), RunDir(directory.expanduser())
    if made.path.exists() and (not made.path.is_dir() or any(made.path.iterdir())):
        raise ConfigError(f"{made.path} exists, and is not an empty directory. Choose another for the average.")
    if any(RunDir(folder).exists() for folder in made.path.resolve().parents):
        raise ConfigError(f"{made.path} is inside a run, where compare would not find it. Choose another directory.")
    with logging_to_console(to_stderr=True):
        require_kinship(runs)
        mean, first = Mean(), RunDir(runs[0].directory)
        for source in sources:
            with opened(_with_own_model(source)) as (components, _):
                if has_adapter := components.adapter is not None:
                    assert components.adapter
                    components.adapter.merge()  # The mean of two products is not the product of the means.
                mean.add(components.model.state_dict(), Path(source.directory), step_of(components))
                if source is sources[0]:
                    scalings, state = components.folds(), state_beside_weights(components, first, source.best)
                    record = _record(runs, mean.of, has_adapter)
                    file_name = components.settings.checkpoint.file_name(record["step"])
                norms = stale_norms(components.model, mean.differing)
            del components  # The next model needs the memory.
        log.info(f"The mean of {', '.join('{directory} at step {step}'.format_map(each) for each in mean.of)}.")
        weights = mean.weights()
        overrides = [each for each in runs[0].overrides if not under(override_key(each), "init_from")]
        stored = Stored(str(made.path), overrides, objects=runs[0].objects, code=runs[0].code)

        def write() -> None:
            write_weights(made.weights, weights, scalings)
            if state:
                write_checkpoint(made.checkpoints / file_name, state | {"step": record["step"], "model": weights})

        with _claimed(made):
            if code := latest_copy(first.path):
                code.share(made.path)
            write()
            made.write(record)
            if norms:
                with opened(_with_own_model(stored), ("train",)) as (components, group):
                    weights |= measure(components, group, norms, batches or _BATCHES, record.get("world_size", 1))
                del components
                write()
            _score(made, _with_own_model(stored), first.read())
        log.info(f"Finished: {made.weights}")
    return made


def _sources(runs: list[Stored], last: int | None) -> list[Stored]:
    if last is not None and (last < 1 or any(run.best for run in runs)):
        raise ConfigError("--last takes a number of checkpoints from 1 up, and cannot be combined with --best.")
    places = [Path(run.directory).resolve() for run in runs]
    if twice := [place for place in places if places.count(place) > 1]:
        raise ConfigError(f"{twice[0]} is named twice. Name each run once.")
    sources = [] if last else list(runs)
    for run in runs if last else ():
        if note := RunDir(run.directory).cleaning_note():
            raise ConfigError(f"--last: {run.directory} no longer has its last checkpoints.{note} Leave out --last.")
        files = [(step, path) for step, path in RunDir(run.directory).checkpoint_files() if step][:last]
        if last and len(files) < last:
            raise ConfigError(
                f"--last {last}: {run.directory} has kept {len(files)} checkpoint(s). Ask for fewer, or train with "
                f"checkpoint.keep={last} and a checkpoint.every_steps that saves as many."
            )
        sources += [replace(run, checkpoint=path) for _, path in files]
    if len(sources) < 2:
        raise ConfigError("An average needs two sets of weights or more. Name several runs, or give --last 2.")
    return sources


def _with_own_model(stored: Stored) -> Stored:
    """Merging an adapter and measuring batch norm change a model, so a given one is copied."""
    own = copy.deepcopy({key: value for key, value in stored.objects.items() if key in ("model", "task")})
    return replace(stored, objects={**stored.objects, **own})


def _record(runs: list[Stored], of: list[AveragedWeights], had_adapter: bool) -> RunRecord:
    records = [RunDir(run.directory).read() for run in runs]
    record = cast(RunRecord, {key: value for key, value in records[0].items() if key not in _OF_TRAINING})
    if code := last_code(record):
        record["code"] = {**code, "copy": "code"}
    if had_adapter:
        record["config"] = record["config"] | {"adapter": {"_target_": None}}
        record["choices"] = record["choices"] | {"adapter": "none"}
        record["links"] = {key: link for key, link in record["links"].items() if not under(key, "adapter")}
    origins = sorted({place for run in runs for place in ancestors(run.directory)})
    record["average"] = {"of": of, "ancestors": origins, "trained_on": splits_trained_on(records)}
    record |= {"status": "finished", "step": of[0]["step"], "metrics": {}, "best": None, "resumes": [], "error": None}
    return {**record, "samples": {}, "started": timestamp(), "ended": timestamp()}


def _score(made: RunDir, stored: Stored, first: RunRecord) -> None:
    """On the splits that the first run scored."""
    record, rows = made.read(), []
    for split in ("val", "test"):
        if not any(name.partition("/")[0] == split for name in (*first["metrics"], *first.get("samples", ()))):
            continue
        if split in record["average"]["trained_on"]:
            log.warning(
                f"The average gets no {split}/ metrics: its runs split the data differently, so one may have trained "
                f"on the first run's {split} samples. Score it on other data: runner eval {made.path} --data PATH"
            )
            continue
        result = score(stored, None, split)
        record["metrics"] |= finite(result.metrics)
        record["samples"][split] = result.samples
        rows.append(finite(result.metrics) | {"iter": record["step"] - 1})
    if rows:
        write_text(made.metrics, "".join(json.dumps(row, sort_keys=True) + "\n" for row in rows))
    made.write({**record, "ended": timestamp()})


@contextmanager
def _claimed(run: RunDir) -> Iterator[None]:
    """Hold the empty directory, and leave nothing of an average that fails."""
    was_there = run.path.exists()
    with locked(run.path):
        refuse_occupied(run.path, "-o")
        try:
            yield
        except BaseException:
            shutil.rmtree(run.path, ignore_errors=True)
            if was_there:
                run.path.mkdir(exist_ok=True)
            raise
