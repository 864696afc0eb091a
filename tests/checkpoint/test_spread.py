"""`checkpoint.spread`."""

from itertools import pairwise

import pytest

import runner
from runner.checkpoint.spread import Spread
from tests.support.parts import Blobs, Net
from tests.support.runs import assert_same_run, hook

SPREAD = ["checkpoint.spread=3", "checkpoint.keep=1", "trainer.epochs=8"]


def saved(run):
    return sorted(int(path.stem.rpartition("_")[2]) for path in run.glob("checkpoints/model_iter_*.pt"))


def test_it_keeps_so_many_even_checkpoints_across_a_resume_and_changes_no_bit(train, cli):
    run = train(*SPREAD, "trainer.stop_at=17", code=75)
    cli("resume", run)
    assert saved(run) == [10, 20, 30, 40] and not list(run.glob("checkpoints/best_*"))
    assert_same_run(run, train("trainer.epochs=8"))
    assert runner.replay(run, step=39).start == 30
    cli("branch", run, "--step", 20, "hydra.run.dir=child")
    assert_same_run("child", run)


def test_a_run_that_ends_early_has_them_over_the_steps_that_it_took(train):
    assert saved(train(*SPREAD, hook("Stop", at=19))) == [5, 10, 15, 19]


def test_the_first_weights_of_an_object_are_among_them():
    settings = ["trainer.max_steps=12", "checkpoint.spread=3", "checkpoint.keep=1", "logger=none"]
    result = runner.train(*settings, model=Net(), train=Blobs(50), directory="run")
    assert saved(result.directory) == [0, 4, 8, 12]


@pytest.mark.parametrize(("count", "total"), [(1, 9), (4, 1000), (10, 12_345), (20, 7)])
def test_from_an_eighth_of_the_run_on_no_gap_is_over_twice_the_even_one(count, total):
    spread, kept = Spread(count, total), set()
    for step in range(1, total + 1):
        if step in spread.steps or step == total:
            kept = spread.kept({*kept, step}, step)
            assert len(kept) <= count
        if step >= total / 8:
            assert max(b - a for a, b in pairwise([0, *sorted(kept), step])) <= 2 * step / (count + 1) + 1
