"""Rebuilding the model of a stored run."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.assembly.attributes import traceless_trials
from runner.assembly.blueprint import read_blueprint
from runner.assembly.experiment import Components, create, prepare_model
from runner.assembly.first_weights import for_stored_run
from runner.assembly.frozen import frozen_models
from runner.checkpoint.changes import Changes
from runner.checkpoint.weights import folded, size_empty_buffers, weights_and_step
from runner.config.amend import amend, changes
from runner.config.clock import Clock
from runner.config.names import builtin_value
from runner.config.run_identity import caveats
from runner.config.spec import CodeChoice, RunSpec
from runner.config.tree import under
from runner.engine.run import Run
from runner.errors import ConfigError
from runner.inference.image_inputs import preprocessing_as_run
from runner.inference.task_state import restore_state
from runner.optim.values import read_values
from runner.parallel.group import Group
from runner.parallel.hardware import choose_threads, configured_for, device_type, open_device
from runner.stats.console import logging_to_console
from runner.store.provenance.copies import code_notice
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir

log = logging.getLogger(__name__)
_USED: tuple[str, ...] = ("data", "loader", "model", "task", "seed", "metrics", "frozen")
_USED += tuple(f"trainer.{key}" for key in ("device", "precision", "threads", "channels_last", "deterministic"))
_USED += ("trainer.cudnn_benchmark", "trainer.val_new_tokens")


@dataclass(frozen=True)
class Stored:
    """Which weights of which run, and what to rebuild them with."""

    directory: str
    overrides: Sequence[str] = ()
    best: bool = False
    objects: Mapping[str, object] = field(default_factory=dict)
    code: CodeChoice | None = None
    checkpoint: Path | None = None  # in place of the final weights


def stored_spec(run: RunDir, overrides: list[str]) -> tuple[RunSpec, RunRecord]:
    record = run.read()
    stored = RunSpec.from_record(str(run.path), record)
    spec = amend(stored, overrides)
    used = (*_USED, "init_from") if stored.settings.needs_base else _USED
    if unused := [key for key in changes(stored, spec) if not under(key, *used) and key not in spec.links]:
        raise ConfigError(f"{unused[0]} only matters in training. Leave it out.")
    return spec, record


@contextmanager
def opened(stored: Stored, splits: Sequence[str] = ()) -> Iterator[tuple[Components, Group]]:
    """The run's model, and the one device to use it on."""
    run = RunDir(stored.directory)
    spec, record = stored_spec(run, list(stored.overrides))
    spec.objects, spec.code = stored.objects, stored.code
    group = Group(device=open_device(device_type(spec.settings), 0))
    threads = choose_threads(spec.settings, group, record.get("threads"))
    with (
        logging_to_console(to_stderr=True),
        configured_for(spec.settings.trainer, threads),
        rebuilt(run, spec, record, stored.best, splits, group, stored.checkpoint) as components,
    ):
        yield components, group


@contextmanager
def rebuilt(
    run: RunDir,
    spec: RunSpec,
    record: RunRecord,
    best: bool,
    splits: Sequence[str],
    group: Group,
    checkpoint: Path | None = None,
) -> Iterator[Components]:
    """The run's model with its weights, in eval mode. Inside, what users' code prints goes to stderr."""
    weights, step = weights_and_step(run, best, checkpoint)
    for caveat in caveats(record, best):
        log.warning(f"{run.path}: {caveat}.")
    if notice := code_notice(record, spec.home, spec.code == "stored", '--stored-code (in Python, code="stored")'):
        log.warning(notice)
    needs = ("model", "task", "loader", "data" if splits else "data.predict")
    with_base = ("init_from",) if spec.settings.needs_base else ()
    with spec.surroundings(needs=(*needs, *with_base)), redirect_stdout(sys.stderr):
        components = create(read_blueprint(spec.config, spec.objects), record["facts"], splits)
        task, clock = components.bound_task, Clock(record["total_steps"], record["steps_per_epoch"])
        values = read_values(builtin_value(spec.config, "schedules"), clock, step - 1)
        task.run = Run(components.model, None, clock, group, run.path, step, values=values)
        task.run.frozen = frozen_models(components, group.device, is_new=False, may_differ=True)
        with traceless_trials(components, [components.task]):
            prepare_model(components)
        try:
            if isinstance(weights, Changes):
                components.adapter = for_stored_run(components, weights.base).attached
                unchanged = {k: v for k, v in components.model.state_dict().items() if k in weights.base.fingerprint}
                weights = unchanged | weights
            try:
                load_tensors(components.model, weights)
            except RuntimeError as error:
                raise ConfigError(f"The weights of {run.path} do not fit the model.\n{error}") from error
            restore_state(components, run, best, group)
            components.model.eval()
            yield components
        finally:
            task.release(components.model)


def load_model(stored: Stored) -> nn.Module:
    """The model as model.safetensors has it: on its own, with no task to scale its outputs."""
    with opened(stored) as (components, _):
        fold_target_scaling(components)
        if not components.blueprint.model.is_given and (used := preprocessing_as_run(components)):
            vars(components.model)["preprocessing"] = used
        return components.model


def fold_target_scaling(components: Components) -> None:
    """Change the weights so that the model predicts in the targets' own units."""
    if scalings := components.folds():
        load_tensors(components.model, folded(components.model.state_dict(), scalings))


def load_tensors(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load `weights`. A weights file has only tensors, so any other state of the model stays as it is."""
    size_empty_buffers(model, weights)
    model.load_state_dict({k: v for k, v in model.state_dict().items() if not torch.is_tensor(v)} | dict(weights))
