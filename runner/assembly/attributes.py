"""Which of a run's objects are searched for state that has no `state_dict`."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from torch.utils.data import ConcatDataset

from runner.assembly.experiment import Components
from runner.config.tree import select
from runner.introspection.state.trials import trials_undone
from runner.parallel.group import Group

if TYPE_CHECKING:
    from runner.checkpoint.attributes.changes import Attributes


def watch_attributes(components: Components, parts: Mapping[str, object], group: Group) -> "Attributes":
    """`parts` are the objects to search beside the model, by their config keys."""
    from runner.checkpoint.attributes.changes import SPARE_BYTES, Attributes

    most = SPARE_BYTES + sum(p.numel() * p.itemsize for p in components.model.parameters())
    configured = partial(select, components.config)
    run = components.bound_task.run
    # What is ignored is known by its place in the list. These come first, as a stored run opens without its datasets.
    frozen = [layer for model in (run.frozen.values() if run else ()) for layer in model.modules()]
    return Attributes({"model": components.model, **parts}, [*frozen, *_datasets(components)], group, configured, most)


def traceless_trials(components: Components, tasks: list[object]) -> AbstractContextManager[None]:
    """Inside, a trial pass leaves no trace in the attributes of the model and the `tasks`, a list that may grow."""
    is_on = components.settings.checkpoint.attributes
    return trials_undone(tasks, list(_datasets(components))) if is_on else nullcontext()


def _datasets(components: Components) -> Iterator[object]:
    """They are not searched: what they change is a cache, or is seeded anew for each sample."""
    found = [components.train, components.val, components.test, *components.val_sets.values()]
    for dataset in found:
        if dataset is not None:
            yield dataset
            inner = dataset.datasets if isinstance(dataset, ConcatDataset) else [getattr(dataset, "dataset", None)]
            found += [each for each in inner if not any(each is known for known in found)]
