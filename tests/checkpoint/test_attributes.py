"""State outside any `state_dict`. A stopped run is compared with an unbroken one, and that with a plain loop."""

import itertools
import shutil
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import runner
from runner.checkpoint.attributes import changes
from runner.checkpoint.attributes.encoding import find_class
from runner.parallel.group import Group
from tests.support import hidden
from tests.support.parts import Net, blobs
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, rows, weights

HIDDEN = hidden.__name__
TEACHER = f"callbacks.teacher={{_target_:{HIDDEN}.Teacher}}"
LSTM = ["~model", f"+model={{_target_:{HIDDEN}.Lstm}}", "loader.shuffle=false", "loader.split_val=false"]
REINFORCE = ["data=none", "trainer.max_steps=15", "~task", f"+task._target_={HIDDEN}.Reinforce", "~model"]
REINFORCE += ["+model={_target_:torch.nn.Linear,in_features:4,out_features:2}"]
CASES = {
    **{name: hidden.overrides(name) for name in hidden.NAMES},
    "closure": ["~task", f"+task._target_={HIDDEN}.closure_task"],
    "teacher": [TEACHER],
    "lstm": LSTM,
    "reinforce": REINFORCE,
}
RECORDED = []


def said(result):
    return result.out + result.err


def newest(run):
    return torch.load(run / "checkpoints" / f"model_iter_{record(run)['step']}.pt", weights_only=True)


def stopped_twice(train, cli, *config):
    run = train(*config, callback("Trip", "a", at=3), callback("Trip", "b", at=9, action="raise"), code=143)
    text = said(train.result) + said(cli("resume", run, code=1)) + said(cli("resume", run))
    return run, text


@pytest.mark.parametrize("case", CASES)
def test_hidden_state_resumes_to_the_same_bits(train, cli, case):
    run, text = stopped_twice(train, cli, *CASES[case])
    assert_same_run(run, train(*CASES[case]))
    assert "Checkpoints also hold" in text and "WARNING" not in text and not record(run)["attributes"]["unsaved"]


def test_the_key_gives_the_old_way_and_what_was_found_is_said_once(train, cli):
    config = hidden.overrides("number")
    assert stopped_twice(train, cli, *config)[1].count("model.count") == 1
    run, text = stopped_twice(train, cli, *config, "checkpoint.attributes=false")
    assert "attributes" not in newest(run)["state"] and "Checkpoints also hold" not in text
    assert not torch.equal(
        weights(run)["head.bias"], weights(train(*config, "checkpoint.attributes=false"))["head.bias"]
    )


def test_trial_passes_leave_no_trace(train):
    torch.manual_seed(0)
    task, model = hidden.Task(), hidden.Lstm()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in zip(*(tensor.split(12) for tensor in blobs(50)), strict=True):
        optimizer.zero_grad()
        task(model, batch).losses["loss"].backward()
        optimizer.step()
    with torch.no_grad():
        losses = [
            task(model.eval(), batch).losses["loss"] for batch in zip(*(t.split(12) for t in blobs(21, 1)), strict=True)
        ]
    sgd = [
        "optimizer=sgd",
        "optimizer.lr=0.1",
        "optimizer.momentum=0",
        "optimizer.weight_decay=0",
        "lr_policy=constant",
    ]
    run = train(*LSTM, *sgd, "trainer.epochs=1", "logger=tensorboard", "~task", f"+task._target_={HIDDEN}.Task")
    assert_close(weights(run), model.state_dict(), 1e-6)
    assert rows(run, "val/loss")[0]["val/loss"] == pytest.approx(float(12 * losses[0] + 9 * losses[1]) / 21, abs=1e-6)


def test_eval_has_the_attributes_of_its_weights(train, cli):
    run = train(f"model._target_={HIDDEN}.Model", "+model.kind=number")
    assert cli("eval", run).json()["val/loss"] == record(run)["metrics"]["val/loss"]
    assert runner.load(run).model.scale.item() == pytest.approx(0.99**15)
    shutil.rmtree(run / "checkpoints")
    assert "model.scale" in cli("eval", run).err


def test_what_at_start_takes_from_the_run_follows_a_branch_and_a_longer_run(train, cli):
    run = train(TEACHER, "checkpoint.keep_every=5")
    cli("branch", run, "--step", 5, "hydra.run.dir=branch")
    assert_same_run("branch", run)
    cli("resume", run, "trainer.epochs=4")


class Decaying:
    def __init__(self, beta):
        self.beta = beta

    def after_step(self, run):
        self.beta *= 0.5
        run.log("beta", self.beta)


def test_an_override_replaces_a_saved_number_and_another_class_starts_afresh(train, cli):
    run = train(f"callbacks.d={{_target_:{__name__}.Decaying,beta:1}}", callback("Trip", at=13), code=143)
    assert "callbacks.d.beta starts from its new value" in said(cli("resume", run, "callbacks.d.beta=8"))
    assert rows(run, "beta")[-1]["beta"] == 2


def watch(**roots):
    attributes = changes.Attributes(roots, [], Group(), lambda key: None, 2**20)
    with attributes.around_at_start():
        return attributes


def note_a_step():
    RECORDED.append(1)


class Box:
    def step(self):
        note_a_step()


class Opaque:
    __slots__ = ()


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (lambda: nn.Linear(2, 2), "Linear was not there when training began"),
        (lambda: [1, F.gelu], "builtin_function"),
        (lambda: torch.zeros(2**19), "2 MiB would take the attributes past 1"),
        (lambda: np.array([None]), "ndarray"),
        (lambda: [[n] for n in range(200_001)], "more than 200,000 objects"),
    ],
)
def test_what_cannot_be_saved_is_named_once_and_again_at_a_resume(caplog, value, why):
    box = Box()
    attributes = watch(task=box)
    box.thing, box.count = value(), 1
    state, _ = attributes.state_dict(), attributes.state_dict()
    assert caplog.text.count("task.thing") == 1 and why in caplog.text and set(state) == {"task.count", ""}
    watch(task=Box()).load_state_dict(state)
    assert "could not hold task.thing" in caplog.text


def test_iterators_and_changed_globals_are_named(caplog):
    box = Box()
    box.batches = itertools.cycle([1, 2])
    attributes = watch(task=box)
    box.step()
    attributes.state_dict()
    assert attributes.found == {"saved": [], "unsaved": ["task.batches", f"{__name__}.RECORDED"]}


class Partial:
    def __init__(self):
        self.kept, self.forgotten, self.lock = torch.zeros(2), 0, None

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


def test_only_what_a_state_dict_lacks_is_saved_and_files_and_locks_are_left():
    part = Partial()
    attributes = watch(task=part)
    part.kept, part.forgotten, part.lock = torch.ones(2), 1, threading.Lock()
    attributes.state_dict()
    assert attributes.found == {"saved": ["task.forgotten"], "unsaved": []}


class Explicit(hidden.Callback):
    def state_dict(self):
        return [(name, value) for name, value in vars(self).items() if name != "draw"]

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("kind", ["array", "generators"])
def test_a_state_dict_may_hold_arrays_and_generators(train, cli, kind):
    own = f"callbacks.own={{_target_:{__name__}.Explicit,kind:{kind}}}"
    run, _ = stopped_twice(train, cli, own)
    assert_same_run(run, train(own))
    assert "attributes" not in record(run)


def test_a_checkpoint_can_name_no_class_that_acts():
    assert [find_class(name) for name in ("subprocess:Popen", "os:system", "builtins:type", "absent:A")] == [None] * 4


class Growing(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, images):
        if self.training:
            self.mean = images.mean(0) if self.mean is None else self.mean.lerp(images.mean(0), 0.1)
        return super().forward(images if self.mean is None else images - self.mean)


def test_a_buffer_that_begins_as_none_is_restored(train, cli):
    run, _ = stopped_twice(train, cli, f"model._target_={__name__}.Growing")
    assert_same_run(run, train(f"model._target_={__name__}.Growing"))
    assert cli("eval", run).json()["val/loss"] == record(run)["metrics"]["val/loss"]


def test_objects_given_again_from_python_go_back_to_the_checkpoint():
    def fit(name, steps, **given):
        settings = f"trainer.max_steps={steps}", "lr_policy=constant", "trainer.threads=1", "logger=none"
        return runner.train(*settings, directory=name, **given)

    def given():
        torch.manual_seed(0)
        return {"model": hidden.Model(), "task": hidden.Task(), "train": TensorDataset(*blobs(50))}

    fit("whole", 9, **given())
    fit("parts", 3, **(same := given()))
    runner.resume("parts", "trainer.max_steps=6", **same)
    runner.resume("parts", "trainer.max_steps=9", **given())
    assert_close(weights("parts"), weights("whole"), 0)


def killed_and_resumed(spawn, *config):
    config = [*TINY, *config, "launcher.nproc=2", "checkpoint.every_steps=4"]
    whole = spawn(*config, "hydra.run.dir=whole")
    whole.wait(0)
    spawn(*config, callback("Trip", at=11, action="SIGKILL", rank=1), "hydra.run.dir=killed").wait(1)
    resumed = spawn("resume", "killed")
    resumed.wait(0)
    assert "WARNING" not in whole.output + resumed.output
    assert_same_run("killed", "whole")


def test_each_rank_resumes_with_its_own_state(spawn, cli, tmp_path):
    killed_and_resumed(spawn, *hidden.overrides(), TEACHER)
    content = newest(tmp_path / "killed")
    first, second = content["state"]["attributes"], content["ranks"][1]["attributes"]["other"]
    assert first["task.history"] != second["task.history"]
    assert "callbacks.teacher.teacher.head.weight" in first.keys() - second.keys()  # Equal copies are stored once.
    text = said(cli("resume", "killed", "launcher.nproc=1", "trainer.epochs=4"))
    assert "that of rank 1 and above is dropped" in text


@pytest.mark.slow
@pytest.mark.parametrize("more", ["loader.num_workers=0", "loader.num_workers=2"])
@pytest.mark.parametrize("case", ["all", "closure", "lstm", "reinforce"])
def test_two_ranks_are_killed_and_resumed_to_the_same_bits(spawn, case, more):
    killed_and_resumed(spawn, *CASES.get(case, hidden.overrides()), more)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["all", "lstm", "reinforce"])
@pytest.mark.parametrize("workers", [0, 2])
def test_one_rank_is_killed_and_resumed_to_the_same_bits(spawn, train, cli, case, workers):
    config = [*CASES.get(case, [*hidden.overrides(), TEACHER]), f"loader.num_workers={workers}"]
    kill = callback("Trip", at=11, action="SIGKILL")
    spawn(*TINY, *config, "checkpoint.every_steps=4", kill, "hydra.run.dir=killed").wait(-9)
    cli("resume", "killed")
    assert_same_run("killed", train(*config))


class InOrder:
    """Its loss shows which batches came before."""

    sums = 0.0

    def __call__(self, model, batch, run):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if not model.training:
            self.sums = self.sums / 2 + run.gather(batch[0]).sum().item()
        return runner.Output({"loss": loss}, {"sums": self.sums})


def test_validation_that_is_not_split_is_that_of_one_rank(spawn, train):
    config = ["~task", f"+task._target_={__name__}.InOrder", "trainer.epochs=1"]
    spawn(*TINY, *config, "launcher.nproc=2", "loader.split_val=false", "hydra.run.dir=two").wait(0)
    assert record("two")["metrics"] == pytest.approx(record(train(*config))["metrics"], abs=1e-5)
