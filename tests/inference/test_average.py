import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, update_bn

import runner
from runner.checkpoint.weight_sources import read_weights
from runner.loader.order import Order
from tests.support.parts import Blobs, Net, blobs
from tests.support.runs import assert_close, record, weights
from tests.support.samples import TABLE, write_table

NORM = "+model.batch_norm=true"


def mean_of(*states):
    return {name: sum(state[name] for state in states) / len(states) for name in states[0]}


@pytest.mark.parametrize("more", ["ema.decay=0.5", pytest.param("checkpoint.sharded=true", marks=pytest.mark.slow)])
def test_the_last_checkpoints_give_what_swa_utils_gives(train, cli, more):
    run, net = train(NORM, more, "checkpoint.every_steps=5"), Net(batch_norm=True)
    found = cli("average", run, "--last=3", "-o", "mean").json()
    swa = AveragedModel(net)
    for path in (run / "checkpoints").glob("*iter*.pt"):
        net.load_state_dict(read_weights(path))
        swa.update_parameters(net)
    assert swa.n_averaged == 3
    update_bn(blobs(50)[0][Order(50, 12).epoch(0)[:48]].split(12), swa)
    assert_close(weights("mean"), swa.module.state_dict())
    images, labels = blobs(21, seed=1)
    assert found["val/loss"] == pytest.approx(F.cross_entropy(swa.eval()(images), labels).item(), abs=1e-5)
    assert record("mean")["metrics"] == found


def test_an_average_is_a_finished_run_without_steps(train, cli):
    runs = [train(f"optimizer.lr={lr}") for lr in (0.05, 0.1)]
    metrics = cli("average", *runs, "-o", "mean").json()
    assert_close(weights("mean"), mean_of(*map(weights, runs)))
    assert cli("eval", "mean").json() == metrics | {"samples": 21}
    assert len(runner.load("mean").predict(blobs(2)[0])) == 2
    cli("export", "mean")
    assert_close(weights(train("init_from=mean", "optimizer.lr=1e-12", "trainer.max_steps=1")), weights("mean"))
    rows = cli("compare", *runs, "mean", "--json").json()
    assert {row["config"]["average of"] for row in rows} == {None, "run0@15 run1@15"}
    assert "finished" in cli("status", "mean").out
    cli("report", "mean", *runs, "-o", "page.html")
    for command in (["resume"], ["branch", "--step=0"], ["replay", "--step=1"], ["verify"]):
        assert "took no steps itself" in cli(*command, "mean", code=2).err
    assert "not an empty directory" in cli("average", *runs, "-o", "mean", code=2).err


def test_only_runs_with_one_start_are_averaged(train, cli):
    first, second = train("checkpoint.every_steps=5"), train("seed=1")
    assert "share no start" in cli("average", first, second, "-o", "no", code=2).err
    assert "two sets of weights" in cli("average", first, "-o", "no", code=2).err
    assert "checkpoint.keep=9" in cli("average", first, "--last=9", "-o", "no", code=2).err
    assert not Path("no").exists()
    cli("branch", first, "--step=5", "seed=2", "hydra.run.dir=branch")
    tuned = train("seed=3", f"init_from={first}")
    cli("average", "branch", tuned, "-o", "mean")
    assert_close(weights("mean"), mean_of(weights("branch"), weights(tuned)))


def test_folds_get_no_score_on_samples_that_one_trained_on(train, cli):
    runs = [train("data.folds=2", f"data.fold={fold}") for fold in (0, 1)]
    result = cli("average", *runs, "-o", "mean")
    assert result.json() == {} and "gets no val/ metrics" in result.err
    assert "may have trained on its val samples" in cli("eval", "mean").err


def test_regression_keeps_its_units_and_refuses_another_scaling(train, cli):
    write_table("rows.csv", scale=100)
    runs = [train("model=mlp", each, base=TABLE) for each in ("optimizer.lr=0.01", "optimizer.lr=0.02", "seed=1")]
    cli("average", *runs[:2], "-o", "mean")
    assert_close(weights("mean"), mean_of(*map(weights, runs[:2])), 1e-3)
    assert "mean different things" in cli("average", runs[0], runs[2], "-o", "no", code=2).err


@pytest.mark.slow
def test_adapters_are_merged_before_the_mean(train, cli):
    pytest.importorskip("peft")
    base = train()
    runs = [train("adapter=lora", "adapter.rank=2", f"init_from={base}", f"seed={seed}") for seed in (1, 2)]
    cli("average", *runs, "-o", "mean")
    for run in runs:
        cli("export", run)
    assert_close(weights("mean"), mean_of(*(load_file(run / "export/model.safetensors") for run in runs)))
    cli("export", "mean")


def test_python_averages_a_run_of_given_objects():
    given = {"model": Net(batch_norm=True), "train": Blobs(50), "val": Blobs(21, 1)}
    runner.train(
        "trainer.epochs=2", "loader.batch_size=25", "checkpoint.every_steps=2", "logger=none", directory="run", **given
    )
    result = runner.average("run", last=2, directory="mean", **given)
    assert result.metrics == result.evaluate()
    hidden = result.model.backbone[1](blobs(50)[0].flatten(1))
    torch.testing.assert_close(result.model.backbone[2].running_mean, hidden.mean(0))


def test_an_export_names_its_step_and_a_resume_says_that_it_is_left_behind(train, cli):
    run = train()
    assert "step 15" in cli("export", run, "-o", "deployed").out
    assert json.loads(Path("deployed/model.json").read_text())["step"] == 15
    cli("resume", run, "trainer.epochs=4")
    assert "deployed/model.safetensors (step 15)" in (run / "train.log").read_text()


class Counting:
    steps = 0

    def __call__(self, model, batch):
        self.steps += model.training
        return runner.Output({"loss": F.cross_entropy(model(batch[0]), batch[1])}, {"steps": float(self.steps)})

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_tasks_state_is_kept_and_a_stream_gives_the_statistics(train, cli):
    own = ["~task", f"+task._target_={__name__}.Counting", "data.train._target_=tests.support.parts.Stream"]
    run = train(*own, NORM, "trainer.max_steps=10", "checkpoint.every_steps=5")
    result = cli("average", run, "--last=2", "-o", "mean")
    assert result.json()["val/steps"] == 10
    assert "on 48 training samples" in result.err
