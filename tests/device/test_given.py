"""A model or data that is already on the device trains as it does from the host."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

import runner
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from runner.models.faster_rcnn import faster_rcnn
from runner.tasks import box_targets
from tests.support.parts import Blobs, Net, blobs
from tests.support.runs import assert_close, record, weights

SMALL = ["loader.batch_size=12", "trainer.max_steps=3", "trainer.threads=1", "logger=none"]


class Items:
    """A data set that can only be read sample by sample."""

    def __init__(self, inputs, targets):
        self.pairs = list(zip(inputs, targets, strict=True))

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return self.pairs[index]


def subset(inputs, targets):
    return Subset(TensorDataset(inputs, targets), torch.arange(2, 28, device=inputs.device))


def trained(name, overrides, kind, make_model, targets_of, model_on="cpu", data_on="cpu", on="cpu"):
    torch.manual_seed(0)
    images, labels = blobs(30)
    data, model = kind(images.to(data_on), targets_of(labels).to(data_on)), make_model().to(model_on)
    result = runner.train(*SMALL, *overrides, f"trainer.device={on}", model=model, train=data, val=data, directory=name)
    assert {parameter.device.type for parameter in model.parameters()} == {model_on}
    assert result.evaluate() == pytest.approx(result.metrics, rel=1e-4)
    assert len(result.predict(images[:2].to(data_on))) == 2
    return result


def assert_as_from_the_host(device, *arguments, model_on="cpu", data_on="cpu", on=None):
    found = trained("found", *arguments, model_on, data_on, on or device)
    expected = trained("expected", *arguments)
    assert_close(weights("found"), weights("expected"), 1e-4)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-3)


@pytest.mark.parametrize("kind", [TensorDataset, Items])
@pytest.mark.parametrize("there", ["model", "data", "model and data", "model and data, but the run is not"])
def test_regression_standardises_its_targets(device, there, kind):
    places = {f"{what}_on": device for what in ("model", "data") if what in there}
    task = (["task=regression"], kind, lambda: Net(classes=1), lambda labels: labels * 10.0 + 100)
    assert_as_from_the_host(device, *task, **places, on="cpu" if "not" in there else None)
    assert record("found")["facts"]["target_fold"]["mean"] == [110]


@pytest.mark.parametrize("kind", [TensorDataset, Items, subset])
@pytest.mark.parametrize(
    "overrides",
    [["sampler=balanced"], ["+task.class_weights=balanced"], ["data.augment.flip=true", "data.augment.shift=1"]],
    ids=["sampler", "class weights", "augment"],
)
def test_all_that_reads_the_data_takes_it_from_the_device(device, overrides, kind):
    assert_as_from_the_host(device, overrides, kind, Net, lambda labels: labels.clamp(max=2), data_on=device)


def test_folds_are_cut_from_data_on_the_device(device):
    for name, place in (("found", device), ("expected", "cpu")):
        torch.manual_seed(0)
        data = TensorDataset(*(tensor.to(place) for tensor in blobs(30)))
        overrides = ["data.folds=3", "data.fold=1", f"trainer.device={place}"]
        runner.train(*SMALL, *overrides, model=Net(), train=data, directory=name)
    assert_close(weights("found"), weights("expected"), 1e-4)
    assert record("found")["data"] == record("expected")["data"]


@pytest.mark.parametrize(
    "there", [pytest.param("model", marks=pytest.mark.hardware("the stand-in holds no lazy parameter")), "data"]
)
def test_lazy_layers_get_their_sizes(device, there):
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(3, device=device if there == "model" else "cpu"))
    data = TensorDataset(*(tensor.to(device if there == "data" else "cpu") for tensor in blobs(30)))
    result = runner.train(*SMALL, f"trainer.device={device}", model=model, train=data, directory="run")
    assert result.status == "finished" and model[1].weight.shape == (3, 16)
    assert model[1].weight.is_cpu == (there == "data")


def test_box_targets_are_measured_with_the_model_and_the_boxes_on_the_device(device):
    model = faster_rcnn(name="resnet18", num_classes=2, pretrained=False, fpn=False, stages=1, min_size=64, max_size=64)

    def measured(place):
        boxes = torch.tensor([[4.0, 6, 36, 40], [20, 8, 52, 38]]).to(place)
        target = {"boxes": boxes, "labels": torch.ones(2, dtype=torch.long).to(place)}
        return box_targets.measure(model.to(place), [(torch.zeros(3, 64, 64).to(place), target)])

    expected = measured("cpu")
    assert any(expected["mean"]) and measured(device) == expected


def test_data_that_uses_the_device_gets_no_workers(device):
    def workers(dataset, collate=None):
        return MultiEpoch(Source(dataset, Order(len(dataset), 4), collate), torch.device(device), 2).num_workers

    assert workers(Blobs(8)) == 2
    assert workers(Items(*(tensor.to(device) for tensor in blobs(8)))) == 0
    assert workers(Blobs(8), lambda items: [tensor.to(device).cpu() for tensor in default_collate(items)]) == 0


@pytest.mark.parametrize(("jobs", "workers"), [(1, 8), (4, 3), (16, 0)])
def test_a_sweeps_jobs_divide_the_workers(device, monkeypatch, jobs, workers):
    monkeypatch.setattr("runner.system.processes.cores", lambda: 16)
    monkeypatch.setenv("RUNNER_PARALLEL_JOBS", str(jobs))
    assert MultiEpoch(Source(Blobs(8), Order(8, 4)), torch.device(device)).num_workers == workers
