"""The built-in samplers. They draw from NumPy's global generator, whose stream is the same in every release."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from runner.config.checks import Count
from runner.errors import ConfigError
from runner.loader.per_sample import labels, numbers
from runner.protocols import Dataset


class Balanced(Sampler[int]):
    """Every class equally often, to within one draw. No sample is repeated before its whole class has been drawn."""

    def __init__(self, dataset: Dataset, num_samples: Count | None = None) -> None:
        classes = labels(dataset)
        _, counts = np.unique(classes, return_counts=True)
        self.classes = np.split(np.argsort(classes, kind="stable"), np.cumsum(counts)[:-1])
        self.num_samples = num_samples or len(dataset)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        each, extra = divmod(self.num_samples, len(self.classes))
        shares = each + (np.random.permutation(len(self.classes)) < extra)
        drawn = [np.resize(np.random.permutation(rows), n) for rows, n in zip(self.classes, shares, strict=True)]
        return iter(np.random.permutation(np.concatenate(drawn)).tolist())


class Weighted(Sampler[int]):
    """In proportion to the data set's `sample_weights`."""

    def __init__(self, dataset: Dataset, num_samples: Count | None = None, replacement: bool = True) -> None:
        weights = numbers(dataset, "sample_weights")
        self.num_samples, self.replacement = num_samples or len(dataset), replacement
        if not (usable := np.count_nonzero(weights)):
            raise ConfigError("sampler: the data set's sample_weights are all 0. Give some samples a weight.")
        if not replacement and self.num_samples > usable:
            raise ConfigError(
                f"sampler.num_samples: {self.num_samples} cannot be drawn without replacement from the {usable} "
                "samples that have a weight. Lower it, or set sampler.replacement=true."
            )
        self.shares = weights / weights.sum()

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        drawn = np.random.choice(len(self.shares), self.num_samples, self.replacement, self.shares)
        return iter(np.random.permutation(drawn).tolist())  # Without replacement, the heavy ones would come first.


class ByLength(Sampler[list[int]]):
    """Every sample once, in batches of similar `lengths` that come in a random order."""

    def __init__(self, dataset: Dataset, batch_size: Count, drop_last: bool = False, window: Count = 50) -> None:
        self.lengths = numbers(dataset, "lengths")
        self.batch_size, self.drop_last, self.window = batch_size, drop_last, window

    def __len__(self) -> int:
        whole, rest = divmod(len(self.lengths), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        size = len(self.lengths)
        # The short batch is set aside before sorting, or drop_last would always drop long samples.
        kept, rest = np.split(np.random.permutation(size), [size - size % self.batch_size])
        windows = np.arange(len(kept)) // (self.window * self.batch_size)
        batches = kept[np.lexsort((self.lengths[kept], windows))].reshape(-1, self.batch_size)
        yield from np.random.permutation(batches).tolist()
        if len(rest) and not self.drop_last:
            yield rest.tolist()
