"""One set of workers for several validation sets, which read ahead from each set into the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.errors import ConfigError
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.resizable import Resizable
from runner.loader.source import Source
from runner.protocols import Batch, Loader


def share_workers(loaders: Sequence[Loader]) -> None:
    """Call this before each round over `loaders`, since `trainer.accumulate=auto` may have made one of them again."""
    able = [each for each in map(_current, loaders) if type(each) is MultiEpoch and each.num_workers]
    if not all(each.shared for each in able):
        for each in able:
            each.close()
        SharedWorkers(able)


def end_own_workers(loader: Loader) -> None:
    """Ends the workers of a loader that cannot share them, such as a stream's, once it has been read."""
    if isinstance(current := _current(loader), MultiEpoch) and not current.shared:
        current.close()


def _current(loader: Loader) -> Loader:
    return loader.loader if isinstance(loader, Resizable) else loader


class SharedWorkers(MultiEpoch):
    """For loaders that are read in turn, an epoch of each. Any other order starts the workers again."""

    source: "_InTurn"

    def __init__(self, loaders: Sequence[MultiEpoch]) -> None:
        first, self.loaders = loaders[0], loaders
        source = _InTurn(
            first.source.dataset, first.source.order, repeats=True, sources=[each.reader for each in loaders]
        )
        super().__init__(source, first.device, 0, first.prefetch)
        self.num_workers = first.num_workers
        for loader in loaders:
            loader.shared = self

    def read(self, loader: MultiEpoch, step: int) -> Batch | ConfigError:
        lengths, index = self.source.lengths, self.loaders.index(loader)
        epoch, offset = divmod(step, lengths[index])
        return self._read(epoch * sum(lengths) + sum(lengths[:index]) + offset, loader.source.dataset, step)


@dataclass
class _InTurn(Source):
    """An epoch of each source, and then the next epoch of each."""

    sources: list[Source] = field(kw_only=True)

    @property
    def lengths(self) -> list[int]:
        return [source.order.steps_per_epoch for source in self.sources]

    def __getitem__(self, step: int) -> Batch:
        lengths, index = self.lengths, 0
        epoch, offset = divmod(step, sum(lengths))
        while offset >= lengths[index]:
            offset, index = offset - lengths[index], index + 1
        self.sources[index].reading = self.reading
        return self.sources[index][epoch * lengths[index] + offset]
