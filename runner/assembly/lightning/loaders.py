"""Taking a `DataLoader` apart, since runner makes its own loaders."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from runner.errors import ConfigError
from runner.protocols import Collate


@dataclass(frozen=True)
class LoaderParts:
    dataset: Any
    collate: Collate | None
    batch_size: int | None  # None: the sampler makes the batches
    drop_last: bool
    shuffle: bool
    sampler: Iterable[Any] | None  # None: every sample once


def training_parts(where: str, loader: object) -> LoaderParts:
    if isinstance(loader, list | tuple | Mapping):
        raise ConfigError(
            f"{where} returns several loaders, and runner trains on one dataset. Join them in a dataset whose items "
            "have a sample of each."
        )
    return _parts(where, loader)


def scoring_parts(where: str, loaders: object) -> dict[str, LoaderParts]:
    """By the name of each set. A single one has the name ""."""
    if not isinstance(loaders, list | tuple | Mapping):
        loaders = [] if loaders is None else [loaders]
    named = dict(loaders if isinstance(loaders, Mapping) else enumerate(loaders))
    found = {}
    for name, loader in named.items():
        parts = _parts(where, loader)
        dataset = parts.dataset
        if parts.sampler is not None:  # It chooses the samples. Their order does not matter to a score.
            drawn = parts.sampler if parts.batch_size else (index for batch in parts.sampler for index in batch)
            dataset = Subset(dataset, sorted(map(int, drawn)))
        found[str(name) if len(named) > 1 else ""] = LoaderParts(
            dataset, parts.collate, parts.batch_size, False, False, None
        )
    return found


def same_collate(one: Collate | None, other: Collate | None) -> bool:
    """Also where each loader has made its own copy of the function or object."""
    if one is None or other is None or one == other:
        return one == other
    with suppress(Exception):
        codes = [getattr(each, "__code__", None) for each in (one, other)]
        if all(codes) and not any(getattr(each, "__closure__", None) for each in (one, other)):
            return len({(code.co_code, code.co_consts, code.co_names) for code in codes if code}) == 1
        return bool(cloudpickle.dumps(one) == cloudpickle.dumps(other))
    return False


def _parts(where: str, loader: object) -> LoaderParts:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise ConfigError(
            f"{where} returns a {type(loader).__name__}. runner reads the dataset itself, so that it can resume "
            "exactly, and needs a torch DataLoader that has no __iter__ of its own."
        )
    dataset, batches = loader.dataset, loader.batch_sampler
    collate = None if loader.collate_fn is default_collate else loader.collate_fn
    if batches is None:
        raise ConfigError(f"{where} has batch_size=None. Let the dataset give single samples, and set a batch size.")
    if type(batches) is not BatchSampler:
        return LoaderParts(dataset, collate, None, False, True, batches)
    sampler, size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
    if isinstance(dataset, IterableDataset):
        return LoaderParts(dataset, collate, size, drop_last, True, None)
    if type(sampler) is DistributedSampler:
        return LoaderParts(dataset, collate, size, drop_last, sampler.shuffle, None)
    is_plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    if is_plain and len(sampler) == len(dataset):  # type: ignore[arg-type]
        return LoaderParts(dataset, collate, size, drop_last, type(sampler) is RandomSampler, None)
    return LoaderParts(dataset, collate, size, drop_last, True, sampler)
