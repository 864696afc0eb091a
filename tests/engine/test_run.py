"""What users' code can do with `run`, and what becomes of a run when that code fails."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests.support.hooks import similarity_loss
from tests.support.parts import blobs
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import (
    EVERYTHING,
    HOOKS,
    TINY,
    assert_close,
    assert_same_run,
    callback,
    hook,
    record,
    rows,
    task,
    weights,
)

TWO = "launcher.nproc=2"


@pytest.mark.parametrize("extra", [[], [TWO], ["launcher.nproc=3", "trainer.parallel=fsdp"]])
def test_a_contrastive_loss_over_gathered_rows_gives_the_plain_loops_weights(spawn, extra):
    # The last batch has two samples, so the third rank has none.
    spawn(*TINY, *PLAIN, *task("contrastive"), *extra, "optimizer.lr=0.02", "hydra.run.dir=run").wait(0)
    options = {"lr": 0.02, "momentum": 0.9, "weight_decay": 1e-4}
    model, _ = plain_loop(lambda model: torch.optim.SGD(model.parameters(), **options), loss_of=similarity_loss)
    assert_close(weights("run"), model.state_dict())


@pytest.mark.parametrize(("size", "batch"), [(49, 12), (47, 11)])
def test_an_odd_last_batch_is_gathered_whole(train, cli, spawn, size, batch):
    config = [*task("contrastive"), f"data.size={size}", f"loader.batch_size={batch}", "optimizer.lr=0.02"]
    spawn(*TINY, *config, TWO, "hydra.run.dir=two").wait(0)
    one = train(*config)
    assert_close(weights("two"), weights(one))
    assert record("two")["metrics"] == pytest.approx(record(one)["metrics"], abs=1e-5)
    assert cli("eval", "two").json()["val/loss"] == pytest.approx(record(one)["metrics"]["val/loss"], abs=1e-5)


def test_gather_is_refused_with_accumulation_before_the_first_step(train):
    run = train(*task("contrastive"), "trainer.accumulate=2", code=2)
    assert "trainer.accumulate=1" in train.result.err and not run.exists()


def test_a_task_and_a_model_that_communicate_train_on_two_ranks(spawn):
    config = [*task("reducing"), f"model._target_={HOOKS}.ReducingNet", "data.size=49", "logger=tensorboard"]
    spawn(*TINY, *config, TWO, "launcher.timeout_minutes=0.5", "hydra.run.dir=run").wait(0)
    assert record("run")["metrics"]["val/ranks"] == 2


def test_logged_numbers_belong_to_their_step_and_survive_a_resume(train, cli):
    config = [*task("logging_task", weight=10), "log.period=4", "trainer.compile=false"]
    run = train(*config, callback("Trip", at=7), code=143)
    cli("resume", run)
    assert [(row["iter"], row["seen"]) for row in rows(run, "seen")] == [(step, 10 * step) for step in range(15)]
    assert [(row["iter"], row["val/seen"]) for row in rows(run, "val/seen")] == [(4, 50), (9, 100), (14, 150)]


def test_a_logged_number_is_the_mean_over_ranks(spawn):
    spawn(*TINY, *task("logging_task", weight=10), TWO, "hydra.run.dir=run").wait(0)
    assert [row["seen"] for row in rows("run", "seen")] == [10 * step + 0.5 for step in range(15)]


@pytest.mark.parametrize("extra", [[], [TWO], [TWO, "trainer.parallel=fsdp"]])
def test_one_ranks_stop_ends_the_run_after_that_very_step(spawn, extra):
    spawn(*TINY, *PLAIN, hook("Stop", at=7, rank=int(bool(extra))), *extra, "hydra.run.dir=run").wait(0)
    found = record("run")
    assert (found["status"], found["step"], found["stop_reason"]) == ("finished", 7, "good enough")
    assert rows("run", "loss")[-1]["iter"] == rows("run", "val/loss")[-1]["iter"] == 6
    model, _ = plain_loop(steps=7)
    assert_close(weights("run"), model.state_dict())
    assert_close(torch.load("run/seen.pt"), weights("run"), 0)


def test_a_stopped_run_goes_on_only_when_it_is_extended(train, cli):
    run = train(*PLAIN, hook("Stop", at=7))
    assert "is finished" in cli("resume", run).out
    cli("resume", run, "trainer.epochs=4")
    assert record(run)["stop_reason"] is None
    assert_close(weights(run), plain_loop(steps=20)[0].state_dict())


FAILURES = {
    "after_step": lambda rank: [hook("Broken", method="after_step", at=5, rank=rank)],
    "after_validation": lambda rank: [hook("Broken", method="after_validation", at=5, rank=rank)],
    "validation": lambda rank: [*task("Evaluated", at=5, rank=rank), "monitor.metric=val/accuracy"],
    "the last validation": lambda rank: [*task("Evaluated", at=15, rank=rank), "monitor.metric=val/accuracy"],
    "at_end": lambda rank: [hook("Broken", method="at_end", at=15, rank=rank)],
}


@pytest.mark.parametrize("where", FAILURES)
def test_a_run_that_fails_in_users_code_is_saved_and_resumes_as_if_it_had_not(train, cli, where):
    config = [*EVERYTHING, callback("Census"), *FAILURES[where](0), callback("Census", "later")]
    whole = train(*config)
    Path("broken").touch()
    run = train(*config, code=1)
    assert "a slip" in train.result.err and "hooks.py" in train.result.err
    cli("resume", run, code=1)
    Path("broken").unlink()
    assert f"after {15 if where in ('at_end', 'the last validation') else 5} steps" in cli("resume", run).out
    assert_same_run(run, whole)
    assert (run / "census").read_text() == "15 3" and record(run)["best"] == record(whole)["best"]
    assert torch.load(run / "checkpoints/best.pt")["step"] == record(run)["best"]["step"]


@pytest.mark.parametrize("where", ["after_step", "validation"])
def test_one_ranks_failure_saves_all(spawn, where):
    config = [*TINY, *EVERYTHING, TWO, *FAILURES[where](1)]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    Path("broken").touch()
    spawn(*config, "hydra.run.dir=run").wait(1)
    assert "rank 1" in record("run")["error"] and "a slip" in record("run")["error"]
    Path("broken").unlink()
    resumed = spawn("resume", "run")
    resumed.wait(0)
    assert "after 5 steps" in resumed.output
    assert_same_run("run", "whole")


def test_a_callback_that_fails_at_the_end_can_be_taken_out(train, cli):
    Path("broken").touch()
    run = train(*FAILURES["at_end"](0), code=1)
    assert "no effect" in cli("resume", run, "optimizer.lr=0.3", code=2).err
    cli("resume", run, "callbacks.broken=null")
    assert_same_run(run, train())


def test_a_validation_that_cannot_work_fails_before_the_first_step(train):
    Path("broken").touch()
    run = train(*task("Evaluated", at=0), code=1)
    assert "a slip" in train.result.err and not (run / "metrics.jsonl").exists()


def test_trials_leave_no_mark_on_a_task_with_a_memory(train):
    run = train(*PLAIN, *task("Remembering"), "trainer.val_every_steps=15")
    calls = iter(range(1, 16))
    model, _ = plain_loop(loss_of=lambda logits, labels: F.cross_entropy(logits, labels) / next(calls))
    assert_close(weights(run), model.state_dict())


def test_the_test_set_scores_the_final_weights_once(train, cli):
    test = "data.test={_target_:tests.support.parts.Blobs,size:17,seed:2}"
    run = train(*PLAIN, test)
    cli("resume", run, "trainer.epochs=4")
    images, labels = blobs(17, 2)
    logits = plain_loop(steps=20)[0](images).detach()
    expected = {"accuracy": (logits.argmax(1) == labels).double().mean(), "loss": F.cross_entropy(logits, labels)}
    for name, value in expected.items():
        assert record(run)["metrics"][f"test/{name}"] == pytest.approx(float(value), abs=1e-5)
    assert [row["iter"] for row in rows(run, "test/loss")] == [19]
    assert record(run)["samples"] == {"val": 21, "test": 17}


def test_a_callback_gets_the_scored_weights_and_cannot_leave_training_in_eval_mode(train):
    run = train(*EVERYTHING, hook("Peek"))
    assert_same_run(run, train(*EVERYTHING))
    assert_close(torch.load(run / "scored.pt"), weights(run), 0)
