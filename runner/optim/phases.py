"""A policy made of pieces that run one after another."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from runner.config.checks import Count, NonNegative, Positive, Share, read_as
from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.optim.curves import CURVES


@dataclass(frozen=True)
class Piece:
    key: str  # where the config has it
    kind: str
    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        if self.kind == "exponential" and min(self.start, self.end) <= 0:
            raise ConfigError(f"{self.key}: an exponential phase cannot start or end at 0 or less. Use a small value.")


class Chain:
    def __init__(self, pieces: Sequence[Piece], clock: Clock, key: str, scale: float = 1.0) -> None:
        self.pieces, self.clock, self.scale = pieces, clock, scale
        self.starts = [0, *accumulate(piece.steps for piece in pieces)]
        if self.starts[-1] < clock.total_steps:
            raise ConfigError(
                f"{pieces[-1].key if pieces else key}: the schedule ends after {self.starts[-1]} steps "
                f"({self.starts[-1] / clock.steps_per_epoch:g} epochs), but the run has {clock.total_steps}.\n"
                "Lengthen the last phase, or lower trainer.epochs or trainer.max_steps."
            )

    def __call__(self, step: int) -> float:
        index = bisect_right(self.starts, step) - 1
        piece = self.pieces[index]
        progress = (step - self.starts[index]) / piece.steps
        return self.scale * CURVES[piece.kind](piece.start, piece.end, progress)

    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value in the run."""
        last = self.clock.total_steps - 1
        values = [self(min(max(step, 0), last)) for start in self.starts for step in (start - 1, start)]
        return min(values), max(values)

    def concerns(self, key: str = "lr_policy") -> list[str]:
        length, total = self.starts[-1], self.clock.total_steps
        return [f"{key}: the run ends at step {total} of a schedule of {length}."] if length > total else []


@dataclass(frozen=True)
class Phase:
    kind: Literal["linear", "cosine", "exponential", "constant"]
    start: NonNegative | None = None  # None: where the phase before ended, or 1
    end: NonNegative | None = None
    steps: Count | None = None
    epochs: Positive | None = None
    share: Share | None = None


@dataclass(frozen=True)
class AbsolutePhase(Phase):
    """Of a schedule, whose values multiply nothing and may be negative."""

    start: float | None = None
    end: float | None = None


class Phases(Chain):
    """`phases` is a list or a named map of `Phase` fields. Their `start` and `end` multiply `lr`."""

    def __init__(self, clock: Clock, lr: NonNegative, phases: Sequence[Any] | Mapping[str, Any]) -> None:
        super().__init__(read_pieces("lr_policy.phases", phases, clock), clock, "lr_policy.phases", lr)


def read_pieces(
    parent: str, phases: Sequence[Any] | Mapping[str, Any], clock: Clock, kind: type[Phase] = Phase
) -> list[Piece]:
    named = phases.items() if isinstance(phases, Mapping) else enumerate(phases)
    entries = [(f"{parent}.{name}", entry) for name, entry in named if entry is not None]
    pieces: list[Piece] = []
    reached = 0.0  # unrounded, so that shares which add up to 1 end exactly with the run
    for key, entry in entries:
        phase = read_as(key, kind, entry)
        length = _length(key, phase, clock)
        if length is None and key != entries[-1][0]:
            raise ConfigError(f"{key} has no length. Give it steps, epochs or share.")
        if kind is AbsolutePhase and phase.start is None and not pieces:
            raise ConfigError(f"{key}.start is missing. Give the value that the schedule begins at.")
        done = round(reached)
        reached = max(reached, clock.total_steps) if length is None else reached + length
        start = phase.start if phase.start is not None else pieces[-1].end if pieces else 1.0
        pieces.append(Piece(key, phase.kind, start, _end(key, phase, start), round(reached) - done))
    return pieces


def _length(key: str, phase: Phase, clock: Clock) -> float | None:
    if phase.epochs:
        clock.require_epochs(f"{key}.epochs")
    units = ((phase.steps, 1), (phase.epochs, clock.steps_per_epoch), (phase.share, clock.total_steps))
    lengths = [amount * unit for amount, unit in units if amount is not None]
    if len(lengths) > 1:
        raise ConfigError(f"{key} has several lengths. Keep one of steps, epochs and share.")
    return lengths[0] if lengths else None


def _end(key: str, phase: Phase, start: float) -> float:
    if phase.kind == "constant":
        if phase.end not in (None, start):
            raise ConfigError(f"{key}.end: a constant phase stays at its start ({start}). Leave end out.")
        return start
    if phase.end is None:
        what = "value" if isinstance(phase, AbsolutePhase) else "multiple of optimizer.lr"
        raise ConfigError(f"{key}.end is missing. Give the {what} that the phase ends at.")
    return phase.end
