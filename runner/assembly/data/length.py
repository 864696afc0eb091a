"""The run's length, from epochs, steps or tokens."""

import logging
import math
from collections.abc import Callable

from runner.config.clock import Clock
from runner.config.settings import Settings
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.loader.order import Order
from runner.protocols import DatasetMembers

log = logging.getLogger(__name__)


def clock_for(settings: Settings, order: Order, dataset: object = None) -> Clock:
    trainer, per_epoch = settings.trainer, order.steps_per_epoch
    if not trainer.max_tokens:
        return Clock(trainer.max_steps or trainer.epochs * per_epoch, per_epoch)
    width = read(DatasetMembers, dataset).tokens_per_sample
    if not width or not order.fixed_batch_size:
        raise ConfigError(
            "trainer.max_tokens needs batches of a known number of tokens, as data=corpus and data=text have. "
            "Use trainer.max_steps, or give your data set `tokens_per_sample` and batches of one size."
        )
    epochs, rest = divmod(math.ceil(trainer.max_tokens / width), _samples_per_epoch(order))
    steps = epochs * per_epoch + math.ceil(rest / order.batch_size)
    if trainer.max_steps and trainer.max_steps != steps:
        held, other = ("max_tokens", "max_steps") if steps < trainer.max_steps else ("max_steps", "max_tokens")
        log.warning(
            f"trainer.{held} ends the run after {min(steps, trainer.max_steps):,} steps, before trainer.{other} would. "
            f"To go that far, set trainer.{held}=null."
        )
    return Clock(min(steps, trainer.max_steps or steps), per_epoch)


def token_counter(order: Order, dataset: object) -> Callable[[int], tuple[int, int]] | None:
    """A function from a step to the tokens so far and the tokens in a full batch. None if these are unknown."""
    width = read(DatasetMembers, dataset).tokens_per_sample
    if not width or not order.fixed_batch_size:
        return None
    per_epoch = _samples_per_epoch(order)

    def count(step: int) -> tuple[int, int]:
        epochs, position = divmod(step, order.steps_per_epoch)
        samples = epochs * per_epoch + min((position + 1) * order.batch_size, per_epoch)
        return samples * width, order.batch_size * width

    return count


def _samples_per_epoch(order: Order) -> int:
    _, start, samples, _ = order.locate(order.steps_per_epoch - 1)
    return start + samples
