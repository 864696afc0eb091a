"""Counting a training sample's FLOPs with trial passes, for the log of a run on a GPU."""

import logging

import torch

from runner.assembly.experiment import Experiment
from runner.assembly.trials.cudnn import shapes_vary, training_pairs
from runner.engine.precision import autocast
from runner.introspection.layer_summary import untouched
from runner.optim.schedule import freeze, stage_at
from runner.parallel.group import Group
from runner.stats.throughput import Throughput, peak_flops
from runner.system.devices import backend, to_device
from runner.tasks.means import measure

log = logging.getLogger(__name__)


def gpu_name(device: torch.device) -> str | None:
    return backend(device.type).product_name(device)


def make_throughput(experiment: Experiment, group: Group, start: int, sharded: bool) -> Throughput | None:
    if (name := gpu_name(group.device)) is None:
        return None
    peak = peak_flops(name)
    if not peak:
        reason = f"the peak FLOP/s of {name} is not known"
    elif sharded or experiment.updates or experiment.bound_task.wants_run:
        reason = "FLOPs are not counted under FSDP, with updates, or for a task that takes `run`"
    elif not experiment.facts.has_samples:
        reason = experiment.facts.train.why
    else:
        try:
            if not shapes_vary(experiment):
                return Throughput(peak * group.size, _by_stage(experiment, group.device, start))
            reason = "the samples differ in shape"
        except Exception as error:
            reason = f"a trial pass in eval mode fails ({type(error).__name__})"
    log.info(f"The log has no mfu (model FLOPs utilisation): {reason}.")
    return Throughput()


def _by_stage(experiment: Experiment, device: torch.device, start: int) -> dict[int, float]:
    """A frozen layer needs no gradient, so each frozen set has a count of its own."""
    from torch.utils.flop_counter import FlopCounterMode

    model, task, counts = experiment.model, experiment.bound_task, {}
    batch, samples = training_pairs(experiment)[0]
    try:
        for stage in experiment.stages:
            freeze(model, stage)
            with untouched(model), task.state_kept(), torch.enable_grad(), FlopCounterMode(display=False) as counter:
                with autocast(device, experiment.settings.trainer.precision):
                    loss, _ = measure(task(model, to_device(batch, device)))
                loss.backward()
            counts[stage.step] = counter.get_total_flops() / samples
    finally:
        freeze(model, stage_at(experiment.stages, start))  # This drops the gradients too.
    return counts
