"""What an optimizer keeps outside its state dict, and what callbacks change in it, across a resume."""

from collections import deque
from pathlib import Path

import pytest
import torch

import runner
from runner.checkpoint.files import read_checkpoint
from runner.optim.hidden_state import HiddenState
from runner.tensors.copies import snapshot
from tests.support.optimizers import (
    HERE,
    SAM,
    WITH_SAM,
    Adding,
    Agreeing,
    Lookahead,
    by_config,
    calling,
    head_only,
    keep_compiler,
)
from tests.support.parts import Blobs, Net, Trip
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, weights

SMALL = [override for override in TINY if not override.startswith(("--", "model=", "data="))]
STOP = callback("Trip", at=7)
KINDS = {
    "sam": (WITH_SAM, "the optimizer optimizer.base_optimizer"),
    "inner attribute": ([*WITH_SAM, f"optimizer.base_optimizer._target_={HERE}.Slowing"], "the optimizer"),
    "lookahead": (by_config("Lookahead", lr=0.01), "optimizer.state['steps']"),
    "named entry": ([*by_config("Counting", lr=0.1), "checkpoint.sharded=true"], "optimizer.state['k']"),
    "weight decay": ([calling("Decaying")], "the weight_decay of optimizer"),
    "weight decay of sam": ([*WITH_SAM, "+optimizer.weight_decay=1e-4", calling("Decaying")], "the weight_decay"),
    "requires_grad": (["optimizer=adamw", calling("Unfreezing")], "the requires_grad"),
    "modes": (["+model.dropout=0.3", calling("Quietening")], "the train mode"),
}


def log_of(run):
    return Path(run, "train.log").read_text()


def given(*callbacks):
    torch.manual_seed(0)
    return {"model": Net(), "train": Blobs(50), "optimizer": head_only, "callbacks": list(callbacks)}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_named_once_and_resumes_to_the_same_bits(train, cli, kind):
    config, words = KINDS[kind]
    whole, run = train(*config, "checkpoint.every_steps=2"), train(*config, STOP, code=143)
    cli("resume", run)
    assert_same_run(run, whole)
    assert log_of(whole).count(f"also saving {words}") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "parallel"),
    [*((kind, "ddp") for kind in KINDS), ("lookahead", "fsdp"), ("weight decay", "fsdp"), ("requires_grad", "fsdp")],
)
def test_each_kind_resumes_to_the_same_bits_on_two_ranks(spawn, train, kind, parallel):
    config = [*TINY, *KINDS[kind][0], "launcher.nproc=2", f"trainer.parallel={parallel}"]
    config += [calling("Agreeing")] if parallel == "ddp" else []
    spawn(*config, "hydra.run.dir=whole").wait(0)
    spawn(*config, STOP, "hydra.run.dir=run").wait(143)
    spawn("resume", "run").wait(0)
    assert_same_run("run", "whole")
    if kind == "requires_grad":
        assert_close(weights("run"), weights(train(*KINDS[kind][0])))


@pytest.mark.slow
def test_on_two_ranks_a_task_that_unfreezes_within_a_step_is_stopped(spawn):
    own = ["~task", "+task._target_=tests.support.optimizers.unfreezing_task"]
    spawn(*TINY, *own, "freezer=backbone", "launcher.nproc=2", "hydra.run.dir=run").wait(1)
    assert "unfrozen in the middle of a step" in record("run")["error"]


def test_an_option_that_cannot_be_saved_is_named():
    class Editing:
        def after_step(self, run):
            run.optimizer.param_groups[0]["momentum"] = torch.tensor(0.5)

    assert log_of(runner.train(*SMALL, **given(Editing())).directory).count("momentum of optimizer to a value") == 1


def test_edits_give_a_plain_loops_weights(train):
    def before(step, model, optimizer):
        model.backbone.requires_grad_(3 <= step < 6 or step >= 10)
        optimizer.param_groups[0]["weight_decay"] *= 1.1 if step else 100

    run = train(*PLAIN, calling("Unfreezing"), calling("Decaying"))
    assert_close(weights(run), plain_loop(before=before)[0].state_dict())


@pytest.mark.slow
def test_a_compiled_step_follows_edits_without_a_graph_for_each(train, monkeypatch):
    keep_compiler(monkeypatch)
    run = train(calling("Decaying"), calling("Unfreezing"), "trainer.compile=true", callback("TracingOnly"))
    assert "alone" not in log_of(run)
    assert_close(weights(run), weights(train(calling("Decaying"), calling("Unfreezing"))))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lookahead_adamw", "madgrad", "adafactorbv", "lamb"])
def test_timms_optimizers_resume_to_the_same_bits(name):
    optim = pytest.importorskip("timm.optim")
    made = {"optimizer": lambda model: optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.05)}
    whole = runner.train(*SMALL, **given() | made)
    with pytest.raises(SystemExit):
        runner.train(*SMALL, **given(Trip(7)) | made, directory="run")
    runner.resume("run", **given(Trip(7)) | made)
    assert_same_run("run", whole.directory)


def test_a_callbacks_flag_outlasts_a_stage_of_the_freezer_that_is_about_other_parameters(train):
    def before(step, model, optimizer):
        model.backbone.requires_grad_(3 <= step < 6 or step >= 10)
        model.head.bias.requires_grad_(step < 8)

    run = train(*PLAIN, calling("Unfreezing"), "freezer=dynamic", "+freezer.rules={a:{regex:head.bias,step:8}}")
    assert_close(weights(run), plain_loop(before=before)[0].state_dict())


@pytest.mark.parametrize(
    ("at", "ranks"),
    [(0, 1), (3, 1), pytest.param(3, 2, marks=pytest.mark.slow)],
    ids=["at_start", "later", "two ranks"],
)
def test_an_added_group_trains_as_in_a_plain_loop_and_resumes(at, ranks):
    expected, _ = plain_loop(head_only, before=lambda step, *both: step == at and Adding.add(*both))
    config = [*SMALL, *PLAIN, f"launcher.nproc={ranks}"]
    whole = runner.train(*config, **given(Adding(at), Agreeing()))
    assert_close(whole.model.state_dict(), expected.state_dict())
    with pytest.raises(SystemExit):
        runner.train(*config, **given(Adding(at), Agreeing(), Trip(7)), directory="run")
    runner.resume("run", **given(Adding(at), Agreeing(), Trip(7)))
    assert_same_run("run", whole.directory)


def test_the_config_of_a_resume_wins_over_an_edit_and_reaches_an_inner_optimizer(train, cli):
    def final(run):
        return read_checkpoint(run / "checkpoints/model_iter_15.pt")["state"]["edits"]["optimizer"]["options"][
            "default"
        ]

    run = train(calling("Decaying", first=1), STOP, code=143)
    assert "takes the place of" in cli("resume", run, "optimizer.weight_decay=0.02").out
    assert final(run)["weight_decay"] == pytest.approx((0.02, 0.02 * 1.1**8))
    run = train(calling("Decaying", first=1), STOP, code=143)
    cli("resume", run, "callbacks.decaying.first=5")
    assert final(run)["weight_decay"] == pytest.approx((1e-4, 5e-4 * 1.1**8))

    dropped = "{phases:[{kind:constant,start:0.9,steps:7},{kind:constant,start:0.2}],sets:optimizer.momentum}"
    run = train(*WITH_SAM, STOP, code=143)
    cli("resume", run, "optimizer.momentum=0.2")
    assert_close(weights(run), weights(train(*WITH_SAM, f"schedules.m={dropped}")), 0)


def test_without_the_key_what_a_resume_would_lose_is_named(train):
    log = log_of(train(*WITH_SAM, calling("Unfreezing"), "checkpoint.attributes=false"))
    assert "optimizer.base_optimizer is an optimizer whose state a resume will not restore" in log
    assert "requires_grad of some parameters, which a resume will not restore" in log


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_built_in_optimizer_gets_no_more_state_and_no_message(train, optimizer):
    config = [f"optimizer={optimizer}", "trainer.max_steps=2", "freezer=backbone" if optimizer == "sgd" else "seed=0"]
    runs = [train(*config, f"checkpoint.attributes={value}") for value in ("true", "false")]
    first, second = (read_checkpoint(run / "checkpoints/model_iter_2.pt")["state"] for run in runs)
    keys = [key for key in first if key.endswith("optimizer")]
    assert keys and "edits" not in first and "checkpoint.attributes" not in log_of(runs[0])
    torch.testing.assert_close({key: first[key] for key in keys}, {key: second[key] for key in keys})


def test_a_rate_that_no_update_uses_is_named_once_and_one_set_before_the_update_is_used():
    class Late:
        def after_step(self, run):
            run.optimizer.param_groups[0]["lr"] = 0.02

    class InTime:
        before_update = Late.after_step

    assert log_of(runner.train(*SMALL, **given(Late())).directory).count("callbacks.late: after_step sets") == 1
    result = runner.train(*SMALL, *PLAIN, **given(InTime()))
    expected, _ = plain_loop(lambda model: torch.optim.SGD(model.head.parameters(), lr=0.02, momentum=0.9))
    assert_close(result.model.state_dict(), expected.state_dict())
    assert "no effect" not in log_of(result.directory)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda optimizer: optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(2))]}), "constructor"),
        (lambda optimizer: optimizer.param_groups[0]["params"].pop(), "requires_grad_"),
    ],
)
def test_an_edit_that_a_resume_could_not_repeat_is_refused(edit, words):
    class Editing:
        def after_step(self, run):
            edit(run.optimizer)

    with pytest.raises(runner.RunError, match=words):
        runner.train(*SMALL, **given(Editing()))


def test_nested_wrappers_stay_linked_and_what_cannot_be_saved_is_named(caplog):
    def made():
        torch.manual_seed(0)
        model = Net()
        optimizer = SAM(model.parameters(), Lookahead, lr=0.01)
        return model, optimizer, HiddenState(optimizer, model, "optimizer")

    def step(model, optimizer):
        model(torch.ones(2, 1, 4, 4)).sum().backward()
        optimizer.step(lambda: model(torch.ones(2, 1, 4, 4)).sum().backward())
        optimizer.zero_grad()

    (model, optimizer, state), (other, resumed, restored) = made(), made()
    for _ in range(3):
        step(model, optimizer)
    optimizer.state["recent"] = deque([1.0])
    other.load_state_dict(model.state_dict())
    restored.load_state_dict(snapshot(state.state_dict(), "state"))
    assert "optimizer.state['recent'] cannot be saved" in caplog.text
    for pair in ((model, optimizer), (other, resumed)):
        pair[1].param_groups[0]["lr"] = 0.5
        step(*pair)
    assert resumed.base_optimizer.optimizer.param_groups[0]["lr"] == 0.5
    assert_close(other.state_dict(), model.state_dict(), 0)
