"""`runner verify`: training from one checkpoint to the next again, and comparing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from runner.audit.rerun import Past
from runner.audit.states import state_differences
from runner.checkpoint.files import Damaged, read_checkpoint, step_of
from runner.errors import ConfigError
from runner.store.losses import first_difference
from runner.system.terminal import printable


@dataclass
class Verified:
    """The steps between two checkpoints."""

    start: int
    stop: int
    problem: str | None  # None: they repeat bit for bit

    def __str__(self) -> str:
        return printable(f"Steps {self.start} to {self.stop - 1}: {self.problem or 'the same bits.'}")


@dataclass
class Verification:
    """What `runner.verify` has found. It is true if all stretches repeat."""

    stretches: list[Verified]

    def __bool__(self) -> bool:
        return not any(stretch.problem for stretch in self.stretches)

    def __str__(self) -> str:
        return "\n".join(map(str, self.stretches))


def verify(past: Past, everything: bool = False) -> Iterator[Verified]:
    if not (stretches := list(pairwise(past.starts))):
        raise ConfigError(
            f"{past.run.path} has no checkpoint that could be reached from an earlier one or from step 0."
            f"{past.run.cleaning_note()}"
        )
    for start, stop in stretches if everything else stretches[-1:]:
        try:
            yield Verified(start, stop, _problem(past, start, stop))
        except Damaged as error:
            yield Verified(start, stop, str(error))


def _problem(past: Past, start: int, stop: int) -> str | None:
    if start in past.checkpoints:
        read_checkpoint(past.checkpoints[start])  # which verifies its checksums
    files = dict.fromkeys([past.checkpoints[stop], *[past.run.best] * (step_of(past.run.best) == stop)])
    stored = {path: read_checkpoint(path) for path in files}  # now, because a run that goes on may delete them
    with past.rerun(start, stop, saves=True) as reran:
        step = first_difference(reran.losses, past.losses)
        if step is not None:
            losses = f"The loss of step {step} is {reran.losses[step]!r}, and the run recorded {past.losses[step]!r}."
        else:
            losses = "All losses are the recorded ones." if reran.losses.keys() & past.losses.keys() else ""
        if reran.checkpoint is None:
            return f"the steps did not get that far. {losses}".strip()
        again = read_checkpoint(reran.checkpoint)
        for path, content in stored.items():
            if found := list(state_differences(content, again)):
                (name, how), more = found[0], f", and so do {len(found) - 1} more entries" * (len(found) > 1)
                return f"{path.name} differs in {name}: {how}{more}. {losses}".strip()
    return None if step is None else f"the checkpoint is the same, but not the record. {losses}"
