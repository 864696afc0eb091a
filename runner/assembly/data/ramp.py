"""The batch size of each step, from `loader.ramp` and from what a resume or a branch has changed."""

import logging
from itertools import groupby

from runner.assembly.experiment import Components
from runner.config.batches import BATCH_SIZES, Ramp
from runner.config.clock import Clock
from runner.errors import ConfigError

log = logging.getLogger(__name__)


def note_batch_sizes(components: Components, step: int) -> None:
    """The steps before `step` keep the sizes that they had, and the config decides the others."""
    known, asked = components.facts.known, components.settings.loader.sizes
    sizes = [(first, size) for first, size in known.get(BATCH_SIZES, asked.items()) if first < step]
    sizes += [(step, Ramp(asked).size(step)), *((first, size) for first, size in asked.items() if first > step)]
    known[BATCH_SIZES] = [list(next(same)) for _, same in groupby(sizes, key=lambda pair: pair[1])]


def batch_sizes(components: Components) -> dict[int, int]:
    """The size from each step on, over the whole run."""
    return dict(components.facts.known.get(BATCH_SIZES) or components.settings.loader.sizes)


def is_ramped(components: Components) -> bool:
    return len(batch_sizes(components)) > 1


def refuse_ramp(components: Components, why: str) -> None:
    """For a run whose batch size cannot change."""
    if components.settings.loader.ramp:
        raise ConfigError(f"loader.ramp: {why}. Set loader.ramp=null.")
    if is_ramped(components):
        raise ConfigError(f"loader.batch_size cannot change: {why}. Keep it at {batch_sizes(components)[0]}.")


def make_ramp(components: Components, epoch: int | None) -> Ramp | None:
    """For epochs of so many samples, or with None for data that fills every batch. None if there is only one size."""
    if not is_ramped(components):
        return None
    settings, sizes = components.settings, batch_sizes(components)
    if settings.trainer.length_key == "trainer.epochs":
        raise ConfigError(
            f"{settings.loader.size_key}: a run whose batch size changes has epochs of different lengths, so "
            "trainer.epochs cannot give its length. Set trainer.max_steps or trainer.max_tokens."
        )
    if type(components.task).__module__ == "runner.lightning.task":
        refuse_ramp(components, "a LightningModule's hooks and schedulers need epochs of one length")
    if epoch and settings.loader.drop_last and max(sizes.values()) > epoch:
        raise ConfigError(
            f"{settings.loader.size_key}: {max(sizes.values())} is more than the {epoch} training samples, "
            "so loader.drop_last leaves no batch. Lower it, or set loader.drop_last=false."
        )
    return Ramp(sizes, epoch, settings.loader.drop_last)


def announce_ramp(components: Components, ramp: Ramp, clock: Clock) -> None:
    words = f"The batch size is {ramp.describe()}."
    if components.val is not None and not components.settings.trainer.val_every_steps:
        words += (
            f" Validation comes every {clock.steps_per_epoch:,} steps, which is an epoch at the first size: "
            "trainer.val_every_steps changes that."
        )
    log.info(words)
    if components.settings.loader.ramp and ramp.steps[-1] >= clock.total_steps:
        log.warning(f"loader.ramp: the run ends after {clock.total_steps:,} steps, before step {ramp.steps[-1]:,}.")
