import pytest
import torch

import runner
from tests.support.live import Sine, curve
from tests.support.runs import TINY, assert_same_run, callback, record, rows, weights

API = ["data=none", "loader.batch_size=11", "trainer.threads=1", "trainer.device=cpu", "logger=none"]
LIVE = "tests.support.live"
SINE = [*(o for o in TINY if o != "data=blobs"), "data=none", "~task", f"+task._target_={LIVE}.Sine"]
SINE += [f"model._target_={LIVE}.curve"]


@pytest.mark.parametrize(
    ("option", "passes"), [("seed=0", [11]), ("trainer.accumulate=3", [4, 4, 3]), ("trainer.slices=2", [6, 5])]
)
def test_the_task_gets_each_passs_number_of_samples_and_is_not_called_before_the_first_step(option, passes):
    task = Sine()
    runner.train(*API, option, "trainer.epochs=3", model=curve(), task=task, directory="run")
    assert task.given == passes * 3
    assert (record("run")["total_steps"], record("run")["steps_per_epoch"], record("run")["monitor"]) == (3, 1, None)


def test_a_compiled_run_calls_the_task_no_more_often(monkeypatch):
    monkeypatch.setattr("runner.engine.compiling.step.compile_for_training", lambda model: None)
    task = Sine()
    runner.train(*API, "trainer.compile=true", "trainer.epochs=2", model=curve(), task=task, directory="run")
    assert task.given == [11, 11]


def test_validation_can_make_its_own_samples_too():
    task, val = Sine(), "data.val={_target_:runner.loader.no_data.NoData,samples:14}"
    runner.train(
        *API, val, "trainer.max_steps=4", "trainer.val_every_steps=2", model=curve(), task=task, directory="run"
    )
    assert task.given[-8:] == [11, 11, 11, 3] * 2
    assert [row["iter"] for row in rows("run", "val/loss")] == [1, 3]


def test_a_run_without_data_resumes_to_the_same_bits_and_loads(train, cli):
    whole = train("trainer.epochs=6", base=SINE)
    run = train("trainer.epochs=6", callback("Trip", at=3, action="raise"), base=SINE, code=1)
    cli("resume", run)
    assert_same_run(run, whole)
    assert torch.equal(runner.load(run).model[0].weight, weights(whole)["0.weight"])
    assert "outputs within" in cli("export", run).out
    assert "6 steps" in cli("plan", *SINE, "trainer.epochs=6").out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("sampler=balanced", "sampler would be ignored"),
        ("data.augment.flip=true", "data.augment would be ignored"),
        ("data.folds=2 data.fold=0", "data.folds would be ignored"),
        ("task._target_=runner.tasks.classification.Classification", "Give a task of your own"),
        ("model._target_=runner.models.mlp.MLP +model.input_shape=auto +model.num_outputs=1", "model.input_shape"),
    ],
)
def test_what_needs_samples_is_refused(train, options, words):
    train(*options.split(), base=SINE, code=2)
    assert words in train.result.err
