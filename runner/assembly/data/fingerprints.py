"""A fingerprint for each split of a run's data, and what a resume does when one has changed."""

import logging
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from runner.assembly.blueprint import Part
from runner.assembly.data.facts import ENCODING, Facts, is_live, is_stream
from runner.assembly.data.sampled_items import sample_items
from runner.assembly.experiment import make_dataset
from runner.assembly.instantiate import locate
from runner.config.checks import signature
from runner.config.clock import Clock
from runner.config.tree import under
from runner.data.digests import digest
from runner.data.folds import View
from runner.errors import ConfigError, DataChanged
from runner.introspection.members import read
from runner.loader.per_sample import as_array
from runner.protocols import Dataset, DatasetMembers
from runner.store.record import DataChange, DataRecord, Fingerprint
from runner.system.seeding import own_generators

log = logging.getLogger(__name__)


def fingerprint(
    dataset: Dataset, is_seeded: bool = False, deep: bool = True, unsteady: list[str] | None = None
) -> Fingerprint:
    """`is_seeded`: making the data set drew random numbers, so its items may depend on the seed.

    `deep` is as for `sample_items`. `unsteady` gets the fields of items that no seed makes repeat.
    """
    source: str | None
    if is_stream(dataset):  # Only its first samples count. A resume checks the others as it reads them again.
        items = digest(dataset.length, None if dataset.repeats is False else tuple(dataset.head))
        source = None if is_seeded or dataset.repeats is False else items
        return {"samples": dataset.length, "items": items, "source": source, "is_cut": False, "sampled": True}
    if is_live(dataset):  # It is meant to change.
        return {"samples": None, "items": digest("live"), "source": None, "is_cut": False, "sampled": True}
    if isinstance(dataset, View):
        whole = fingerprint(dataset.whole, is_seeded, deep, unsteady)
        return {**whole, "samples": len(dataset), "items": digest(whole["items"], dataset.indices), "is_cut": True}
    if stated := read(DatasetMembers, dataset).content_digests:
        source, items, is_cut = stated()
        if unsteady is not None and _runs_users_code(dataset):
            unsteady += sample_items(dataset).unsteady
        return {"samples": len(dataset), "items": items, "source": source, "is_cut": is_cut, "sampled": False}
    if isinstance(dataset, Subset):
        whole = fingerprint(dataset.dataset, False, deep, unsteady)  # type: ignore[arg-type]
        source, items = whole["source"], digest(whole["items"], as_array(dataset.indices))
    else:
        sampled = sample_items(dataset, deep)
        source = items = sampled.digest
        if unsteady is not None:
            unsteady += sampled.unsteady
    known = None if is_seeded else source
    return {"samples": len(dataset), "items": items, "source": known, "is_cut": False, "sampled": True}


def is_deep(record: DataRecord | None) -> bool:
    """How to take a fingerprint that is compared with this record's."""
    return record is None or record.get("deep", False)


@dataclass
class DataCheck:
    """Makes a run's data sets, and compares each with the fingerprint that the run has stored."""

    before: DataRecord | None = None  # None for a new run, and for one from before fingerprints
    accept: bool = False
    step: int = 0  # at which this process starts
    splits: dict[str, Fingerprint] = field(default_factory=dict)
    changed: list[DataChange] = field(default_factory=list)
    is_stream: bool = False  # whether the training data is a stream, whose position does not follow from the step

    def bears_on(self, metric: str) -> bool:
        """Whether the validation set that `metric` is measured on has changed, so that its best is of other data."""
        # An earlier process may have seen the change, and ended before it saved.
        splits = [change["split"] for change in self.record()["changes"] if change["step"] >= self.step]
        return any(metric.startswith(f"{split.replace('.', '/')}/") for split in splits)

    def make(self, part: Part, facts: Facts) -> Dataset:
        split = part.key.removeprefix("data.")
        if split == "train" and (self.accept or any(change["accepted"] for change in self._earlier)):
            facts.data_may_differ, part = True, _encoded_as_before(part, facts)
        self._keep_first_set(split)
        state = _random_state()
        dataset = make_dataset(part, facts)
        is_fold = split == "val" and isinstance(dataset, View)  # It was made with the training set.
        is_seeded = self.splits["train"]["source"] is None if is_fold else _random_state() != state
        self.is_stream = self.is_stream or (split == "train" and is_stream(dataset))
        unsteady: list[str] | None = [] if facts.seeds_generators and not is_fold else None
        now = self.splits[split] = fingerprint(dataset, is_seeded, is_deep(self.before), unsteady)
        if unsteady:
            _warn_of_unsteady(part.key, unsteady[0])
        if facts.seeds_generators and (found := own_generators(dataset.dataset if is_stream(dataset) else dataset)):
            log.info(
                f"{part.key} holds {len(found)} random generator(s), which get their seeds from the run's seed. "
                "data.seed_generators=false leaves them alone."
            )
        old = self.before["splits"].get(split) if self.before else None
        if old and (old["items"], old["samples"]) != (now["items"], now["samples"]):
            self._differs(split, old["samples"], now)
        elif not old and split == "train" and facts.known.get("train_samples", now["samples"]) != now["samples"]:
            self._differs(split, facts.known["train_samples"], now)
        elif not self.before and split == "train" and self.accept and "train_samples" in facts.known:
            # There is no fingerprint to compare with, so --accept-data itself counts as a change.
            self.changed.append({"step": self.step, "split": split, "samples": [now["samples"]] * 2, "accepted": True})
        return dataset

    def record(self) -> DataRecord:
        """For run.json."""
        return {"splits": self.splits, "changes": [*self._earlier, *self.changed], "deep": is_deep(self.before)}

    def announce(self, clock: Clock) -> None:
        for change in self.changed:
            split, (old, new) = change["split"], change["samples"]
            words = [f"data.{split} has changed ({_counts(old, new)}), and the run continues with it."]
            if not change["accepted"]:
                words.append("If you did not intend that, stop the run and restore the data.")
            if split == "train" and old != new and not self.is_stream:
                epoch, done = divmod(self.step, clock.steps_per_epoch)
                words.append(
                    f"An epoch now has {clock.steps_per_epoch} steps and the run {clock.total_steps}. The {self.step} "
                    f"steps done so far still count: it continues after step {done} of epoch {epoch + 1}, in a new "
                    "order."
                )
            if split == "val":
                words.append(
                    "Earlier validations were measured on other data, so the choice of the best checkpoint starts "
                    "again."
                )
            elif under(split, "val"):
                words.append(
                    "Its earlier scores were of other data. If it is monitored, the choice of the best checkpoint "
                    "starts again."
                )
            if under(split, "val") and self.splits[split]["is_cut"]:
                words.append("The data is split again, so it may now hold samples that the model has trained on.")
            log.warning(" ".join(words))

    @property
    def _earlier(self) -> list[DataChange]:
        return self.before["changes"] if self.before else []

    def _keep_first_set(self, split: str) -> None:
        earlier = [name for name in self.before["splits"] if under(name, "val")] if self.before else []
        is_first = under(split, "val") and not any(under(name, "val") for name in self.splits)
        if is_first and earlier and earlier[0] != split:
            raise ConfigError(
                f"data.{split} cannot take the place of data.{earlier[0]} as the first validation set: the best "
                "checkpoint so far was chosen by that. Keep it first, or start a new run with init_from=."
            )

    def _differs(self, split: str, samples: int | None, now: Fingerprint) -> None:
        moves_the_clock = split == "train" and samples != now["samples"]
        if not self.accept and (moves_the_clock or not now["sampled"]):
            old = self.before["splits"].get(split) if self.before else None
            if old and now["is_cut"] and now["source"] and old["source"] == now["source"]:
                raise DataChanged(
                    f"data.{split}: another seed or share would split the same data differently, so validation would "
                    "get samples that the model has trained on. Keep the run's value, or start a new run."
                )
            raise DataChanged(
                f"data.{split} is not the data that this run began with: it has changed "
                f"({_counts(samples, now['samples'])}).\n"
                "Restore the data, or resume with --accept-data to continue with the changed data."
            )
        counts = [samples, now["samples"]]
        self.changed.append({"step": self.step, "split": split, "samples": counts, "accepted": self.accept})


def _runs_users_code(dataset: object) -> bool:
    if not type(dataset).__module__.startswith("runner."):
        return True
    transforms = getattr(getattr(dataset, "pipeline", None), "transforms", ())
    return not all(type(transform).__module__.startswith("torchvision.") for transform in transforms)


def _warn_of_unsteady(key: str, name: str) -> None:
    log.warning(
        f"{key}: two readings of an item with the same seeds differ{f' in its field {name[1:]}' if name else ''}, so "
        "the run may not repeat or resume exactly. The usual cause is a new unseeded generator for each item, such as "
        "np.random.default_rng() or an albumentations Compose that is made in __getitem__, or else one in a global "
        "variable. Make it once and keep it as an attribute, where runner seeds it."
    )


def _counts(old: int | None, new: int | None) -> str:
    if old is None or new is None:
        return "in its first samples" if old == new else f"its count was {old or 'unknown'} and is {new or 'unknown'}"
    return f"still {new} samples" if old == new else f"its count was {old} and is now {new}"


def _encoded_as_before(part: Part, facts: Facts) -> Part:
    """Read changed data with the run's class numbers and column statistics, which the weights have learnt."""
    if part.is_given or not part.name.startswith("runner.data."):
        return part
    takes = signature(locate(part.key, part.name)).parameters
    return part.with_arguments(**{name: "auto" for name in ENCODING if name in takes and name in facts})


def _random_state() -> str:
    numpy_state: Any = np.random.get_state()
    return digest(torch.get_rng_state().numpy(), *numpy_state, random.getstate())
