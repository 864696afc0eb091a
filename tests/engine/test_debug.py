import sys

import pytest
import torch
from torch.nn import functional as F

from tests.support.hooks import in_training_step
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, HOOKS, TINY, assert_close, record, rows, weights

TEST = "data.test={_target_:tests.support.parts.Blobs,size:90}"


def test_smoke_goes_through_every_stage_on_a_few_batches(train):
    run = train(*PLAIN, "debug=smoke", "data.val_size=90", TEST)
    found = record(run)
    assert (found["status"], found["step"], found["stop_reason"]) == ("finished", 4, "debug=smoke")
    assert found["samples"] == {"val": 24, "test": 24} and {"val/loss", "test/loss"} <= found["metrics"].keys()
    assert "saved and restored" in train.result.out and "first 24 of its 90" in train.result.out
    assert_close(weights(run), plain_loop(steps=4)[0].state_dict())


def test_smoke_finds_a_state_that_does_not_restore(train):
    train("debug=smoke", f"callbacks.a={{_target_:{HOOKS}.Forgetful}}", code=1)
    assert 'state["counts"]' in train.result.err


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_smoke_runs_on_two_ranks(spawn, parallel):
    config = [*EVERYTHING, "optimizer=adamw", "launcher.nproc=2", f"trainer.parallel={parallel}", TEST]
    spawn(*TINY, *config, "debug=smoke", "hydra.run.dir=run").wait(0)
    assert record("run")["step"] == 4


def test_overfit_repeats_the_first_batch(train):
    run = train(*PLAIN, "debug=overfit", "trainer.max_steps=30")
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    images, labels = (tensor[:12] for tensor in blobs(50))
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert_close(weights(run), model.state_dict())
    assert rows(run, "accuracy")[-1]["accuracy"] == 1


def test_anomaly_names_the_layer_and_otherwise_changes_nothing(train):
    train("debug=anomaly", f"model._target_={HOOKS}.Rooted", code=1)
    assert "root" in train.result.err and "Root" in train.result.err and "step 0" in train.result.err
    assert_close(weights(train(*EVERYTHING, "debug=anomaly")), weights(train(*EVERYTHING)), 0)


@pytest.mark.parametrize("then_fail", [False, True])
def test_a_breakpoint_first_stops_in_a_training_step(train, monkeypatch, then_fail):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(in_training_step()))
    model = [f"model._target_={HOOKS}.Stopping", f"+model.then_fail={then_fail}"]
    train("debug=smoke", *model, "logger=tensorboard", code=int(then_fail))
    assert stops[0] is True


def test_limited_validation_scores_the_first_samples_and_eval_all(train, cli):
    run = train("trainer.val_batches=1")
    assert record(run)["metrics"] == record(train("data.val={_target_:tests.support.parts.Blobs,size:12}"))["metrics"]
    assert cli("eval", run).json()["val/loss"] == pytest.approx(record(train())["metrics"]["val/loss"])


def test_an_error_in_a_constructor_shows_the_users_frames(train):
    train(f"model._target_={HOOKS}.Refusing", code=2)
    assert "in __init__" in train.result.err and "in _helper" in train.result.err
    assert "components.py" not in train.result.err


def test_an_error_while_a_module_is_imported_is_not_taken_for_its_absence(train, tmp_path):
    (tmp_path / "slipped.py").write_text("size = int('four')\n")
    train("model._target_=slipped.Net", code=1)
    assert "int('four')" in train.result.err
