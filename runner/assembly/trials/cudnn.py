"""`trainer.cudnn_benchmark=auto`. cuDNN times its kernels anew for each shape, which pays only if shapes recur."""

import logging
from typing import Any

import torch
from torch import nn

from runner.assembly.data.facts import is_stream
from runner.assembly.experiment import Components
from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.cuda import tune_convolutions
from runner.system.devices import CPU, backend
from runner.system.internals import tree_leaves
from runner.system.seeding import random_state_kept

log = logging.getLogger(__name__)
_SAMPLES = 16


def choose_benchmark(components: Components, device: torch.device) -> None:
    """Call it inside `hardware.configured`, which puts the switch back."""
    trainer = components.settings.trainer
    if trainer.cudnn_benchmark != "auto" or trainer.deterministic or not backend(device.type).tunes_convolutions:
        return
    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    convolves = any(isinstance(layer, kinds) for layer in components.model.modules())
    varies = convolves and components.facts.has_samples and shapes_vary(training_pairs(components))
    tune_convolutions(not varies)
    if varies:
        log.info("cuDNN's benchmark is off: the samples differ in shape. trainer.cudnn_benchmark=true turns it on.")


def shapes_vary(pairs: list[tuple[Any, int]]) -> bool:
    """Whether inputs vary in shape. Only the largest tensor counts, since targets such as boxes may vary alone."""
    batches = ([leaf for leaf in tree_leaves(batch) if torch.is_tensor(leaf)] for batch, _ in pairs)
    return len({max(tensors, key=torch.numel).shape if tensors else None for tensors in batches}) > 1


def training_pairs(components: Components) -> list[tuple[Any, int]]:
    """A few training batches, each with its size. They have two samples, as a collate function may mix samples."""
    dataset, seed = components.train, components.settings.seed
    with random_state_kept(CPU):
        if is_stream(dataset):
            dataset = dataset.first(_SAMPLES, seed)
        order = Order(len(dataset), 2, seed, drop_last=True)
        source = Source(dataset, order, components.collate, seeded_as=components.seeded_as("train"))
        return [source[step].parts[0] for step in range(min(order.steps_per_epoch, _SAMPLES // 2))]
