"""Narrowing down the step: by the recorded losses, by the checkpoints, and then by taking the steps between again."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from runner.audit.diff.locate import Comparison, Place, Stage, paired
from runner.audit.diff.probe import Probe, Probed, Trace
from runner.audit.diff.records import Differences, differences
from runner.audit.diff.shelf import Shelf, normalized
from runner.audit.diff.sizes import Size
from runner.audit.rerun import Past
from runner.audit.states import how_different, state_differences
from runner.checkpoint.attributes.encoding import digest
from runner.checkpoint.files import read_checkpoint
from runner.errors import ConfigError, RunError, listed
from runner.protocols import Row
from runner.store.losses import first_difference

log = logging.getLogger(__name__)


@dataclass
class Diff:
    """What `runner.diff` has found. `print` shows it as the command does."""

    runs: tuple[str, str]
    steps: tuple[int, int]  # that each has taken
    differences: Differences
    start: int = 0  # the last checkpoint at which both states are equal, or 0
    step: int | None = None  # at which they first compute another value; without a `stage`, the latest it can be
    stage: Stage | None = None
    layer: str | None = None
    tensor: str | None = None
    size: Size | None = None
    detail: str = ""
    samples: list[Row] = field(default_factory=list)  # that differ, each with `index` and where it comes from
    gradient_distance: float | None = None  # at `step`: the norm of the gradients' difference, over that of A's
    loss_step: int | None = None  # the first whose recorded losses differ
    losses: tuple[float, float] | None = None  # at that step
    repeats: bool = True  # False: a run cannot be taken again here, so all this comes from the records
    notes: list[str] = field(default_factory=list)  # what could not be compared, and why

    @property
    def equal(self) -> bool:
        """Whether they compute the same in all the steps that both have taken."""
        return self.step is None

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self), default=str), parse_constant=lambda _: None)

    def __str__(self) -> str:
        from runner.audit.diff.view import describe

        return describe(self)


class NoRepeat(Exception):
    """A run's steps cannot be had again here."""


@dataclass
class _Again:
    """One run's steps, taken again."""

    losses: dict[int, float]
    legs: list[Probed]
    trace: Trace

    def digests(self, step: int) -> dict[str, int]:
        leg = next(leg for leg in reversed(self.legs) if leg.start <= step)
        at = step - leg.start
        return {kind: series[at] for kind, series in leg.digests.items() if at < len(series) and series[at]}


def diff(one: Past, other: Past) -> Diff:
    return _Search(one, other).run()


class _Search:
    def __init__(self, one: Past, other: Past) -> None:
        self.pasts, self.shared = {"A": one, "B": other}, min(one.steps, other.steps)
        if not self.shared:
            raise ConfigError(f"{(other if one.steps else one).run.path} has taken no step yet.")
        self.found = Diff((str(one.run.path), str(other.run.path)), (one.steps, other.steps), differences(one, other))
        self.latest: int | None = None  # The records show that they have parted by this step.
        self.in_checkpoints = ""  # what differs in the earliest checkpoints that are not equal

    def run(self) -> Diff:
        found, (one, other) = self.found, self.pasts.values()
        if (step := first_difference(one.losses, other.losses)) is not None:
            self.latest, found.loss_step, found.losses = step, step, (one.losses[step], other.losses[step])
        self._compare_checkpoints()
        if found.start < self.shared:
            try:
                with TemporaryDirectory(prefix="runner-") as folder:
                    self._take_again(Shelf(Path(folder)))
            except NoRepeat as reason:
                if self.latest is None and not (found.start or one.losses.keys() & other.losses.keys()):
                    raise ConfigError(f"{reason} The runs' records have nothing to compare either.") from reason
                found.step, found.detail, found.repeats = self.latest, self.in_checkpoints, False
                found.notes.append(f"{reason} So only the records are compared.")
        if found.equal and one.steps == other.steps:
            first, second = (past.record.get("metrics", {}) for past in (one, other))
            if names := [name for name in first if second.get(name, first[name]) != first[name]]:
                found.notes.append(
                    f"Their scores differ all the same: {listed(names)}. Look at the validation data, the metrics "
                    "and ema, which no step of training depends on."
                )
        return found

    def _compare_checkpoints(self) -> None:
        one, other = self.pasts.values()
        last = self.shared if self.latest is None else self.latest
        for step in sorted((s for s in one.checkpoints.keys() & other.checkpoints.keys() if s <= last), reverse=True):
            try:
                first, second = (read_checkpoint(past.checkpoints[step]) for past in (one, other))
            except ConfigError as error:  # It is damaged, or its run has deleted it since.
                self.found.notes.append(f"The checkpoints after {step} steps are not compared. {error}")
                continue
            if difference := _first_other_weight(first["model"], second["model"]):
                self.latest = max(step - 1, 0)
            elif not (difference := next(state_differences(first | {"model": {}}, second | {"model": {}}), None)):
                self.found.start = step
                return
            self.in_checkpoints = f"The checkpoints after {step} steps differ in {': '.join(difference)}."

    def _take_again(self, shelf: Shelf) -> None:
        found, last = self.found, self.shared - 1 if self.latest is None else self.latest
        agains = self._both(Probe(last, shelf))
        step = self._first_other_step(agains, last)
        if step is not None and step < last:
            agains = self._both(Probe(step, shelf))
        comparison = _comparison(agains, last if step is None else step)
        if place := comparison.at_start():  # No step has changed that tensor, or its digest would have differed.
            step = found.start
        elif step is None:
            if self.latest is not None:
                raise NoRepeat(
                    "Taken again, the runs compute the same, though their records differ. `runner verify` tells which "
                    "of them does not repeat."
                )
            return
        else:
            place = comparison.in_step(step == 0) or Place("update", None, "the state after the update")
            found.gradient_distance = comparison.gradient_distance()
            if place.stage not in ("start", "data"):
                place = self._refined(place, comparison, agains, Probe(step, shelf, eagerly=True))
        found.step = step
        vars(found).update(vars(place))

    def _refined(self, place: Place, comparison: Comparison, agains: list[_Again], probe: Probe) -> Place:
        """Compiled code shows no layers, so the step is taken once more without it."""
        notes, traces = self.found.notes, [again.trace for again in agains]
        if not comparison.is_cut_alike:
            cuts = [f"{len(trace.cut[0])} pass(es) on each of {len(trace.cut)} process(es)" for trace in traces]
            notes.append(
                f"A cuts the batch into {cuts[0]}, and B into {cuts[1]}. So single layers' outputs are not compared, "
                "only the samples, the loss, the gradients and the weights."
            )
        elif any(trace.is_compiled for trace in traces):
            eager = [
                self._again(name, probe) if again.trace.is_compiled else again
                for name, again in zip(self.pasts, agains, strict=True)
            ]
            if finer := _comparison(eager, probe.step).in_step(probe.step == 0):
                notes.append(f"To see its layers, step {probe.step} was taken without trainer.compile.")
                return finer
            notes.append(f"Without trainer.compile, step {probe.step} is the same in both: compiling makes them part.")
        return place

    def _first_other_step(self, agains: list[_Again], last: int) -> int | None:
        one, other = agains
        by_loss = first_difference(one.losses, other.losses)
        for step in range(self.found.start, last + 1):
            theirs = other.digests(step)
            if step == by_loss or any(theirs.get(kind, own) != own for kind, own in one.digests(step).items()):
                return step
        return None

    def _both(self, probe: Probe) -> list[_Again]:
        agains, reasons = [], []
        for name in self.pasts:
            try:
                agains.append(self._again(name, probe))
            except NoRepeat as reason:
                reasons.append(str(reason))
        if reasons:
            raise NoRepeat(" ".join(reasons))
        return agains

    def _again(self, name: str, probe: Probe) -> _Again:
        past = self.pasts[name]
        try:
            start = past.start_for(self.found.start)
            steps = f"the steps {start} to {probe.step}" if start < probe.step else f"step {start}"
            log.info(f"Taking {steps} of {name} again.")
            # A watcher keeps what it is attached to, which must be freed before the other run is set up.
            with past.rerun(start, probe.step + 1, Probe(probe.step, probe.shelf, probe.eagerly)) as reran:
                losses, legs = reran.losses, reran.results
        except (ConfigError, RunError) as error:
            raise NoRepeat(f"{name} cannot be taken again here: {str(error).rstrip('.')}.") from error
        exact = {step: loss for step, loss in losses.items() if not (probe.eagerly and step == probe.step)}
        if (step := first_difference(exact, past.losses)) is not None:
            raise NoRepeat(
                f"{name} no longer repeats here: its step {step} now has the loss {losses[step]!r}, and recorded "
                f"{past.losses[step]!r}. Its data, the packages or the hardware may have changed since."
                + " If B was given other objects than A, pass them as given_b."
                * bool(past.objects)
            )
        if legs[-1].trace is None:
            raise NoRepeat(f"{name} no longer repeats here: it now ends before step {probe.step}.")
        return _Again(losses, legs, legs[-1].trace)


def _comparison(agains: list[_Again], step: int) -> Comparison:
    one, other = agains
    return Comparison(one.trace, other.trace, (one.losses.get(step), other.losses.get(step)))


def _first_other_weight(one: dict[str, Any], other: dict[str, Any]) -> tuple[str, str] | None:
    """Its name in `one`, and how it differs."""
    first, second = (
        {name: digest(normalized(value)) for name, value in weights.items() if isinstance(value, Tensor)}
        for weights in (one, other)
    )
    for name, theirs in paired(first, second).items():
        if first[name] != second[theirs]:
            return name, how_different(one[name], other[theirs]) or "other values"
    return None
