"""The run's length, from epochs, steps or tokens."""

import logging

import numpy as np

from runner.assembly.data.facts import Facts
from runner.config.batches import DATA_SIZES, DataSize, Tally
from runner.config.clock import Clock
from runner.config.settings import Settings
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.loader.order import Order
from runner.protocols import DatasetMembers

log = logging.getLogger(__name__)


def clock_for(
    settings: Settings, order: Order, dataset: object = None, facts: Facts | None = None, step: int = 0
) -> Clock:
    """For a process that starts at `step`. `facts` keep the size of the data at earlier steps, and get the present."""
    trainer, per_epoch = settings.trainer, order.steps_per_epoch
    if per_epoch == 0:
        raise ConfigError(
            f"loader.batch_size: {order.batch_size} is more than the {order.size} training samples, "
            "so loader.drop_last leaves no batch. Lower it, or set loader.drop_last=false."
        )
    if facts is not None and order.fixed_batch_size:
        _note_data_size(facts, _data_size(order, dataset, step))
    kind = _Ramped if order.ramp else Clock
    if not trainer.max_tokens:
        return kind(trainer.max_steps or trainer.epochs * per_epoch, per_epoch)
    tally = tally_for(order, dataset, facts)
    if not (tally and tally.data[-1]["tokens"]):
        raise ConfigError(
            "trainer.max_tokens needs batches of a known number of tokens, as data=corpus and data=text have. "
            "Use trainer.max_steps, or give your data set `tokens_per_sample` and batches of one size."
        )
    steps = tally.steps_for(trainer.max_tokens)
    if trainer.max_steps and trainer.max_steps != steps:
        held, other = ("max_tokens", "max_steps") if steps < trainer.max_steps else ("max_steps", "max_tokens")
        log.warning(
            f"trainer.{held} ends the run after {min(steps, trainer.max_steps):,} steps, before trainer.{other} would. "
            f"To go that far, set trainer.{held}=null."
        )
    return kind(min(steps, trainer.max_steps or steps), per_epoch)


def tally_for(order: Order, dataset: object, facts: Facts | None) -> Tally | None:
    """None if the sizes of the batches are not known in advance."""
    if not order.fixed_batch_size:
        return None
    sizes = dict(zip(order.ramp.steps, order.ramp.sizes, strict=True)) if order.ramp else {0: order.batch_size}
    stored = facts.known.get(DATA_SIZES) if facts is not None else None
    return Tally(sizes, stored or [_data_size(order, dataset, 0)], order.drop_last)


class _Ramped(Clock):
    """`steps_per_epoch` is that of the first batch size. It only decides when to validate by default."""

    def require_epochs(self, what: str) -> None:
        raise ConfigError(
            f"{what} counts in epochs, and this run changes its batch size (loader.ramp, or a resume), so its epochs "
            "differ in length. Give it in steps, or as a share of the run."
        )


def _data_size(order: Order, dataset: object, step: int) -> DataSize:
    _, start, last, _ = order.locate(order.steps_per_epoch - 1)
    samples = order.ramp.epoch if order.ramp else start + last
    tokens = np.asarray(read(DatasetMembers, dataset).tokens_per_sample).item()  # JSON takes no NumPy number.
    return {"step": step, "samples": samples, "tokens": tokens}


def _note_data_size(facts: Facts, now: DataSize) -> None:
    first = now | {"step": 0}
    if now["step"] and now["tokens"] and facts.data_may_differ:  # A run from before this fact has its first context.
        first["tokens"] = facts.known.get("context", now["tokens"])
    sizes = [each for each in facts.known.get(DATA_SIZES, [first]) if each["step"] < now["step"]]
    facts.known[DATA_SIZES] = sizes if sizes and sizes[-1] | {"step": now["step"]} == now else [*sizes, now]
