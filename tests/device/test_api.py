import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner
from tests.device.cases import QUIET, SIX_STEPS, assert_agree, assert_trained_alike
from tests.support.parts import Net, Trip, blobs
from tests.support.runs import assert_close, assert_same_run, weights

IMAGES, LABELS = blobs(30)
TARGETS = {"classification": LABELS, "regression": 50 + 10 * IMAGES.flatten(1)[:, :3]}


def objects(task="classification", **options):
    torch.manual_seed(0)
    data = TensorDataset(IMAGES, TARGETS[task])
    return {"model": Net(**options), "train": data, "val": data}


def on(device):
    return [*QUIET, *SIX_STEPS, "loader.batch_size=8", "trainer.deterministic=true", f"trainer.device={device}"]


@pytest.mark.parametrize("task", TARGETS)
def test_a_result_scores_and_predicts_as_the_cpus(device, task):
    found, expected = (runner.train(f"task={task}", *on(kind), **objects(task)) for kind in (device, "cpu"))
    assert_trained_alike(found.directory, expected.directory, device)
    other = TensorDataset(IMAGES[:7] + 1, TARGETS[task][:7])
    assert_agree([found.evaluate(), found.evaluate(other)], [expected.evaluate(), expected.evaluate(other)], device)
    for inputs in (IMAGES[:7], IMAGES[:7].numpy(), list(IMAGES[:7]), other):
        assert_agree(found.predict(inputs), expected.predict(inputs), device)
    assert_agree(found.predict(IMAGES.to(device)), expected.predict(IMAGES), device)
    assert_agree(expected.predict(IMAGES.to(device)), expected.predict(IMAGES), device)
    # The given model is back on the CPU, with the trained weights.
    assert_close(found.model.state_dict(), weights(found.directory), 1e-5)


def test_resume_ends_with_the_same_bits(device):
    options = {"dropout": 0.2, "batch_norm": True}
    with pytest.raises(SystemExit):
        runner.train(*on(device), directory="run", callbacks={"trip": Trip(4)}, **objects(**options))
    runner.resume("run", callbacks={"trip": Trip(4)}, **objects(**options))
    assert_same_run("run", runner.train(*on(device), **objects(**options)).directory)


@pytest.mark.parametrize("best", [False, True])
def test_load_gives_a_model_in_the_targets_units(device, best):
    run = runner.train("task=regression", *on(device), **objects("regression")).directory
    result = runner.load(run, best, **objects("regression"))
    rows = [{f"value_{n}": value for n, value in enumerate(row)} for row in result.model(IMAGES).tolist()]
    assert_agree(result.predict(IMAGES), [{"input": n} | row for n, row in enumerate(rows)], device)
    assert_agree([result.evaluate()], [result.metrics], device)


class Scaled(nn.Module):
    """A task whose buffer every method needs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, model, batch):
        return runner.Output({"loss": nn.functional.cross_entropy(model(batch[0]) * self.scale, batch[1])})

    def predict(self, model, inputs):
        return [{"top": value} for value in (model(inputs) * self.scale).amax(1).tolist()]


def test_a_task_that_is_a_module_predicts_on_the_device(device):
    given = objects() | {"task": Scaled()}
    result = runner.train(*on(device), **given)
    expected = [{"input": n} | row for n, row in enumerate(Scaled().predict(given["model"], IMAGES))]
    assert_agree(result.predict(IMAGES), expected, device)
    assert given["task"].scale.is_cpu
