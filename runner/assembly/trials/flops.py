"""Counting a training sample's FLOPs with a trial pass, for `mfu` and for `report --x flops`."""

import logging
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import groupby

import torch
from torch import Tensor, nn

from runner.assembly.data.facts import is_live
from runner.assembly.experiment import Experiment
from runner.assembly.trials.cudnn import shapes_vary, training_pairs
from runner.config.batches import SAMPLE_FLOPS, SampleFlops
from runner.engine.precision import autocast
from runner.introspection.layer_summary import untouched
from runner.optim.freezer import Stage
from runner.optim.schedule import freeze, stage_at
from runner.parallel.group import Group
from runner.stats.throughput import Throughput, peak_flops
from runner.system.devices import backend, to_device
from runner.system.internals import tree_map_only
from runner.tasks.chunked import forward_replaced
from runner.tasks.conventions import IGNORED
from runner.tasks.means import measure

log = logging.getLogger(__name__)
Shape = Sequence[int]


class _Uncounted(Exception):
    """Says why."""


def gpu_name(device: torch.device) -> str | None:
    return backend(device.type).product_name(device)


def make_throughput(experiment: Experiment, group: Group, start: int, sharded: bool) -> Throughput | None:
    """Keeps the counts as a fact on any device. Only a GPU's log has a throughput."""
    counts = experiment.facts.known[SAMPLE_FLOPS] = _by_stage(experiment, group.device, start, sharded)
    if (name := gpu_name(group.device)) is None:
        return None
    peak = peak_flops(name)
    if peak and counts[-1]["flops"]:
        return Throughput(peak * group.size, {each["step"]: each["flops"] or 0 for each in counts})
    reason = counts[-1]["why"] if peak else f"the peak FLOP/s of {name} is not known"
    log.info(f"The log has no mfu (model FLOPs utilisation): {reason}.")
    return Throughput()


def _by_stage(experiment: Experiment, device: torch.device, start: int, sharded: bool) -> list[SampleFlops]:
    """A frozen layer needs no gradient, so each frozen set has a count of its own. A resume reuses the stored ones."""
    stored: list[SampleFlops] = experiment.facts.known.get(SAMPLE_FLOPS, [])
    known = {each["frozen"]: each for each in stored if not experiment.facts.data_may_differ}
    counts, first = [each for each in stored if each["step"] < start], stage_at(experiment.stages, start)
    sample = cache(lambda: _sample(experiment, sharded))
    for stage in experiment.stages[experiment.stages.index(first) :]:
        frozen = zlib.crc32(" ".join(sorted(stage.frozen)).encode())
        if frozen not in known:
            known[frozen] = SampleFlops(step=0, frozen=frozen, flops=None, why=None)
            try:
                known[frozen]["flops"] = _count(experiment, device, *sample(), stage, first)
            except _Uncounted as reason:
                known[frozen]["why"] = str(reason)
            except Exception as error:  # A task need not work in eval mode.
                known[frozen]["why"] = f"a trial pass in eval mode fails ({type(error).__name__})"
        counts.append({**known[frozen], "step": max(stage.step, start)})
    return [next(same) for _, same in groupby(counts, key=lambda each: (each["frozen"], each["flops"]))]


def _sample(experiment: Experiment, sharded: bool) -> tuple[object, int]:
    task = experiment.bound_task
    if sharded or task.wants_run or any(update.task for update in experiment.updates):
        raise _Uncounted("FLOPs are not counted under FSDP, for updates with their own tasks, or if a task takes `run`")
    if not experiment.facts.has_samples:
        raise _Uncounted(experiment.facts.train.why)
    if is_live(experiment.train):
        raise _Uncounted("a live set may change as it is read, so no sample is read for a count")
    if shapes_vary(pairs := training_pairs(experiment)):
        raise _Uncounted("the samples differ in shape, so no one count holds for all steps")
    batch, samples = pairs[0]
    if getattr(task.source, "chunked_head", None):  # It skips what is not scored, which differs from batch to batch.
        batch = tree_map_only(Tensor, lambda tensor: tensor.masked_fill(tensor.long() == IGNORED, 0), batch)
    return batch, samples


def _count(
    experiment: Experiment, device: torch.device, batch: object, samples: int, stage: Stage, now: Stage
) -> float:
    from torch.utils.flop_counter import FlopCounterMode

    model, task = experiment.model, experiment.bound_task
    counter = FlopCounterMode(display=False, custom_mapping=_formulas())
    try:
        freeze(model, stage)
        with untouched(model), task.state_kept(), _unfused(model), torch.enable_grad(), counter:
            with autocast(device, experiment.settings.trainer.precision):
                loss, _ = measure(task(model, to_device(batch, device)))
            if loss.requires_grad:
                loss.backward(inputs=[weight for weight in model.parameters() if weight.requires_grad])
    finally:
        freeze(model, now)  # This drops the gradients too.
    if not counter.get_total_flops():
        raise _Uncounted("the model has no matrix product or convolution to count")
    return counter.get_total_flops() / samples


@contextmanager
def _unfused(model: nn.Module) -> Iterator[None]:
    """The counter cannot see into compiled code, nor into the fused kernels of RNNs and of frozen transformers."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
            for library in (torch.backends.mkldnn, torch.backends.cudnn):
                undo.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False  # type: ignore[attr-defined]
        for layer in model.modules():  # What activation checkpointing computes again is no part of the model's FLOPs.
            if plain := getattr(vars(layer).get("forward"), "plain", None):
                undo.enter_context(forward_replaced(layer, plain))
        yield


def _formulas() -> dict[object, Callable[..., int]]:
    """Torch's own leave out attention on a CPU, add what a GPU's kernel recomputes, and ignore a gradient's groups."""

    def attention(query: Shape, key: Shape, value: Shape, *_: object, **__: object) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    def attention_backward(_: Shape, query: Shape, key: Shape, value: Shape, *__: object, **___: object) -> int:
        return 2 * attention(query, key, value)

    def convolution_backward(output: Shape, given: Shape, weight: Shape, *options: Shape, **_: object) -> int:
        places, wanted = given if options[4] else output, options[7]  # `transposed`, and `output_mask`
        return 2 * math.prod(places) * math.prod(weight[1:]) * sum(wanted[:2])

    def grouped_product(left: Shape, right: Shape, *_: object, **__: object) -> int:
        return 2 * math.prod(left) * right[-1]

    formulas: dict[str, Callable[..., int]] = {"convolution_backward": convolution_backward}
    formulas["_grouped_mm"] = grouped_product  # as in a mixture of experts
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
        formulas[f"_scaled_dot_product_{kernel}"] = attention
        formulas[f"_scaled_dot_product_{kernel}_backward"] = attention_backward
    return {getattr(torch.ops.aten, name): each for name, each in formulas.items() if hasattr(torch.ops.aten, name)}
