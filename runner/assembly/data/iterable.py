"""The clock, the checks and the loaders of a stream (an IterableDataset). Imported only if a run has one."""

import logging
from dataclasses import dataclass

from runner.assembly.data.length import clock_for
from runner.assembly.data.ramp import batch_sizes
from runner.assembly.experiment import Components, make_clock
from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.loader.augment import Augment
from runner.loader.iterable.cutting import StreamSource
from runner.loader.iterable.loader import SAME_ON_ALL_RANKS, StreamLoader
from runner.loader.iterable.stream import Place, Stream
from runner.loader.order import Order
from runner.parallel.group import Group

log = logging.getLogger(__name__)
MOST_SCORED = 100_000  # samples, beyond which a stream with no length counts as endless
DEFAULT_LOADERS = ("runner.loader.choose.choose", "runner.loader.multi_epoch.MultiEpoch")


@dataclass(frozen=True)
class NoEpochs(Clock):
    """The clock of a stream with no length. The whole run is one epoch, and no setting may be given in epochs."""

    def require_epochs(self, what: str) -> None:
        raise ConfigError(
            f"{what} counts in epochs, and data.train is a stream with no length, so it has no epochs. Give it in "
            "steps, or give the stream a __len__."
        )


@dataclass(frozen=True)
class StreamOrder(Order):
    has_length: bool = True  # Without one, `size` is that of a batch.

    @property
    def fixed_batch_size(self) -> int | None:
        """Without a length, nobody knows which steps have a pass's short last batch."""
        return self.batch_size if self.has_length or self.drop_last else None

    def describe(self) -> str:
        if self.has_length:
            return f"a stream of {super().describe()}"
        return f"batches of {self.batch_size} from a stream with no length, so the whole run counts as one epoch"


def order_stream(components: Components, step: int = 0) -> tuple[Order, Clock]:
    """The order of a training stream for a process that starts at `step`, and the run's length."""
    stream: Stream = components.train
    settings, loader, trainer = components.settings, components.settings.loader, components.settings.trainer
    if components.blueprint.sampler:
        raise ConfigError(
            f"sampler: it picks samples by index, and data.train is a stream ({stream.name}), which has its own "
            "order. Leave the sampler out, and shuffle or weight inside the stream."
        )
    _check_loader(components, stream)
    size, has_length = stream.length or loader.batch_size, stream.length is not None
    order = StreamOrder(size, loader.batch_size, settings.seed, False, loader.drop_last, has_length=has_length)
    if has_length:
        clock = clock_for(settings, order, stream, components.facts, step)
    elif trainer.max_tokens and stream.tokens_per_sample and not loader.drop_last:
        raise ConfigError(
            "trainer.max_tokens needs batches of one size, and a stream with no length may end with a short one. "
            "Set loader.drop_last=true."
        )
    elif not (trainer.max_steps or trainer.max_tokens):
        raise ConfigError(
            f"trainer.max_steps is needed: data.train is an IterableDataset ({stream.name}) with no length, so it has "
            "no epochs. Set it, or give the data set a __len__ (and __getitem__, if it can be read by index)."
        )
    else:
        steps = clock_for(settings, order, stream, components.facts, step).total_steps
        clock = NoEpochs(steps, steps)
        if loader.drop_last:
            make_clock(settings, stream.count(size, settings.seed).offset, stream)  # It refuses too few.
    _announce(components, stream)
    return order, clock


def require_one_stream(stream: Stream, group: Group) -> None:
    """Every rank calls this, outside `group.together`."""
    found = group.gather((stream.head, stream.length, stream.repeats))
    if group.size > 1 and any(repeats is False for *_, repeats in found):
        raise ConfigError(
            f"{stream.key}: {stream.name} gives different samples each time it is read, so the ranks cannot agree on "
            "its samples. Give its own generators a fixed seed, draw from the global ones, or set launcher.nproc=1."
        )
    if len(set(found)) > 1:
        raise ConfigError(f"{stream.key}: {stream.name} gives each rank other samples. {SAME_ON_ALL_RANKS}")


def training_loader(components: Components, order: Order, augment: Augment, group: Group) -> StreamLoader:
    loader = _loader(components, StreamSource(components.train, order, components.collate, augment), group)
    loader.may_differ = components.facts.data_may_differ
    return loader


def scored_end(components: Components, stream: Stream, limit: int | None) -> Place:
    """Where validation stops: at the stream's end, or after `limit` samples."""
    _check_loader(components, stream)
    end = _scored(components, stream, limit)
    if not (end.offset and stream.count(1).offset):
        raise stream.used_up()
    return end


def scoring_loader(components: Components, stream: Stream, order: Order, end: Place, group: Group) -> StreamLoader:
    source = StreamSource(stream, order, components.collate_for(stream), repeats=True, end=end)
    return _loader(components, source, group)


def _scored(components: Components, stream: Stream, limit: int | None) -> Place:
    settings, most = components.settings, stream.length or MOST_SCORED
    seed, batches = settings.seed, settings.trainer.val_batches
    if limit is None:
        if (end := stream.count(most + 1, seed)).offset <= most:
            return end
        if stream.length:
            log.warning(
                f"{stream.key} has more than the {most:,} samples that its __len__ states. Only that many are scored."
            )
            return stream.count(most, seed)
        if batches is None:
            raise ConfigError(
                f"{stream.key}: {stream.name} has no length, and no end within {most:,} samples. Give it a __len__ or "
                "an end, or set trainer.val_batches to score only that many batches."
            )
        limit = batches * (settings.loader.val_batch_size or batch_sizes(components)[0])
    if (end := stream.count(limit, seed)).offset == limit != stream.length:
        log.info(f"trainer.val_batches: the first {limit:,} samples of {stream.key} are scored.")
    return end


def _check_loader(components: Components, stream: Stream) -> None:
    if (name := components.blueprint.loader.name) not in DEFAULT_LOADERS:
        raise ConfigError(f"loader: {name} reads batches by index, and {stream.key} is a stream. Use loader=default.")


def _loader(components: Components, source: StreamSource, group: Group) -> StreamLoader:
    part, workers = components.blueprint.loader, components.settings.loader.num_workers
    part = part.with_arguments(_target_=f"{StreamLoader.__module__}.{StreamLoader.__name__}")
    loader: StreamLoader = part.make({}, source, group.device, None if workers == "auto" else workers)
    loader.group = group
    return loader


def _announce(components: Components, stream: Stream) -> None:
    settings, why = components.settings, stream.why_replayed
    resume = f"replays the pass so far, since {why}" if why else "verifies its own state, and replays if that is wrong"
    words = [f"data.train is a stream, read in its own order whatever loader.shuffle says. A resume {resume}."]
    if stream.not_copied:
        words.append(f"It cannot be copied ({stream.not_copied}), so no loader worker reads it.")
    elif settings.loader.num_workers not in ("auto", 0, 1):
        words.append("Only one loader worker reads it, because more would change its order.")
    if stream.length is None and components.val is not None and not settings.trainer.val_every_steps:
        words.append("It has no epochs, so validation comes only at the end: trainer.val_every_steps changes that.")
    log.info(" ".join(words))
    if stream.repeats is False:
        log.warning(
            f"data.train: {stream.name} is not reproducible: two readings began with different samples. The run "
            "cannot be repeated or resumed exactly, and if reading uses samples up, those read before the first step "
            "are lost. If it makes a new unseeded generator as it is read, keep one as an attribute instead, or draw "
            "from the global ones. runner seeds both."
        )
