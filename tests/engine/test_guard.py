import pytest
import torch
from torch.nn import functional as F

from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN
from tests.support.runs import EVERYTHING, HOOKS, assert_close, assert_same_run, callback, record, rows, task, weights

SPOILT = [f"data.train._target_={HOOKS}.Spoilt", "+data.train.value=nan"]


def without(skipped, steps, **options):
    torch.manual_seed(0)
    model = Net(**options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    batches = list(zip(*(tensor.split(12) for tensor in blobs(50)), strict=True))
    for step in sorted(set(range(steps)) - set(skipped)):
        optimizer.zero_grad()
        F.cross_entropy(model(batches[step % 5][0]), batches[step % 5][1]).backward()
        optimizer.step()
    return model.state_dict()


def test_a_step_with_nan_leaves_weights_momentum_and_statistics_alone(train):
    run = train(*PLAIN, *SPOILT, "+model.batch_norm=true", "guard.nonfinite=skip")
    assert_close(weights(run), without([2, 7, 12], 15, batch_norm=True))
    assert [(row["iter"], row["samples"]) for row in rows(run, "samples")] == [
        (step, list(range(24, 36))) for step in (2, 7, 12)
    ]
    assert "3 of 15 steps" in train.result.err and rows(run, "loss")[-1]["skipped_steps"] == 3


def test_without_the_guard_it_diverges_and_names_the_key(train):
    assert record(train(*SPOILT, code=1))["status"] == "diverged" and "guard.nonfinite=skip" in train.result.err


def test_a_spike_is_left_out_and_leaves_a_trace(train):
    config = [*PLAIN, *task("spiking", at=33), "trainer.epochs=8"]
    run = train(*config, "guard.spike=20")
    assert [row["iter"] for row in rows(run, "samples")] == [33]
    assert_close(weights(run), without([33], 40))
    assert rows(run, "loss")[-1]["loss_max"] > 100 * rows(run, "loss")[-1]["loss"]


def test_a_guarded_run_resumes_exactly(train, cli):
    config = [
        *EVERYTHING,
        *SPOILT,
        *task("spiking", at=34),
        "trainer.epochs=9",
        "guard.nonfinite=skip",
        "guard.spike=6",
    ]
    run = train(*config, callback("Trip", at=32), code=143)
    cli("resume", run)
    assert_same_run(run, train(*config))
    assert any("deviations" in row["skipped"] for row in rows(run, "samples"))


def test_too_many_in_a_row_are_a_divergence(train):
    run = train(
        callback("Trip", at=4, action="spoil"), "data.val=null", "guard.nonfinite=skip", "guard.max_in_a_row=3", code=1
    )
    assert record(run)["status"] == "diverged" and [row["iter"] for row in rows(run, "samples")] == [4, 5, 6, 7]


@pytest.mark.parametrize("ranks", [1, 2])
def test_digits_with_one_batch_of_nan_lose_less_than_a_point(spawn, ranks):
    config = ["trainer.epochs=8", "logger=none", "trainer.threads=1", "trainer.device=cpu", "loader.shuffle=false"]
    spoilt = [f"data.train._target_={HOOKS}.SpoiltDigits", "guard.nonfinite=skip", f"launcher.nproc={ranks}"]
    spawn(*config, "hydra.run.dir=clean").wait(0)
    spawn(*config, *spoilt, "hydra.run.dir=run").wait(0)
    clean, found = (record(name)["metrics"]["val/accuracy"] for name in ("clean", "run"))
    assert len(rows("run", "samples")) == 8 and found > clean - 0.01 > 0.9


def test_an_optimizer_that_searches_is_refused(train):
    train("~optimizer", "+optimizer={_target_:torch.optim.LBFGS,lr:0.5}", "guard.spike=6", code=2)
    assert "Turn guard off" in train.result.err


def test_steps_without_an_update_do_not_end_a_streak(train):
    idle = "updates={a:{params:backbone,every:2},b:{params:head,every:2}}"
    config = [idle, "data.val=null", "guard.nonfinite=skip", "guard.max_in_a_row=3"]
    run = train(*config, callback("Trip", at=3, action="spoil"), code=1)
    assert [row["iter"] for row in rows(run, "samples")] == [4, 6, 8, 10]
    assert (record(run)["status"], record(run)["skipped_steps"]) == ("diverged", 4)
