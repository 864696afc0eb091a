"""Setting up `trainer.accumulate=auto`. Imported only for it."""

from collections.abc import Callable

from runner.assembly.experiment import Components
from runner.engine.fitting import Changes, Fitting, limit_at
from runner.errors import ConfigError
from runner.loader.iterable.stream import Stream
from runner.loader.resizable import Resizable
from runner.parallel.group import Group
from runner.protocols import Loader

_FACT = "pass_sizes"  # the `Changes` of each split


def make_fitting(
    components: Components, split: str, make: Callable[[int], Loader], batch: int, group: Group
) -> Fitting:
    """`make` gives the split's loader for a number of passes, and `batch` is a rank's share of a batch."""
    if split == "train" and isinstance(components.train, Stream) and components.train.repeats is False:
        raise ConfigError(
            "trainer.accumulate=auto reads a batch again when it does not fit, and data.train gives different samples "
            "each time it is read. Give trainer.accumulate a number, or give the stream's generators a fixed seed."
        )
    changes: Changes = components.facts.remember(_FACT, dict).setdefault(split, [])
    run = components.bound_task.run
    loader = Resizable(make, batch, limit_at(changes, [run.step if run else 0, 0]))
    return Fitting(split, loader, components.model, group, changes)


def known_to_fit(components: Components, size: int) -> int:
    """`size`, or the smallest pass size that the run fell back to after running out of memory."""
    return min([size, *(limit for changes in components.facts.get(_FACT, {}).values() for *_, limit in changes)])
