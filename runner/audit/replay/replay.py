"""Choosing the steps to take again, and drawing the conclusions."""

import json
import math
import secrets
import shutil
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from runner.audit.replay.inspection import Findings, Inspection, Swaps
from runner.audit.replay.spikes import FEWEST, UNUSUAL, Usual, usual_before, worst_step
from runner.audit.rerun import Past, Reran
from runner.audit.session import RESULT
from runner.engine.layers import Layer
from runner.errors import ConfigError, RunError
from runner.protocols import Row
from runner.store.losses import first_difference
from runner.system.files import finite, write_text

Cause = Literal["data", "weights"]
_FURTHEST = 16  # steps before the replayed one, at which the ordinary one may lie
_MARGIN = 2  # steps. The update that spoils the weights comes before the loss that shows it.


@dataclass
class Replay:
    """What `runner.replay` has found. `print` shows it as the command does."""

    step: int
    loss: float | None
    recorded_loss: float | None
    first_difference: int | None  # the first of the replayed steps whose loss is not the recorded one
    samples: list[Row]  # worst first, each with `index`, `loss` and where it comes from
    layers: list[Layer]
    cause: Cause | None
    start: int  # the step that the replay began at
    usual: Usual | None  # the recorded losses before the step
    why_no_losses: str  # of the samples
    ordinary_step: int | None
    ordinary_layers: list[Layer]
    swaps: Swaps | None
    rates: dict[int, float]  # the learning rate of each step from the ordinary one to this
    logged: list[dict[str, float]] = field(default_factory=list)  # by new callbacks
    directory: Path | None = None  # with what new callbacks have logged and written

    @property
    def repeats(self) -> bool:
        return self.first_difference is None

    @property
    def first_not_finite(self) -> tuple[str, str] | None:
        """The layer and its measure, in the order of the arithmetic: forward, backward, and then the update."""
        stages = ("max_output", self.layers), ("grad_norm", self.layers[::-1]), ("update_ratio", self.layers)
        found = ((layer.name, kind) for kind, layers in stages for layer in layers if _is_broken(getattr(layer, kind)))
        return next(found, None)

    def as_json(self) -> dict[str, Any]:
        found = asdict(self) | {"usual": self.usual and self.usual._asdict(), "first_not_finite": self.first_not_finite}
        return json.loads(json.dumps(found, default=str), parse_constant=lambda _: None)

    def __str__(self) -> str:
        from runner.audit.replay.view import describe

        return describe(self)


def replay(past: Past, step: int | Literal["worst"], through: int | None = None, pdb: bool = False) -> Replay:
    step = _chosen(past, step, through)
    start, ordinary = _plan(past, step)
    earlier = [each for each in past.checkpoints if each < step]
    older = (max(earlier), past.checkpoints[max(earlier)]) if earlier else None
    last = max(step, through or 0, ordinary or 0)
    with past.rerun(start, last + 1, Inspection(step, ordinary, older, pdb)) as reran:
        found: Findings | None = next(filter(None, reran.results), None)
        differs = first_difference(reran.losses, past.losses)
        if found is None:
            raise RunError(
                f"The replay ended before step {step}, so it does not repeat the run. Its first other loss is at "
                f"step {differs}."
            )
        usual = usual_before(past.losses or reran.losses, min(step, ordinary + 1 if ordinary is not None else step))
        result = Replay(
            step=step,
            loss=reran.losses.get(step),
            recorded_loss=past.losses.get(step),
            first_difference=differs,
            samples=found.samples if found.why_no_losses else sorted(found.samples, key=_badness, reverse=True),
            layers=found.layers[step],
            cause=blame(found.swaps, usual) if found.swaps else None,
            start=start,
            usual=usual,
            why_no_losses=found.why_no_losses,
            ordinary_step=ordinary if ordinary in found.layers else None,
            ordinary_layers=found.layers.get(ordinary, []) if ordinary is not None else [],
            swaps=found.swaps,
            rates=found.rates,
        )
        if past.new_callbacks:
            result.logged, result.directory = _keep(past, reran, range(step, (through or step) + 1))
        return result


def _chosen(past: Past, step: int | str, through: int | None) -> int:
    if step == "worst":
        if (worst := worst_step(past.losses, past.record)) is None:
            why = f"has taken only {past.steps} steps" if past.steps <= FEWEST else "is from before format 5"
            raise ConfigError(f"--step worst needs each step's loss, and {past.run.path} {why}. Give a step's number.")
        step = worst
    # A run that has failed did not finish the step that it failed in.
    last = min(past.steps - (past.record["status"] != "failed"), past.record["total_steps"] - 1)
    if not (isinstance(step, int) and 0 <= step <= last):
        raise ConfigError(f'--step: {past.run.path} has taken the steps 0 to {last}. Give one of those, or "worst".')
    if through is not None and not step <= through <= last:
        raise ConfigError(f"--through: give a step from {step} to {last}.")
    return step


def _plan(past: Past, step: int) -> tuple[int, int | None]:
    """The step to start from, and an ordinary one to compare with. That takes at most a few more steps."""
    earliest = max(step - _FURTHEST, 0)
    usual = usual_before(past.losses, earliest) or usual_before(past.losses, step)
    calm = [each for each in range(earliest, step) if not usual or usual.allows(past.losses.get(each, usual.level))]
    wanted = max(calm[-1] - _MARGIN if calm else earliest, earliest)
    start = max([each for each in past.starts if earliest <= each <= wanted], default=past.start_for(step))
    ordinary = max(wanted, past.legs(start, step + 1)[-1][0])
    return start, ordinary if ordinary < step else step + 1 if step + 1 < past.steps else None


def blame(swaps: Swaps, usual: Usual | None) -> Cause | None:
    """None if the loss is ordinary, or if neither the batch nor the weights give much of its rise alone."""
    if not math.isfinite(swaps.others_now):
        return "weights"
    if usual is None:
        level = swaps.others_now if swaps.others_earlier is None else swaps.others_earlier
        usual = Usual(level, abs(level) / UNUSUAL)
    if usual.allows(swaps.this_now):
        return None
    by_data = swaps.this_now - swaps.others_now
    if swaps.this_earlier is not None and swaps.others_earlier is not None:
        by_data = swaps.this_earlier - swaps.others_earlier
    if math.isnan(by_data):
        return "data"
    by_weights = swaps.others_now - usual.level
    if max(by_data, by_weights) < 2 * usual.deviation:
        return None
    return "data" if by_data > by_weights else "weights"


def _keep(past: Past, reran: Reran, steps: range) -> tuple[list[dict[str, float]], Path]:
    """Keeps what new callbacks have made, outside the run."""
    known = {name for row in past.run.rows() for name in row} - {"iter"}
    rows = ({name: value for name, value in row.items() if name not in known} for row in reran.logged)
    logged = [row for row in rows if len(row) > 1 and row["iter"] in steps]
    directory = Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-replay-{secrets.token_hex(3)}").absolute()
    ours = {"run.json", "checkpoints", "code", ".lock", RESULT}

    def unwanted(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name in ours] if Path(folder) == reran.directory else []

    shutil.copytree(reran.directory, directory, ignore=unwanted)
    write_text(directory / "metrics.jsonl", "".join(json.dumps(finite(row), sort_keys=True) + "\n" for row in logged))
    return logged, directory


def _badness(sample: Row) -> float:
    return math.inf if math.isnan(sample["loss"]) else sample["loss"]


def _is_broken(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)
