"""Weights files that hold only what has changed."""

import shutil

import pytest
import torch

import runner
from tests.support.parts import Net
from tests.support.runs import EVERYTHING, TINY, assert_close, callback, record, weights

SMALL = "checkpoint.changes_only=true"
NUDGE = "callbacks.nudge={_target_:tests.support.adapted.Nudge}"
HEAD = {"head.weight", "head.bias"}


def checkpoint(run, step):
    return torch.load(run / f"checkpoints/model_iter_{step}.pt")


@pytest.mark.parametrize(
    "overrides",
    [
        EVERYTHING,
        ["freezer=backbone", "+model.batch_norm=true", "freezer.freeze_norm_stats=false", "ema.decay=0.9", NUDGE],
        ["freezer=backbone", "optimizer=adamw", "optimizer._target_=schedulefree.AdamWScheduleFree"],
    ],
    ids=["thawed", "changed while frozen", "schedule-free"],
)
def test_small_files_resume_to_the_weights_of_whole_ones(train, cli, overrides):
    whole = train(*overrides)
    small = train(*overrides, SMALL, callback("Trip", at=5), code=143)
    early = checkpoint(small, 5)
    assert "backbone.1.weight" not in {*early["model"], *early["state"].get("ema", ())}
    assert "base" not in checkpoint(whole, 15)
    cli("resume", small)
    assert_close(runner.load(small).model.state_dict(), weights(whole), 0)
    assert_close(runner.load(small, best=True).model.state_dict(), runner.load(whole, best=True).model.state_dict(), 0)


def test_a_base_from_init_from_is_needed_again_and_may_move(train, cli):
    base = train("seed=3")
    overrides = ("freezer=backbone", SMALL, f"init_from={base}")
    unbroken, run = train(*overrides), train(*overrides, callback("Trip", at=7), code=143)
    assert weights(unbroken).keys() == HEAD
    base.rename("moved")
    assert "say where they are with init_from=" in cli("resume", run, code=2).err
    refusal = cli("resume", run, f"init_from={train('seed=4')}", code=2).err
    assert "not the one that it began with" in refusal and "backbone.1.weight" in refusal
    cli("resume", run, "init_from=moved")
    assert_close(weights(run), weights(unbroken), 0)  # The files differ in where they say their base is.
    cli("eval", unbroken, code=2)
    assert cli("eval", unbroken, "init_from=moved").out == cli("eval", run).out


def test_a_base_from_the_seed_outlasts_a_branch_with_another(train, cli):
    run = train("freezer=backbone", SMALL, "checkpoint.keep_every=5")
    cli("branch", run, "--step", 5, "seed=9", "hydra.run.dir=branch")
    torch.manual_seed(0)
    expected = Net().backbone.state_dict()
    assert_close(runner.load("branch").model.backbone.state_dict(), expected, 0)
    assert record("branch")["status"] == "finished"
    assert "cannot change" in cli("resume", run, "checkpoint.changes_only=false", code=2).err


def test_init_from_follows_a_chain_of_small_runs(train):
    first = train("seed=3")
    second = train("freezer=backbone", SMALL, f"init_from={first}")
    for source in (second, second / "model.safetensors", second / "checkpoints/model_iter_15.pt"):
        third = train(f"init_from={source}", "optimizer.lr=0", "seed=8", "trainer.epochs=1")
        assert_close(weights(third), weights(first) | weights(second), 0)
    shutil.rmtree(first)
    second.rename(first)
    train(f"init_from={first}", code=2)
    assert "replaced the base weights" in train.result.err


def test_a_base_that_is_still_training_gets_a_warning(train):
    run = train("freezer=backbone", SMALL, f"init_from={train(callback('Trip', at=5), code=143)}")
    assert "may be replaced" in (run / "train.log").read_text()


def test_sharded_ranks_notice_what_has_changed(train, spawn):
    overrides = ("freezer=backbone", SMALL, "ema.decay=0.9", "+freezer.rules.bias={regex:bias,frozen:false,step:5}")
    spawn(*TINY, *overrides, "launcher.nproc=2", "trainer.parallel=fsdp", "hydra.run.dir=two").wait(0)
    assert weights("two").keys() == HEAD | {"backbone.1.bias"}
    assert_close(weights("two"), weights(train(*overrides)))
