"""What it costs to keep every step's loss, and how many steps a replay takes."""

import io
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import runner
from benchmarks.alternating import TURN
from benchmarks.workload import Workload, now
from runner.cli import main
from runner.models.mlp import MLP
from runner.stats.reporter import Reporter

_WARM_UP = 2  # turns


def losses(repeats: int) -> None:
    """One run keeps its losses only in every second turn. Each round has 20 pairs of turns."""
    advance, keep = Reporter.advance, Reporter.step_losses
    ends: list[float] = []
    spent: defaultdict[int, float] = defaultdict(float)  # seconds, by turn

    def timed(reporter: Reporter, losses: Mapping[int, float]) -> None:
        if (turn := len(ends)) % 2:
            began = now()
            keep(reporter, {step: losses[step] for step in losses})  # Collecting them is a part of the work.
            spent[turn] += now() - began

    def ticking(reporter: Reporter, step: int) -> None:
        advance(reporter, step)
        if step % TURN == 0:
            ends.append(now())

    with tempfile.TemporaryDirectory() as run, patch.multiple(Reporter, advance=ticking, step_losses=timed):
        _train(run, TURN * (_WARM_UP + 40 * repeats))
    turns = [(ends[n - 1] - ends[n - 2], ends[n] - ends[n - 1], spent[n]) for n in range(_WARM_UP + 1, len(ends), 2)]
    whole, keeping = (statistics.median(turn[part] for turn in turns) / TURN * 1e6 for part in (1, 2))
    low, ratio, high = statistics.quantiles([without / kept for without, kept, _ in turns])
    print("| µs a step | of that, keeping its loss | share | speed with it over speed without | quartiles |")
    print("|---|---|---|---|---|")
    print(f"| {whole:.0f} | {keeping:.2f} | {keeping / whole:.2%} | {ratio:.3f} | {low:.3f} to {high:.3f} |")


def replays(repeats: int) -> None:
    """These are counts, so one round is enough."""
    print(
        "| Step | Steps since its checkpoint | Steps taken | More | Forward passes, in batches |\n|---|---|---|---|---|"
    )
    for step, since, taken, batches in replay_counts(1000, 250, (100, 250, 251, 260, 499, 999)):
        print(f"| {step} | {since} | {taken} | {taken - since} | {batches:.0f} |", flush=True)


def replay_counts(length: int, every: int, steps: Sequence[int]) -> Iterator[tuple[int, int, int, float]]:
    """For each step: how far it is from its checkpoint, and the updates and batches of samples of its replay."""
    counts: Counter[str] = Counter()

    def forward(module: object, inputs: Any, output: Any) -> None:
        counts["samples"] += len(output) if isinstance(module, MLP) else 0

    with tempfile.TemporaryDirectory() as run:
        batch = _train(run, length, f"checkpoint.keep_every={every}").batch
        for step in steps:
            counts.clear()
            stepping = register_optimizer_step_post_hook(lambda *_: counts.update(["steps"]))
            with stepping, register_module_forward_hook(forward):
                assert runner.replay(run, step=step).repeats
            yield step, step % every, counts["steps"], counts["samples"] / batch


def _train(directory: str, steps: int, *overrides: str) -> Workload:
    work = Workload("mlp", steps, 0, made_up=True)
    own = [each for each in work.overrides() if not each.startswith("callbacks")]
    with redirect_stdout(io.StringIO()):
        if code := main([*own, *overrides, f"hydra.run.dir={directory}"]):
            raise RuntimeError(f"runner exited with {code}")
    return work
