import json
from pathlib import Path

import pytest
import torch

from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, assert_close, assert_same_run, callback, hook, record, weights

KEPT = ["checkpoint.keep_every=4", "checkpoint.keep=1"]


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def with_rate(lr, at):
    def before(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = lr if step >= at else 0.1

    return plain_loop(before=before)[0].state_dict()


@pytest.mark.parametrize("step", [["--step", 4], ["--step", 12], []])
def test_a_branch_with_no_overrides_retraces_its_parent_and_leaves_it_alone(train, cli, step):
    parent = train(*EVERYTHING, *KEPT, callback("Census"), "monitor.metric=val/loss")
    before = files(parent)
    cli("branch", parent, *step, "hydra.run.dir=child")
    assert_same_run("child", parent)
    assert files(parent) == before and Path("child/census").read_text() == "15 3"
    assert record("child")["parent"] == {"directory": str(parent), "step": (step or [15])[-1], "overrides": []}
    assert record("child")["best"] == record(parent)["best"]
    assert torch.load("child/checkpoints/best.pt")["step"] == record(parent)["best"]["step"]


def test_a_branch_takes_overrides_from_its_step_and_is_not_merged_with_its_parent(train, cli):
    parent = train(*PLAIN, *KEPT)
    later = cli("branch", parent, "--step", 8, "optimizer.lr=0.02", "--no-start", "hydra.run.dir=child")
    assert "runner resume" in later.out and record("child")["step"] == 8
    cli("resume", "child")
    assert_close(weights("child"), with_rate(0.02, 8))
    always = train(*PLAIN, *KEPT, "optimizer.lr=0.02")
    assert [row["n"] for row in cli("compare", parent, "child", always, "--json").json()] == [1, 1, 1]


def test_a_branch_extends_a_run_that_was_stopped(train, cli):
    cli("branch", train(*PLAIN, hook("Stop", at=7)), "trainer.epochs=4", "hydra.run.dir=child")
    assert_close(weights("child"), plain_loop(steps=20)[0].state_dict())


def test_a_refused_branch_leaves_nothing(train, cli):
    parent = train(*KEPT)
    for arguments, words in [
        (["--step", 7], "It has: 4, "),
        (["loader.batch_size=8"], "in a branch"),
        (["optimizer.lr=0.5"], "no effect"),
        (["--step", 12, "trainer.epochs=1"], "has done 12 steps"),
        (["--step", 4, "--multirun", "trainer.epoch=1,2"], "trainer.epochs"),
        ([f"hydra.run.dir={parent}"], "never overwritten"),
    ]:
        assert words in cli("branch", parent, *arguments, code=2).err
        assert not Path("outputs").exists()


def test_several_endings_are_a_sweep_that_resumes(train, spawn):
    parent = train(*PLAIN, *KEPT)
    arguments = ["--step", 8, "-m", "optimizer.lr=0.02,0.05", callback("Trip", at=10), "hydra.sweep.dir=sweep"]
    spawn("branch", parent, *arguments, "sweep.parallel=2").wait(1)
    spawn("resume", "sweep").wait(0)
    for job, lr in enumerate((0.02, 0.05)):
        assert_close(weights(f"sweep/{job}"), with_rate(lr, 8))
    assert json.loads(Path("sweep/sweep.json").read_text())["sweep"]["parallel"] == 2


def test_a_branch_keeps_its_parents_ranks(spawn):
    from tests.support.runs import TINY

    spawn(*TINY, *EVERYTHING, *KEPT, "launcher.nproc=2", "trainer.parallel=fsdp", "hydra.run.dir=parent").wait(0)
    spawn("branch", "parent", "--step", 4, "hydra.run.dir=child").wait(0)
    assert_same_run("child", "parent")


def test_a_best_from_before_the_change_and_skipped_steps_are_caveats(train, cli):
    parent = train(*PLAIN, *KEPT, "monitor.metric=val/loss")
    cli("branch", parent, "--step", 12, "optimizer.lr=30", "hydra.run.dir=child")
    assert "from before it changed to optimizer.lr=30" in cli("eval", "child", "--best").err
    assert "from before it changed" in cli("compare", "child", parent, "--best").out
    assert all(row["caveats"] == {} for row in cli("compare", "child", parent, "--json").json())
    spoilt = ["data.train._target_=tests.support.hooks.Spoilt", "+data.train.value=nan", "guard.nonfinite=skip"]
    assert "skipped 3 of its 15 steps" in cli("compare", train(*spoilt)).out


def test_a_branch_may_end_with_another_policy(train, cli):
    parent = train("loader.shuffle=false", *KEPT, "lr_policy=plateau")
    cli("branch", parent, "--step", 8, "lr_policy=constant", "optimizer.lr=0.02", "hydra.run.dir=child")
    assert_close(weights("child"), with_rate(0.02, 8))
    cli("branch", "child", "--step", 8, "--no-start")


def test_a_tables_split_and_target_cannot_shift_under_a_trained_model(train, cli):
    Path("t.csv").write_text("a,b,y\n" + "".join(f"{i % 7},{i % 5},{i % 7 + i % 5}\n" for i in range(60)))
    run = train("experiment=table", "data.path=t.csv", "data.target=y", "trainer.epochs=3", *KEPT, base=["logger=none"])
    assert "another seed" in cli("branch", run, "--step", 4, "seed=1", code=2).err
    assert "data.target" in cli("branch", run, "--step", 4, "data.target=a", "--accept-data", code=2).err
    assert "one of the inputs" in cli("eval", run, "data.target=a", code=2).err
    cli("branch", run, "--step", 4, "seed=1", "--accept-data", "hydra.run.dir=recut")
    assert "made again" in cli("compare", run, "recut").out and "made again" in cli("eval", "recut").err
