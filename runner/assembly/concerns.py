"""Settings that are each valid, and together probably not what was meant."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch import nn

from runner.assembly.blueprint import Config
from runner.assembly.experiment import Experiment
from runner.assembly.placing import pass_size
from runner.config.names import builtin_value
from runner.errors import ConfigError
from runner.store.run_dir import RunDir

_BALANCED = "runner.loader.samplers.Balanced"
_FASTER_RCNN = "runner.models.faster_rcnn.faster_rcnn"
_FEWEST_FOR_NORM = 4  # images
_OF_TRAINING = ("class_weights", "mixup", "cutmix", "label_smoothing")


def concerns(experiment: Experiment, ranks: int = 1) -> Iterator[str]:
    config, sampler, task = experiment.config, experiment.blueprint.sampler, experiment.blueprint.task
    options = task.node if task.name.startswith("runner.tasks.") else {}
    if sampler and sampler.name == _BALANCED and options.get("class_weights") == "balanced":
        yield (
            "sampler=balanced and task.class_weights=balanced each make up for rare classes in full, "
            "so together they favour them. Use one."
        )
    if experiment.updates and all(update.task for update in experiment.updates):
        for name in filter(options.get, _OF_TRAINING):
            yield f"task.{name} is ignored in training: every update has a task of its own."
    if builtin_value(config, "data.folds") and (source := experiment.settings.init_from):
        with suppress(ConfigError, KeyError):
            earlier = RunDir(Path(source).expanduser()).read()["config"]
            if earlier["data"]["train"] == config["data"]["train"] and _fold(earlier) != _fold(config):
                yield f"init_from: {source} has trained on samples of this fold, so validation will look too good."
    if experiment.blueprint.model.name == _FASTER_RCNN:
        yield from _norm_on_few_images(experiment, ranks)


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
