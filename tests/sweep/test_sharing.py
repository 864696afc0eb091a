import json
from collections import Counter
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.runs import EVERYTHING, TINY, assert_same_run, callback, record, rows
from tests.sweep.test_halving import board, kill_when

WSD = [*TINY, *EVERYTHING, "lr_policy=wsd", "lr_policy.warmup_steps=3", "lr_policy.cooldown_share=0.2"]
SHARED = ["-m", *WSD, "sweep.share=true"]


class Steps:
    """Notes each step in a file of the sweep's, so that one which is shared is noted once."""

    def __init__(self, reads_length=False):
        self.reads_length = reads_length

    def after_step(self, run):
        with (run.directory.parent / "steps").open("a") as file:
            print(run.step, file=file)
        if self.reads_length:
            run.log("left", run.clock.total_steps - run.step)


def steps(reads_length=False):
    return f"callbacks.steps={{_target_:tests.sweep.test_sharing.Steps,reads_length:{reads_length}}}"


def test_lengths_share_their_first_steps_and_each_equals_its_run_alone(spawn, train, cli):
    grid = [*SHARED, steps(), "trainer.max_steps=10,20,30", "logger=tensorboard"]
    spawn(*grid, "hydra.sweep.dir=whole").wait(0)
    # A cooldown's first step still has the full rate.
    assert [record(f"whole/{n}").get("shared") for n in range(3)] == [{"job": "../2", "step": s} for s in (9, 17)] + [
        None
    ]
    assert Counter(map(int, Path("whole/steps").read_text().split())) == Counter([*range(1, 31), 10, 18, 19, 20])
    killed = spawn(*grid, callback("Pace", seconds=0.02), "sweep.parallel=2", "hydra.sweep.dir=sweep")
    kill_when(killed, Path("sweep/0/run.json").exists)
    spawn("resume", "sweep").wait(0)
    assert board("sweep") == board("whole")
    for number, length in enumerate((10, 20, 30)):
        alone = train(f"trainer.max_steps={length}", base=WSD)
        for sweep in ("whole", "sweep"):
            assert_same_run(f"{sweep}/{number}", alone)
            assert record(f"{sweep}/{number}")["best"] == record(alone)["best"]
    cli("eval", "whole/0", "--best")
    logged = EventAccumulator("whole/1/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in logged] == [row["iter"] for row in rows("whole/1", "loss")]


def test_code_that_reads_the_length_shares_nothing_with_another_length(spawn, train):
    command = spawn(*SHARED, steps(reads_length=True), "trainer.max_steps=10,20", "hydra.sweep.dir=sweep")
    command.wait(0)
    assert "reads the length from run.clock" in command.output
    assert [row["left"] for row in rows("sweep/0", "left")] == list(range(9, -1, -1))


def test_plan_shows_the_tree_and_the_steps_saved(spawn):
    command = spawn("plan", *SHARED, "freezer.rules.late.step=6,11", "trainer.max_steps=10,20", "seed=0,1", "--json")
    command.wait(0)
    plan = json.loads(command.output.splitlines()[-1])
    of_seed_0 = [(job["total_steps"], job["parent"], job["step"]) for job in plan["jobs"][::2]]
    assert of_seed_0 == [(10, 2, 9), (20, None, 0), (10, 6, 9), (20, 2, 6)] and plan["steps_saved"] == 48
