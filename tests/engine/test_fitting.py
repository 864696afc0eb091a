"""`trainer.accumulate=auto`. The expected values are those of runs that are given their number of passes."""

import pytest

import runner
from tests.support import cramped
from tests.support.cramped import CRAMPED
from tests.support.parts import Blobs
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, rows, weights

BATCH = ["loader.batch_size=32", "data.size=100", "trainer.epochs=4", "log.period=1"]
AUTO = [CRAMPED, "trainer.accumulate=auto", "callbacks.clock={_target_:tests.support.cramped.Clock}"]
RANDOM = ["+model.dropout=0.2", "+model.batch_norm=true", "data.noise=0.1", "data.augment.flip=true"]
STREAM = "tests.support.streams"
pytestmark = pytest.mark.usefixtures("step_zero")


@pytest.fixture
def step_zero():
    cramped.now["step"] = 0


@pytest.mark.parametrize("when", [[], ["+model.since=10"], ["+model.in_backward=true"]])
def test_a_batch_that_does_not_fit_trains_to_the_weights_of_one_that_does(train, when):
    whole, fitted = train(*BATCH), train(*BATCH, *AUTO, *when)
    assert_close(weights(fitted), weights(whole))
    for key in ("lr", "loss", "val/loss", "val/accuracy"):
        assert [row[key] for row in rows(fitted, key)] == pytest.approx(
            [row[key] for row in rows(whole, key)], abs=1e-5
        )
    shown = train.result.out + train.result.err
    assert shown.count("Out of memory at step") == shown.count("the val set is scored 4 samples at a time") == 1
    assert f"at step {10 if '+model.since=10' in when else 0}: from there on each rank takes 8 passes" in shown
    assert "Batch norm" not in shown


@pytest.mark.parametrize("who", [[], ["+model.rank=1", "+model.since=10", "+model.in_backward=true"]])
def test_two_ranks_agree_on_their_passes_and_resume_to_the_same_bits(train, spawn, who):
    two = [*TINY, *BATCH, *AUTO, *who, "launcher.nproc=2"]
    spawn(*two, "hydra.run.dir=two").wait(0)
    assert_close(weights("two"), weights(train(*BATCH)))
    spawn(*two, callback("Trip", at=13), "hydra.run.dir=stopped").wait(143)
    spawn("resume", "stopped").wait(0)
    assert_same_run("stopped", "two")


@pytest.mark.parametrize("at", [5, 10, 13])
def test_a_resume_has_the_same_bits(train, cli, at):
    config = [*BATCH, *AUTO, *RANDOM, "+model.since=10"]
    unbroken = train(*config)
    cramped.now["step"] = 0
    stopped = train(*config, callback("Trip", at=at), code=143)
    cli("resume", stopped)
    assert_same_run(stopped, unbroken)


def test_a_branch_on_a_larger_device_repeats_the_passes_of_its_parent(train, cli, monkeypatch):
    parent = train(*BATCH, *AUTO, *RANDOM, "+model.since=10", "checkpoint.keep_every=4")
    monkeypatch.setattr(cramped, "_fail", lambda: None)
    cli("branch", parent, "--step", 8, "hydra.run.dir=branch")
    assert_close(weights("branch"), weights(parent), 0)


@pytest.mark.parametrize(
    "extra",
    [
        ["+model.in_backward=true"],
        ["~task", "+task._target_=tests.support.cramped.Counting"],
        ["~task", "+task._target_=tests.support.parts.only_nonzero", "guard.nonfinite=skip"],
        ["loader=multi_epoch", "loader.num_workers=1"],
        ["updates={a:{params:backbone},b:{params:head}}"],
        ["debug=overfit", "trainer.max_steps=5"],
        ["~data.train", f"+data.train={{_target_:{STREAM}.Plain,noise:0.1}}", "trainer.max_steps=9"],
        ["~data.val", f"+data.val={{_target_:{STREAM}.Plain,size:21}}"],
    ],
)
def test_the_failed_attempts_leave_no_trace(train, extra):
    given = train(*BATCH, *RANDOM, *[x for x in extra if "in_backward" not in x], "trainer.accumulate=8")
    fitted = train(*BATCH, *RANDOM, *AUTO, *extra)
    assert_close(weights(fitted), weights(given), 0)
    assert (train.result.out + train.result.err).count("Batch norm now takes its statistics from up to 4 samples") == 1


def test_a_batch_that_fits_is_left_whole(train):
    assert_same_run(train(*BATCH, *RANDOM, "trainer.accumulate=auto"), train(*BATCH, *RANDOM))


def test_validation_alone_may_need_smaller_passes(train, cli):
    whole, fitted = train(*BATCH), train(*BATCH, *AUTO, "+model.most=32", "+model.most_scored=5")
    assert_close(weights(fitted), weights(whole), 0)
    assert record(fitted)["metrics"] == pytest.approx(record(whole)["metrics"], abs=1e-6)
    assert cli("eval", fitted).json() == pytest.approx(record(fitted)["metrics"] | {"samples": 21}, abs=1e-6)


def test_when_one_sample_does_not_fit_the_error_says_what_else_to_try(train):
    train(*BATCH, *AUTO, "+model.most=0", "+model.since=2", code=1)
    assert "not even one sample of the train set fits" in train.result.err
    assert "trainer.activation_checkpointing" in train.result.err


def test_when_the_trial_sample_does_not_fit_the_error_says_so(train):
    train(*AUTO, "+model.most=0", code=1)
    assert "does not fit in memory even with one sample" in train.result.err


def test_a_caller_in_python_gets_the_advice_too():
    with pytest.raises(runner.RunError, match=r"Raise trainer\.accumulate"):
        runner.train("logger=none", model=cramped.Cramped(), train=Blobs(50))


def test_when_the_update_does_not_fit_the_error_says_what_else_to_try(train):
    train("trainer.accumulate=auto", "optimizer._target_=tests.support.cramped.Greedy", code=1)
    assert "Smaller passes would not help" in train.result.err
    assert "trainer.parallel=fsdp" in train.result.err


def test_a_run_with_a_fixed_number_of_passes_is_told_of_auto(train):
    train(CRAMPED, "+model.since=2", "callbacks.clock={_target_:tests.support.cramped.Clock}", code=1)
    assert "Raise trainer.accumulate, or set it to auto" in train.result.err


@pytest.mark.parametrize("other", ["trainer.parallel=fsdp", "trainer.sync_batch_norm=true", "trainer.slices=2"])
def test_features_that_exchange_values_during_a_pass_are_refused(train, other):
    train("trainer.accumulate=auto", other, code=2)
    assert "trainer.accumulate" in train.result.err
    assert other.partition("=")[0] in train.result.err


def test_a_task_that_gathers_is_refused(train):
    train("trainer.accumulate=auto", "~task", "+task._target_=tests.support.cramped.gathering", code=2)
    assert "run.gather" in train.result.err
