"""Measuring batch norm's statistics for new weights, as `torch.optim.swa_utils.update_bn` does."""

import logging
import math
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace

from torch import Tensor, nn

from runner.assembly.data.facts import is_live, is_stream
from runner.assembly.data.sampling import order_data
from runner.assembly.experiment import Components
from runner.assembly.placing import pass_size
from runner.assembly.trainer import build_loader
from runner.engine.precision import autocast
from runner.loader.no_data import NoData
from runner.loader.order import Order
from runner.loader.source import Source
from runner.parallel.group import Group
from runner.system.devices import to_device
from runner.system.seeding import seed_everything

log = logging.getLogger(__name__)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_MOST_FROM_A_STREAM = 2048  # samples, which are held in memory


def stale_norms(model: nn.Module, differing: Collection[str]) -> list[str]:
    """The batch norm layers that were trained. One with the same statistics in all runs was frozen, and keeps them."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and f"{name}.running_mean".lstrip(".") in differing
    ]


def measure(components: Components, group: Group, names: list[str], most: int, ranks: int) -> dict[str, Tensor]:
    """The new statistics of the layers `names`, from at most `most` training batches, by their keys in the weights."""
    model, task = components.model, components.bound_task
    if is_live(components.train) or isinstance(components.train, NoData):
        log.warning("The run has no fixed training set, so batch norm keeps the mean of the runs' statistics.")
        return {}
    model.to(group.device).train().requires_grad_(False)  # Not `no_grad`: a task may take gradients of its inputs.
    task.to(group.device)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)}
    for name, layer in layers.items():
        if name in names:
            layer.train().reset_running_stats()
            layer.momentum = None
        else:
            layer.eval()
    seed_everything(components.settings.seed)
    samples = 0
    for batch, count in _passes(components, group, most, pass_size(components, ranks)):
        with autocast(group.device, components.settings.trainer.precision):
            task(model, batch)
        samples += count
    used = [name for name in names if layers[name].num_batches_tracked]
    log.info(f"Measured the statistics of {len(used)} batch norm layers on {samples:,} training samples.")
    if idle := [name for name in names if name not in used]:
        log.warning(f"The task did not call {len(idle)} more, such as {idle[0]}. They keep the runs' mean statistics.")
    return {f"{name}.{key}".lstrip("."): getattr(layers[name], key).cpu() for name in used for key in _STATISTICS}


def _passes(components: Components, group: Group, most: int, size: int) -> Iterator[tuple[object, int]]:
    """The run's first batches, with its augmentation. A short last one is left out, since all count alike."""
    train, settings = components.train, components.settings.without_ramp(max(components.settings.loader.sizes))
    components = replace(components, settings=settings)
    whole, is_listed = settings.loader.batch_size, is_stream(train)
    if is_listed:
        train = train.first(min(most * whole, max(_MOST_FROM_A_STREAM, whole)), settings.seed)
    order = Order(len(train), whole, settings.seed) if is_listed else order_data(components)[0]
    if settings.trainer.accumulate == "auto":
        from runner.assembly.fitting import known_to_fit

        size = known_to_fit(components, size)
    order = replace(order, rank=0, ranks=1, slices=None, accumulate=math.ceil(whole / size))
    steps = min(most, order.steps_per_epoch)
    if steps > 1 and order.fixed_batch_size and order.locate(steps - 1)[2] < order.fixed_batch_size:
        steps -= 1
    source = Source(
        train, order, components.collate, components.blueprint.augment, seeded_as=components.seeded_as("train")
    )
    if is_listed:
        yield from (to_device(part, group.device) for step in range(steps) for part in source[step].parts if part[1])
        return
    with closing(build_loader(components, source, group)) as loader:
        yield from (part for batch in loader.batches(0, steps) for part in batch.parts if part[1])
