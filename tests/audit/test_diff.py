"""`runner diff`. The expected values come from where the difference was planted, or from a formula."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import runner
from runner.loader.order import Order
from runner.store.losses import read_losses
from tests.audit.test_replay import contents
from tests.support.parts import Net, blobs
from tests.support.runs import EVERYTHING, ROOT, TINY, callback

# Each run stores its own edit of this module, under the same name.
SOURCE = """
import os
import torch
from torch import nn
from tests.support.parts import Blobs

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient

class Scale(nn.Module):
    def forward(self, x):
        return Double.apply(x) * float(os.environ.get("DIFFED_FACTOR", 1))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.scale, self.head = nn.Linear(16, 8), nn.Tanh(), Scale(), nn.Linear(8, 3)
        pass

    def forward(self, images):
        hidden = self.act(self.first(images.flatten(1)))
        return self.head(hidden + self.scale(hidden))

class Samples(Blobs):
    def __init__(self):
        super().__init__(50)
        self.edited = False

    def origin(self, index):
        return {"file": f"blob{index}.png"}

class Decay:
    def after_step(self, run):
        for group in run.optimizer.param_groups:
            group["weight_decay"] = 0.0
"""
MINE = ["~model", "+model._target_=diffed.Model", "~data.train", "+data.train._target_=diffed.Samples"]
MINE += ["optimizer=sgd", "optimizer.lr=0.05", "optimizer.weight_decay=0", "lr_policy=constant", "data.val=null"]
TWO = "launcher.nproc=2"
SAMPLE = 37
ITS_STEP = next(step for step in range(5) if SAMPLE in Order(50, 12).samples(step))
# The edit, and the step, stage and layer that it must be found at.
EDITS = {
    "weights": (("pass", "self.head.weight.data[0, 0] += 0.5"), (0, "start", "head")),
    "sample": (("self.edited = False", f"self.images[{SAMPLE}, 0, 1, 2] += 1"), (ITS_STEP, "data", None)),
    "label": (("self.edited = False", f"self.labels[{SAMPLE}] = 0"), (ITS_STEP, "data", None)),
    "activation": (("nn.Tanh()", "nn.ReLU()"), (0, "forward", "act")),
    "backward": (("2 * gradient", "3 * gradient"), (0, "backward", "scale")),
    "residual": (("hidden + self", "hidden - self"), (0, "forward", "Model")),
}


@pytest.fixture
def pair(cli, spawn):
    """Train the runs `a` and `b`, the second with the edits in its code."""

    def train(*edits, both=(), in_b=()):
        edited = SOURCE
        for old, new in edits:
            assert old in edited
            edited = edited.replace(old, new)
        for name, source, more in (("a", SOURCE, ()), ("b", edited, in_b)):
            Path("diffed.py").write_text(source)
            arguments = *TINY, *MINE, *both, *more, f"hydra.run.dir={name}"
            spawn(*arguments).wait(0) if TWO in arguments else cli(*arguments)
            sys.modules.pop("diffed", None)
        Path("diffed.py").write_text("raise RuntimeError('the code of today')")

    return train


def diffed(cli, a="a", b="b", code=1):
    return cli("diff", a, b, "--json", code=code).json()


def place(found):
    return found["step"], found["stage"], found["layer"]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_found_at_its_step_stage_and_layer(pair, cli, name):
    edit, expected = EDITS[name]
    pair(edit)
    before, found = contents("."), diffed(cli)
    assert place(found) == expected and not found["size"]["is_rounding"] and contents(".") == before
    assert list(found["differences"]["code"]) == ["diffed.py"] and not found["differences"]["config"]
    if expected[1] == "data":
        assert found["samples"] == [{"index": SAMPLE, "file": f"blob{SAMPLE}.png"}]
        assert (found["size"]["values"], found["size"]["largest"]) == (1, pytest.approx(1))
    if name == "activation":
        assert "The layer is Tanh() in A, and ReLU() in B." in found["detail"]
    if name == "backward":
        assert found["loss_step"] == 1 and found["size"]["relative"] == pytest.approx(0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("sample", [TWO, "trainer.accumulate=2"]),
        ("backward", [TWO]),
        ("activation", [TWO, "trainer.parallel=fsdp", "checkpoint.sharded=true"]),
        ("sample", ["trainer.slices=3"]),
        ("activation", ["trainer.compile=true", callback("TracingOnly")]),
    ],
    ids=str,
)
def test_an_edit_is_found_however_the_step_is_computed(pair, cli, monkeypatch, name, more):
    monkeypatch.setattr(torch, "compile", torch.compile)  # TracingOnly replaces both.
    monkeypatch.setattr("torch._inductor.compile", torch._inductor.compile)
    pair(EDITS[name][0], both=more)
    found = diffed(cli)
    assert place(found) == EDITS[name][1]
    assert [row["index"] for row in found["samples"]] == [SAMPLE] * (name == "sample")


@pytest.mark.parametrize("more", [[], pytest.param([TWO], marks=pytest.mark.slow)], ids=str)
def test_a_weight_decay_from_step_300_is_found_from_the_last_equal_checkpoint(pair, cli, more):
    both = ["trainer.epochs=62", "checkpoint.keep_every=95", "callbacks.decay={_target_:diffed.Decay}", *more]
    pair(("= 0.0", "= 0.1 * (run.step >= 300)"), both=both)
    found = diffed(cli)
    assert place(found) == (300, "update", "first") and (found["start"], found["loss_step"]) == (285, 301)
    assert found["size"]["relative"] == pytest.approx(0.05 * 0.1, rel=0.05) and not found["size"]["is_rounding"]
    assert "weight_decay is 0.0 in A, and 0.1 in B" in found["detail"]


def test_a_difference_in_the_last_update_is_found_though_no_loss_shows_it(pair, cli):
    pair(("= 0.0", "= 0.1 * (run.step >= 14)"), both=["callbacks.decay={_target_:diffed.Decay}"])
    found = diffed(cli)
    assert place(found) == (14, "update", "first") and found["loss_step"] is None


def test_another_order_of_operations_is_called_rounding(pair, cli):
    pair(("hidden + self.scale(hidden)", "(hidden / 3 + self.scale(hidden) / 3) * 3"))
    text = cli("diff", "a", "b", code=1).out
    assert 'step 0, in the forward pass, in the layer "Model"' in text and "as small as rounding" in text


@pytest.mark.parametrize("more", ["trainer.accumulate=3", pytest.param(TWO, marks=pytest.mark.slow)])
def test_another_cut_of_the_batch_is_called_rounding(pair, cli, more):
    pair(in_b=[more])
    found = diffed(cli)
    assert found["step"] == 0 and found["size"]["is_rounding"] and "cuts the batch" in found["notes"][0]
    assert more.partition("=")[0] in found["differences"]["config"]
    assert found["differences"]["hardware"] == ({"processes": [1, 2]} if more == TWO else {})


def test_a_layer_that_is_cut_in_two_is_called_rounding(pair, cli):
    halves = """self.low, self.high = nn.Linear(16, 3), nn.Linear(16, 5)
        for name in ("weight", "bias"):
            getattr(self.low, name).data, getattr(self.high, name).data = getattr(self.first, name).data.split([3, 5])
        del self.first"""
    joined = "torch.cat([half(images.flatten(1) / 3 * 3) for half in (self.low, self.high)], 1)"
    pair(("pass", halves), ("self.first(images.flatten(1))", joined))
    found = diffed(cli)
    assert found["step"] == 0 and found["size"]["is_rounding"] and "divided into other layers" in found["detail"]


def test_renamed_layers_are_matched(pair, cli):
    pair(("self.first", "self.stem"), ("2 * gradient", "(2 + (gradient.shape[0] == 2)) * gradient"))
    assert place(diffed(cli)) == (4, "backward", "scale")  # An epoch's last batch has two samples.


@pytest.mark.slow
def test_a_layer_that_only_one_run_has_is_named(pair, cli):
    pair(("pass", "self.norm = nn.LayerNorm(8)"), ("self.head(hidden +", "self.head(self.norm(hidden) +"))
    found = diffed(cli)
    assert place(found) == (0, "start", "norm") and found["detail"] == "Only B has it."


def test_a_resumed_run_equals_its_unbroken_twin(train, cli):
    whole, stopped = train(*EVERYTHING), train(*EVERYTHING, callback("Trip", at=8), code=143)
    assert "equal in the 8 steps that both have taken. A has 15." in cli("diff", whole, stopped).out
    cli("resume", stopped)
    found = diffed(cli, whole, stopped, code=0)
    assert place(found) == (None, None, None) and found["start"] == 15 and found["repeats"]
    assert all(key.startswith("callbacks.trip") for key in found["differences"].pop("config"))
    assert found["differences"] == {"code": {}, "data": {}, "packages": {}, "hardware": {}}


@pytest.mark.slow
def test_a_run_equals_the_beginning_of_a_longer_one(train, cli):
    runs = [train(*EVERYTHING, "lr_policy=constant", "checkpoint.keep=1", f"trainer.epochs={n}") for n in (1, 3)]
    assert diffed(cli, *runs, code=0)["repeats"]


@pytest.mark.slow
def test_a_change_at_a_resume_is_listed_with_its_step(train, cli):
    whole, stopped = train("optimizer.lr=0.01"), train("optimizer.lr=0.01", callback("Trip", at=8), code=143)
    cli("resume", stopped, "optimizer.lr=0.02")
    found = diffed(cli, whole, stopped)
    assert place(found) == (8, "update", "backbone.1")
    assert found["differences"]["config"]["optimizer.lr"] == [0.01, "0.01, from step 8 0.02"]


def test_a_run_that_no_longer_repeats_is_compared_by_its_records(pair, cli, monkeypatch):
    both = ["checkpoint.keep_every=5", "callbacks.decay={_target_:diffed.Decay}"]
    pair(("= 0.0", "= 0.1 * (run.step >= 9)"), both=both)
    packages = Path("b/code/packages.txt")
    packages.write_text(packages.read_text() + "upgraded==2.0\n")
    monkeypatch.setenv("DIFFED_FACTOR", "1.001")
    found = diffed(cli)
    assert place(found) == (9, None, None) and not found["repeats"] and found["start"] == 5
    assert found["losses"] == [read_losses(Path(run, "losses.bin"))[10] for run in "ab"]
    assert found["differences"]["packages"] == {"upgraded": [None, "2.0"]}
    text = cli("diff", "a", "b", code=1).out
    assert "A no longer repeats here: its step 5" in text and "after 10 steps differ in first.weight" in text


@pytest.mark.slow
def test_a_run_that_has_diverged_is_compared_up_to_there(pair, cli, train):
    pair()
    Path("diffed.py").write_text(SOURCE.replace("self.edited = False", f"self.images[{SAMPLE}] = torch.nan"))
    diverged = train(*MINE, code=1)
    sys.modules.pop("diffed", None)
    found = diffed(cli, "a", diverged)
    assert place(found) == (ITS_STEP, "data", None) and not found["size"]["is_rounding"]


def test_a_run_of_an_earlier_format_equals_its_copy(cli):
    shutil.copytree(ROOT / "tests/stored/format_4/fitted", ".", dirs_exist_ok=True)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("*.pt"))
    assert diffed(cli, "run", "copy", code=0)["repeats"]
    assert "nowhere" in cli("diff", "run", "nowhere", code=2).err


def test_python_takes_the_objects_of_each_run():
    class Decay:
        def after_step(self, run):
            run.model.head.bias.data.mul_(0.5 if run.step == 7 else 1)

    def task(model, batch):
        return runner.Output({"loss": F.cross_entropy(model(batch[0]), batch[1])})

    given = {"train": TensorDataset(*blobs(50)), "task": task}
    for name, more in (("a", {}), ("b", {"callbacks": [Decay()]})):
        torch.manual_seed(0)
        given["model"] = Net()
        common = "trainer.max_steps=9", "logger=none", "checkpoint.keep_every=4"
        runner.train(*common, directory=name, **given, **more)
    before = given["model"].head.weight.clone()
    found = runner.diff("a", "b", **given, given_b={"callbacks": [Decay()]})
    assert (found.step, found.stage, found.layer, found.equal) == (6, "update", "head", False)
    assert "head.bias" in str(found) and torch.equal(given["model"].head.weight, before)
    assert "pass task=" in runner.diff("a", "b").notes[0] and runner.diff("a", "a", **given).equal
