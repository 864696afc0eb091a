"""Warnings about held-out samples that are copies of training samples, or belong to their groups."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from runner.assembly.data.facts import is_live
from runner.assembly.experiment import Components
from runner.config.names import builtin_value
from runner.config.tree import under
from runner.data.groups import groups_of
from runner.data.origins import sample_name
from runner.data.overlap import builtin_overlaps
from runner.data.text.packing import unpacked
from runner.protocols import Dataset

log = logging.getLogger(__name__)


def held_out_sets(components: Components) -> Iterator[tuple[str, Dataset]]:
    for number, (name, dataset) in enumerate(components.val_sets.items()):
        if not (number and "train" in name):  # It is there to score training samples.
            yield f"data.val.{name}", dataset
    if components.val is not None and not components.val_sets:
        yield "data.val", components.val
    if components.test is not None:
        yield "data.test", components.test


def warn_of_leaks(components: Components, train: Dataset, held_out: Mapping[str, Dataset]) -> list[str]:
    """Returns the sets that have copies or groups of training samples."""
    config, leaking = components.config, list[str]()
    if is_live(train) or not held_out:
        return leaking
    train, held_out = unpacked(train), {name: unpacked(each) for name, each in held_out.items()}
    if builtin_value(config, "data.keep_groups") and (groups := groups_of(train)) is not None:
        column = builtin_value(config, "data.split_by")
        leaking += [name for name, each in held_out.items() if _warn_of_groups(name, groups_of(each), groups, column)]
    overlaps = builtin_overlaps(train, held_out) if builtin_value(config, "data.check_overlap") else {}
    for name, found in overlaps.items():
        if found.is_telling:
            index, original = found.pairs[0]
            leaking.append(name)
            log.warning(
                f"{name}: {len(found.pairs):,} of its {found.read:,} samples are also in the training set, which "
                f"flatters its scores. Its sample {sample_name(held_out[name], index)} has the same input as training "
                f"sample {sample_name(train, original)}. Remove the copies, or set data.check_overlap=false to skip "
                "this search."
            )
    return list(dict.fromkeys(leaking))


def _warn_of_groups(name: str, held: np.ndarray | None, train: np.ndarray, column: str | int | None) -> bool:
    if held is None:
        if column is not None and under(name, "data.val"):  # A test set or new data often comes from elsewhere.
            log.warning(
                f'{name} does not have a value of "{column}" for each sample, so it may share groups with the training '
                "set. Give it that column."
            )
        return False
    known = set(train.tolist())
    if shared := [group for group in held.tolist() if group in known]:
        other = "" if column is not None else " If `groups` means something else, set data.keep_groups=false."
        log.warning(
            f"{name}: {len(shared):,} of its {len(held):,} samples are of groups that are also in the training set, "
            f"such as {shared[0]!r}. Its scores do not show how the model does on new groups. Put each group on one "
            f"side only, or use data.folds.{other}"
        )
    return bool(shared)
