"""The samples that `eval --split train` scores."""

import logging
from typing import Any

from runner.assembly.data.facts import is_live, is_stream
from runner.assembly.data.fingerprints import fingerprint, is_deep
from runner.assembly.experiment import Components
from runner.data.digests import digest, spread
from runner.data.folds import unaugmented
from runner.errors import ConfigError
from runner.inference.locations import location
from runner.inference.scored_data import described
from runner.loader.no_data import NoData
from runner.protocols import Dataset
from runner.store.record import RunRecord
from runner.system.internals import tree_leaves
from runner.system.seeding import seed_everything

log = logging.getLogger(__name__)
_TRIED = 8  # items, to see whether they are drawn at random


def training_data(components: Components, record: RunRecord) -> tuple[Dataset, dict[str, Any]]:
    """The training set without its augmentation, and what to say of it."""
    train = components.train
    if isinstance(train, NoData) or is_live(train):
        why = "data=none has no samples" if isinstance(train, NoData) else "data.live's samples change during the run"
        raise ConfigError(f"--split train: {why}, so there is no training set to score.")
    found = fingerprint(train, deep=is_deep(record.get("data")))["items"]
    is_same = found == record["data"]["splits"]["train"]["items"] if "data" in record else None
    if is_same is False:
        log.warning("data.train has changed since the run, so these are not all the samples that it trained on.")
    plain = unaugmented(train)
    if not is_stream(plain) and _read(plain, 0) != _read(plain, 1):
        log.warning(
            "data.train draws random numbers for its items, so they are scored with that augmentation. Give it a "
            "without_augmentation() method that returns the plain dataset."
        )
    return plain, described(location(components.blueprint.data["train"].node), "train", is_same, found)


def _read(dataset: Dataset, seed: int) -> str:
    seed_everything(seed)
    leaves = (leaf for index in spread(len(dataset), _TRIED) for leaf in tree_leaves(dataset[int(index)]))
    return digest(*(leaf.detach().cpu().to_dense().float().numpy() for leaf in leaves if hasattr(leaf, "to_dense")))
