"""`runner branch --step 0`, and how `compare` shows a repeat."""

import shutil
from pathlib import Path

import pytest

import runner
from tests.support.parts import Blobs, Net
from tests.support.plain import PLAIN
from tests.support.runs import EVERYTHING, assert_same_run, record


def board(cli, *runs):
    return [(row["config"], row["n"], len(row["copies"])) for row in cli("compare", *runs, "--json").json()]


def test_a_repeat_needs_no_checkpoint_and_is_listed_as_a_copy(train, cli):
    parent = train(*EVERYTHING)
    shutil.rmtree(parent / "checkpoints")
    assert "A repeat of" in cli("branch", parent, "--step", 0, "hydra.run.dir=again").out
    assert_same_run("again", parent)
    assert board(cli, "again", parent) == [({}, 1, 1)]


def test_a_repeat_through_the_hydra_folder_is_a_copy_and_adds_no_column(train, cli):
    first, other = train("optimizer=adamw"), train("optimizer=sgd")
    again = train(base=["--config-path", first / ".hydra"])
    assert_same_run(again, first)
    assert board(cli, again, first) == [({}, 1, 1)]
    found = {config["optimizer"]: (list(config), n, copies) for config, n, copies in board(cli, again, first, other)}
    assert found == {"adamw": (["optimizer"], 1, 1), "sgd": (["optimizer"], 1, 0)}


def test_a_repeat_may_change_anything_and_equals_a_new_run_with_that(train, cli):
    parent, changes = train(), ["seed=3", "loader.batch_size=10", "+model.dropout=0.1"]
    cli("branch", parent, "--step", 0, *changes, "hydra.run.dir=other")
    assert_same_run("other", train(*changes))
    cli("branch", parent, "--step", 0, "seed=1", "hydra.run.dir=seed")
    assert board(cli, parent, "seed") == [({}, 2, 0)]


def test_a_repeat_has_the_config_of_step_0_and_says_what_came_later(train, cli):
    parent = train(*PLAIN, "trainer.stop_at=7", code=75)
    cli("resume", parent, "optimizer.lr=0.01")
    said = cli("branch", parent, "--step", 0, "hydra.run.dir=again")
    assert "optimizer.lr=0.01 after its start" in said.out + said.err
    assert_same_run("again", train(*PLAIN))


@pytest.mark.parametrize("kept", ["checkpoint.spread=2", "checkpoint.spread=null"])
def test_an_objects_run_repeats_only_if_its_first_weights_are_stored(cli, kept):
    settings = ["trainer.max_steps=8", "checkpoint.keep=1", "logger=none", kept]
    runner.train(*settings, model=Net(), train=Blobs(50), directory="run")
    arguments = ["branch", "run", "--step", 0, "--no-start", "hydra.run.dir=again"]
    if kept.endswith("null"):
        assert "no longer stored" in cli(*arguments, code=2).err and not Path("again").exists()
    else:
        cli(*arguments)
        runner.resume("again", model=Net(), train=Blobs(50))
        assert_same_run("again", "run")


def test_a_refused_repeat_leaves_nothing(train, cli):
    assert "trainer.epochs" in cli("branch", train(), "--step", 0, "trainer.epoch=1", code=2).err
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_a_grid_of_repeats(train, spawn):
    parent = train()
    spawn("branch", parent, "--step", 0, "-m", "seed=0,1", "sweep.parallel=1", "hydra.sweep.dir=sweep").wait(0)
    assert_same_run("sweep/0", parent)
    assert_same_run("sweep/1", train("seed=1"))
    assert record("sweep/1")["parent"]["step"] == 0
