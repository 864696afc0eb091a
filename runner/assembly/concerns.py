"""Warnings about settings and objects that are each valid, and probably not what the user meant."""

import inspect
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from runner.assembly.blueprint import Config
from runner.assembly.data.image_sets import say_how_images_are_read
from runner.assembly.experiment import Experiment
from runner.assembly.placing import pass_size
from runner.config.names import builtin_value
from runner.errors import ConfigError
from runner.introspection.members import idle_members, stray_parameters
from runner.lightning.kinds import TASK, is_module, overrides
from runner.store.run_dir import RunDir

log = logging.getLogger(__name__)

_BALANCED = "runner.loader.samplers.Balanced"
_FASTER_RCNN = "runner.models.faster_rcnn.faster_rcnn"
_HUGGING_FACE = "runner.models.huggingface.huggingface_model"
_HALF_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_COMPENSATES = re.compile("kahan|stochastic|master")  # arguments of optimizers that are made for half-precision weights
_FEWEST_FOR_NORM = 4  # images
_TRAINING_OPTIONS = ("class_weights", "mixup", "cutmix", "label_smoothing")


def warn_about_setup(experiment: Experiment, callbacks: Mapping[str, object], ranks: int) -> None:
    tasks = {"task": experiment.task} | {f"updates.{u.name}.task": u.task.source for u in experiment.updates if u.task}
    components: dict[str, tuple[str, object]] = {
        "task.evaluator": ("evaluator", experiment.bound_task.evaluator().source),
        "model": ("model", experiment.model),
        "data.train": ("data set", experiment.train),
        "lr_policy": ("policy", experiment.policy),
        **{key: ("task", task) for key, task in tasks.items()},
        **{f"callbacks.{name}": ("callback", callback) for name, callback in callbacks.items()},
    }
    model = experiment.model
    if is_module(type(model)) and overrides(model, "training_step"):
        del components["model"]  # Its hooks are for Lightning's Trainer, or for task=lightning.
        if experiment.blueprint.task.target != TASK:
            log.warning(
                f"model: {type(model).__name__} is a LightningModule, but the task {experiment.blueprint.task.name} "
                "does not call its training_step or its hooks. To train with them, start a run with task=lightning."
            )
    for warning in idle_members(components):
        log.warning(warning)
    say_how_images_are_read(experiment.blueprint.data["train"], experiment.train)
    for concern in _concerns(experiment, ranks):
        log.warning(concern)
    for where in (found for key, task in tasks.items() for found in stray_parameters(task, experiment.model, key)):
        log.warning(
            f"{where} has trainable parameters, which runner neither trains nor keeps equal across ranks. "
            "Put them in the model, or, as for a target network, freeze them with requires_grad_(False)."
        )


def _concerns(experiment: Experiment, ranks: int) -> Iterator[str]:
    config, sampler, task = experiment.config, experiment.blueprint.sampler, experiment.blueprint.task
    options = task.node if task.name.startswith("runner.tasks.") else {}
    if sampler and sampler.name == _BALANCED and options.get("class_weights") == "balanced":
        yield (
            "sampler=balanced and task.class_weights=balanced each correct the class imbalance fully, so together "
            "they overcorrect it. Use one."
        )
    if experiment.updates and all(update.task for update in experiment.updates):
        for name in filter(options.get, _TRAINING_OPTIONS):
            yield f"task.{name} is ignored in training: every update has a task of its own."
    if builtin_value(config, "data.folds") and (source := experiment.settings.init_from):
        with suppress(ConfigError, KeyError):
            earlier = RunDir(Path(source).expanduser()).read()["config"]
            if earlier["data"]["train"] == config["data"]["train"] and _fold(earlier) != _fold(config):
                yield f"init_from: {source} has trained on samples of this fold, so validation will look too good."
    if experiment.blueprint.model.name == _FASTER_RCNN:
        yield from _norm_on_few_images(experiment, ranks)
    yield from _rounded_updates(experiment)


def _rounded_updates(experiment: Experiment) -> Iterator[str]:
    trained = {
        name: weights
        for name, weights in experiment.model.named_parameters()
        if weights.dtype in _HALF_NAMES and any(name not in stage.frozen for stage in experiment.stages)
    }
    make = getattr(experiment.optimizer, "func", None)
    if not trained or (make and _COMPENSATES.search(str(inspect.signature(make)))):
        return
    name, dtype = next((name, weights.dtype) for name, weights in trained.items())
    has_key = experiment.blueprint.model.name == _HUGGING_FACE
    yield (
        f"{sum(weights.numel() for weights in trained.values()):,} trained weights, such as {name}, are stored as "
        f"{str(dtype).removeprefix('torch.')}. An update of less than 1/{4 / torch.finfo(dtype).eps:.0f} of a weight "
        "is rounded away, so at a low learning rate many never change. "
        f"{'Set model.dtype=float32' if has_key else 'Keep them in float32'} and set "
        f"trainer.precision={_HALF_NAMES[dtype]}, or freeze them and train adapter=lora."
    )


def _norm_on_few_images(experiment: Experiment, ranks: int) -> Iterator[str]:
    settings, layers = experiment.settings, experiment.model.named_modules()
    norms = {name for name, layer in layers if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)}
    learns = any(norms - set(stage.still) for stage in experiment.stages)
    is_trained = experiment.config["model"].get("pretrained", True) or settings.init_from
    images = pass_size(experiment, ranks) * (ranks if settings.trainer.sync_batch_norm else 1)
    if learns and is_trained and images < _FEWEST_FOR_NORM:
        yield (
            f"The backbone's batch norm takes its statistics from batches of {images}, too few images to be steady, "
            "and they replace the pretrained ones. model.freeze_norm=true keeps those."
        )


def _fold(config: Config) -> tuple[int | None, int | None]:
    return builtin_value(config, "data.folds"), builtin_value(config, "data.fold")
