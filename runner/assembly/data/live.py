"""The clock, the checks and the loader of a live training set. Imported only for `data.live`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from runner.assembly.data.iterable import DEFAULT_LOADERS
from runner.assembly.data.live_set import LiveSet
from runner.assembly.data.sampling import sampled_epochs
from runner.assembly.experiment import Components, Experiment
from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.introspection.held_models import holds_weights
from runner.introspection.layer_summary import untouched
from runner.introspection.members import methods
from runner.loader.live.loader import Live, Reader
from runner.loader.live.pool import PoolReader, PoolSource
from runner.loader.live.stream import Cutter, StreamReader, state_brings_back_samples
from runner.loader.order import Order
from runner.loader.sampled import Epoch
from runner.parallel.group import Group
from runner.protocols import Callback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InSteps(Clock):
    """Nobody knows how long a live set's epochs will be. For settings, the whole run is one epoch."""

    def require_epochs(self, what: str) -> None:
        raise ConfigError(f"{what} counts in epochs, and with data.live their length may change. Give it in steps.")


@dataclass(frozen=True)
class LiveOrder(Order):
    """It only cuts a batch into passes. The reader chooses the samples, so `size` is that of a batch."""

    @property
    def fixed_batch_size(self) -> int | None:
        return self.batch_size if self.drop_last else None

    def describe(self) -> str:
        return f"batches of {self.batch_size} from a live set, so the whole run counts as one epoch"


def order_live(components: Components, step: int) -> tuple[Order, Clock]:
    """The order of a live set for a process that starts at `step`, and the run's length."""
    live: LiveSet = components.train
    blueprint, settings = components.blueprint, components.settings
    trainer, loader = settings.trainer, settings.loader
    if trainer.max_tokens or not trainer.max_steps:
        raise ConfigError(
            "trainer.max_steps is needed: with data.live the training set may change, so a run's length is in steps, "
            f"and not {'tokens. Set trainer.max_tokens=null' if trainer.max_tokens else 'epochs. Set it'}."
        )
    if blueprint.loader.name not in DEFAULT_LOADERS:
        raise ConfigError(f"loader: {blueprint.loader.name} cannot read a live set. Use loader=default.")
    if blueprint.sampler and live.is_stream:
        raise ConfigError(f"sampler: it picks samples by index, and {live.name} is a stream. Leave the sampler out.")
    if not live.has_state:
        settings.sweep.require_plain("with a live set that has no state_dict(), since its jobs stop and resume")
    words = ["data.live: each step reads data.train as it is then, in the training process."]
    if loader.num_workers not in ("auto", 0):
        words.append("loader.num_workers applies only to validation and test data.")
    if components.val is not None and not trainer.val_every_steps:
        words.append("Validation comes only at the end: trainer.val_every_steps changes that.")
    log.info(" ".join(words))
    if step and live.why_inexact:
        log.warning(f"This resume may not be exact: {live.why_inexact}. Give it state_dict() and load_state_dict().")
    order = LiveOrder(loader.batch_size, loader.batch_size, settings.seed, loader.shuffle, loader.drop_last)
    return order, InSteps(trainer.max_steps, trainer.max_steps)


class LiveTraining:
    """All that the trainer needs of a live set. Make it after the last trial pass."""

    def __init__(self, experiment: Experiment, order: Order, group: Group) -> None:
        self.experiment, self.order, self.group = experiment, order, group
        self.set: LiveSet = experiment.train
        self.set.forget_trials()
        self.dataset = self.set.dataset
        self.train_mode: Callable[[], object] = experiment.model.train  # The trainer gives its schedule's.
        self._mode_reported = False
        arguments, seeded_as = (self.dataset, order, experiment.collate, experiment.augment), experiment.seeded_as
        self.reader: Reader
        if self.set.is_stream:
            self.reader = StreamReader(Cutter(*arguments, seeded_as=seeded_as("train")), group, self._try_state)
        else:
            sampler = self._draw if experiment.blueprint.sampler else None
            self.reader = PoolReader(PoolSource(*arguments, seeded_as=seeded_as("train")), group, sampler)

    def loader(self, passes: int) -> Live:
        return Live(self.reader, self.order, self.group.device, self._after_reading, passes)

    def callbacks(self, others: dict[str, Any]) -> dict[str, Any]:
        """The set's own methods such as `at_start` come first. They are how a set from the config gets the model."""
        own = {} if any(other is self.dataset for other in others.values()) else methods(Callback, self.dataset)
        return ({"data.train": SimpleNamespace(**own)} if own else {}) | others

    def at_start(self, run: object) -> None:
        """Comes after users' callbacks, which may have given the set the model."""
        trainer = self.experiment.settings.trainer
        if trainer.parallel == "fsdp" and self.group.size > 1 and holds_weights(self.dataset, self.experiment.model):
            raise ConfigError(
                "data.train holds the model, whose weights FSDP shards outside a step. Set trainer.parallel=ddp, or "
                "give the set a model of its own, into which a callback loads run.weights()."
            )

    def _draw(self, number: int) -> Epoch:
        assert self.experiment.blueprint.sampler
        return sampled_epochs(self.experiment, self.experiment.blueprint.sampler, self.dataset, number).first

    def _after_reading(self) -> None:
        if not self.experiment.model.training:
            self.train_mode()
            if not self._mode_reported:
                self._mode_reported = True
                log.info("data.train left the model in eval mode. It is put back in train mode for each step.")

    def _try_state(self) -> None:
        if not self.set.has_state:
            return
        tried = partial(state_brings_back_samples, self.dataset, self.group.device, self.experiment.bound_task.run)
        with self.set.state_kept(), untouched(self.experiment.model), torch.enable_grad():
            if tried() is False:
                log.warning(
                    f"This resume may not be exact: after load_state_dict(), a new iterator of {self.set.name} gives "
                    "other samples than the old one would have. Keep all of its position in the state, and update "
                    "that before each `yield`."
                )
