"""The order in which a corpus is read, from the weights of its sources."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, TypedDict

import numpy as np

from runner.assembly.data.length import clock_for
from runner.assembly.data.ramp import batch_sizes, make_ramp
from runner.assembly.experiment import Components
from runner.config.checks import read_as
from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.loader.mixture import MixedOrder, Mixture
from runner.loader.order import Order
from runner.optim.curves import CURVES
from runner.optim.phases import Chain, read_pieces
from runner.protocols import MixedSource

log = logging.getLogger(__name__)
_FACT = "mixture"


class Period(TypedDict):
    """The weights from one step on. run.json keeps them, since a source's position follows from all earlier ones."""

    step: int
    weights: dict[str, list[list[Any]]]  # by source, the kind, start, end and steps of each phase


class SourcePlan(TypedDict):
    name: str
    documents: int
    held_out: int  # documents
    tokens: int
    trained: int  # tokens, over the whole run
    share: float
    repeats: float


@dataclass(frozen=True)
class _Phased:
    phases: Sequence[Any] | Mapping[str, Any]


class _Weights:
    def __init__(self, periods: Sequence[Period], last_step: int) -> None:
        self.periods, self.last_step = periods, last_step
        self.names = list(dict.fromkeys(name for period in periods for name in period["weights"]))

    def __call__(self, start: int, stop: int) -> np.ndarray:
        steps = np.arange(start, stop).clip(max=self.last_step)  # Workers read beyond the end.
        weights = np.zeros((len(steps), len(self.names)))
        for period in self.periods:
            now = steps >= period["step"]
            for column, name in enumerate(self.names):
                weights[now, column] = _values(period["weights"].get(name, []), steps[now])
        if len(empty := steps[weights.sum(1) == 0]):
            raise ConfigError(f"data.sources: every weight is 0 at step {empty[0]}. Give one a weight above 0 there.")
        return weights


def order_mixture(components: Components, sources: Sequence[MixedSource], step: int) -> tuple[Order, Clock]:
    """The order of a corpus for a process that starts at `step`, and the run's length."""
    settings, batch = components.settings, batch_sizes(components)[0]
    if components.blueprint.sampler:
        raise ConfigError("sampler: the weights of data.sources decide the order of a corpus. Use sampler=shuffle.")
    windows = sum(source.size for source in sources if source.weight != 0)
    size = max(windows // batch, 1) * batch
    ramp = make_ramp(components, None)
    clock = clock_for(settings, Order(size, batch, ramp=ramp), components.train, components.facts, step)
    weights = {source.name: _phases(source, clock) for source in sources}
    periods: list[Period] = [period for period in components.facts.known.get(_FACT, ()) if period["step"] < step]
    if not periods or periods[-1]["weights"] != weights:
        periods.append({"step": step if periods else 0, "weights": weights})
    components.facts.known[_FACT] = periods
    at, by_name = _Weights(periods, clock.total_steps - 1), {source.name: source for source in sources}
    mixture, present = Mixture(at, len(at.names), batch, ramp), [by_name.get(name) for name in at.names]
    order = MixedOrder(size, batch, settings.seed, settings.loader.shuffle, mixture=mixture, sources=present, ramp=ramp)
    for row in source_plans(order, components.train, clock):
        log.info(
            f"data.sources.{row['name']}: {row['tokens']:,} tokens in {row['documents']:,} documents, and "
            f"{row['held_out']:,} more held out; {row['share']:.1%} of the run, in {row['repeats']:.3g} passes."
        )
    return order, clock


def source_plans(order: Order | None, corpus: Any, clock: Clock) -> list[SourcePlan]:
    if not isinstance(order, MixedOrder):
        return []
    drawn, context = order.mixture.drawn_before(clock.total_steps).tolist(), corpus.tokens_per_sample
    return [
        {
            "name": source.name,
            "documents": source.documents,
            "held_out": source.held_out,
            "tokens": source.tokens,
            "trained": count * context,
            "share": count / sum(drawn),
            "repeats": count / source.size,
        }
        for source, count in zip(order.sources, drawn, strict=True)
        if source
    ]


def _phases(source: MixedSource, clock: Clock) -> list[list[Any]]:
    if not isinstance(source.weight, Mapping):
        weight = source.size if source.weight is None else source.weight
        return [["constant", weight, weight, None]]
    key = f"data.sources.{source.name}.weight"
    pieces = read_pieces(f"{key}.phases", read_as(key, _Phased, dict(source.weight)).phases, clock)
    for concern in Chain(pieces, clock, f"{key}.phases").concerns(key):
        log.warning(concern)
    return [list(astuple(piece)[1:]) for piece in pieces]


def _values(phases: Sequence[Sequence[Any]], steps: np.ndarray) -> np.ndarray:
    values, begins = np.zeros(len(steps)), 0
    for kind, start, end, length in phases:
        inside = (steps >= begins) & (steps < begins + length) if length is not None else steps >= begins
        progress = () if kind == "constant" else (steps[inside] - begins).tolist()
        values[inside] = start if kind == "constant" else [CURVES[kind](start, end, n / length) for n in progress]
        begins += length or 0
    return values
