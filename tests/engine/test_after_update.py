"""What callbacks do between updates is part of the run, whether or not it stops on the way."""

import pytest

from tests.support.runs import TINY, assert_same_run, callback, record

IDLE = "updates={a:{params:backbone,every:2},b:{params:head,every:2}}"


@pytest.mark.parametrize(("method", "step"), [("after_step", 7), ("after_validation", 10), ("at_end", 15)])
def test_a_callback_that_draws_and_has_raised_once_resumes_to_the_same_bits(train, cli, method, step):
    config = ["+model.dropout=0.2", callback("Noisy", "first")]
    failed = train(*config, callback("Noisy", "second", method=method, fails_at=step), code=1)
    cli("resume", failed)
    assert_same_run(failed, train(*config, callback("Noisy", "second", method=method)))


@pytest.mark.parametrize("method", ["at_end", "after_validation"])
def test_the_final_metrics_are_those_of_the_saved_weights(train, cli, method):
    run, untouched = train(callback("Shrink", method=method)), train()
    assert record(run)["metrics"] != record(untouched)["metrics"]
    assert cli("eval", run).json() == record(run)["metrics"] | {"samples": 21}
    assert cli("compare", run, "--metric", "val/loss", "--json").json()[0]["mean"] == record(run)["metrics"]["val/loss"]


def test_the_final_metrics_are_those_of_the_leaders_weights(spawn, cli):
    spawn(*TINY, callback("Shrink", method="at_end"), "launcher.nproc=2", "hydra.run.dir=run").wait(0)
    assert cli("eval", "run").json() == pytest.approx(record("run")["metrics"] | {"samples": 21})


def test_two_ranks_save_and_stop_during_steps_without_an_update(spawn):
    config = [*TINY, IDLE, "launcher.nproc=2", "checkpoint.every_minutes=0.00001", "log.period=100"]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    spawn(*config, callback("Trip", at=4, rank=1), "hydra.run.dir=run").wait(143)
    spawn("resume", "run").wait(0)
    assert_same_run("run", "whole")
