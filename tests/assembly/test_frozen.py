import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import runner
from tests.support.parts import Blobs, Net, blobs
from tests.support.runs import PARTS, TINY, assert_close, assert_same_run, record, said, weights
from tests.support.teachers import beside_base, taught

TEACHERS = "tests.support.teachers"
PLAIN = ["trainer.max_steps=3", "loader.batch_size=12", "loader.shuffle=false", "lr_policy=constant", "logger=none"]
PLAIN += ["optimizer.lr=0.1", "optimizer.momentum=0", "optimizer.weight_decay=0", "trainer.device=cpu"]
RANDOM = f"frozen.teacher={{_target_:{PARTS}.Net,dropout:0.5,batch_norm:true}}"
TAUGHT = ["~task", f"+task._target_={TEACHERS}.taught"]
LORA = ["adapter=lora", "adapter.train=null", "adapter.rank=2"]
BESIDE_BASE = [*LORA, "~task", f"+task._target_={TEACHERS}.beside_base"]


def from_run(directory):
    return f"frozen.teacher={{_target_:runner.load,directory:{directory}}}"


def plain_loop(model, loss):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for images, labels in zip(*(tensor.split(12) for tensor in blobs(36)), strict=True):
        optimizer.zero_grad()
        loss(images, labels).backward()
        optimizer.step()
    return model.state_dict()


def test_a_given_teacher_teaches_as_in_a_plain_loop_and_is_given_back_as_it_was():
    model, teacher = Net(), Net(dropout=0.5, batch_norm=True)
    twin, still = copy.deepcopy(model), copy.deepcopy(teacher).eval()
    objects = {"model": model, "train": Blobs(36), "val": Blobs(9, 1), "task": taught}
    result = runner.train(*PLAIN, **objects, frozen={"teacher": teacher}, directory="run")
    assert_close(weights("run"), plain_loop(twin, lambda images, _: F.mse_loss(twin(images), still(images))))
    assert_close(teacher.state_dict(), still.state_dict(), 0)
    assert teacher.training and all(p.requires_grad and p.grad is None for p in teacher.parameters())
    assert result.evaluate()["val/loss"] == pytest.approx(result.metrics["val/loss"])
    with pytest.raises(runner.ConfigError, match="pass frozen= to"):
        runner.resume("run", "trainer.max_steps=4", **objects)
    with pytest.raises(runner.ConfigError, match=r"(?s)frozen.teacher does not have the weights.*accept_data=True"):
        runner.resume("run", "trainer.max_steps=4", **objects, frozen={"teacher": Net()})


def test_a_frozen_model_changes_no_random_number_and_is_in_no_checkpoint(train):
    def tensors(value):
        if isinstance(value, dict | list | tuple):
            return sum(map(tensors, value.values() if isinstance(value, dict) else value))
        return value.numel() if torch.is_tensor(value) else 0

    noisy = ["+model.dropout=0.2", "adapter=lora", "data.noise=0.1", "trainer.max_steps=3"]
    runs = train(*noisy), train(*noisy, RANDOM, f"callbacks.asking._target_={TEACHERS}.Asking")
    assert_close(weights(runs[1]), weights(runs[0]), 0)
    sizes = [tensors(torch.load(run / "checkpoints/model_iter_3.pt", weights_only=False)) for run in runs]
    assert sizes[0] == sizes[1] > 0


def test_a_copy_of_the_models_node_has_its_first_weights_also_in_a_branch_with_another_seed(train, cli):
    run = train("frozen.teacher=${model}", *TAUGHT, "seed=3", "optimizer.weight_decay=0", "trainer.max_steps=2")
    assert record(run)["metrics"]["val/loss"] == 0
    cli("branch", run, "seed=4", "trainer.max_steps=3", "hydra.run.dir=branch")
    assert record("branch")["metrics"]["val/loss"] == 0


def test_an_earlier_run_teaches_through_resume_eval_and_replay_and_is_missed_only_where_it_is_read(train, cli):
    teacher = train("+model.batch_norm=true", "seed=1", "trainer.max_steps=2")
    student = [from_run(teacher.name), *TAUGHT, "trainer.max_steps=4"]
    whole, run = train(*student), train(*student, "trainer.stop_at=2", code=75)
    teacher.rename("moved")
    assert "frozen.teacher: " in cli("resume", run, code=2).err
    assert runner.load(whole).model.head.out_features == 3
    cli("resume", run, "frozen.teacher.directory=moved")
    assert_same_run(run, whole)
    images = blobs(record(run)["config"]["data"]["val"]["size"], record(run)["config"]["data"]["val"]["seed"])[0]
    expected = F.mse_loss(runner.load(run).model(images), runner.load("moved").model(images)).item()
    assert cli("eval", run).json()["val/loss"] == pytest.approx(expected, abs=1e-6)
    Path("moved").rename(teacher)
    cli("replay", whole, "--step=1")

    cli("resume", teacher, "trainer.max_steps=3")
    assert "does not have the weights" in said(cli("eval", whole))
    assert "--accept-data" in cli("resume", whole, "trainer.max_steps=5", code=2).err
    assert "does not have the weights" in said(cli("resume", whole, "trainer.max_steps=5", "--accept-data"))
    assert "does not have the weights" not in said(cli("resume", whole, "trainer.max_steps=6"))


def test_a_relative_directory_of_a_teacher_survives_chdir(train):
    teacher = train("trainer.max_steps=1")
    assert record(train(from_run(teacher.name), *TAUGHT, "trainer.max_steps=1", "hydra.job.chdir=true"))["step"] == 1


@pytest.mark.parametrize("own", ["true", "{backbone:${seed}}"])
def test_a_users_own_key_named_frozen_stays_theirs(train, own):
    run = train(f"+frozen={own}", "trainer.max_steps=1")
    assert "frozen" in record(run)["config"]["_own_"] and "frozen_weights" not in record(run)["facts"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (TAUGHT, 'run.frozen has no "teacher". Name a model with frozen.teacher._target_='),
        (["frozen.teacher._target_=builtins.dict"], "frozen.teacher: builtins.dict gives a dict, not an nn.Module"),
        ([f"frozen.teacher={{_target_:{PARTS}.Net,clases:3}}"], "frozen.teacher.clases"),
        ([*BESIDE_BASE[len(LORA) :]], "the model has no adapter"),
        ([*BESIDE_BASE, "adapter.train=auto"], "training also changes head.weight"),
        (
            [*BESIDE_BASE, "freezer=dynamic", "+freezer.rules.late={regex:head.base_layer.bias,frozen:false,step:9}"],
            "training also changes head.base_layer.bias",
        ),
    ],
)
def test_mistakes_are_refused_with_the_reason(train, overrides, message):
    train(*overrides, code=2)
    assert message in train.result.err


def test_adapter_off_refuses_a_base_whose_batch_norm_learns(train):
    train(*BESIDE_BASE, "+model.batch_norm=true", "freezer.freeze_norm_stats=false", code=1)
    assert "training also changes backbone.2.running_mean" in train.result.err


def test_bad_objects_are_refused():
    model = Net()
    for frozen, message in [({"teacher": model}, "shares parameters"), (model, "give a dict"), ({"a.b": 1}, "a dict")]:
        with pytest.raises(runner.ConfigError, match=message):
            runner.train(*PLAIN, model=model, train=Blobs(36), frozen=frozen)


class Watching:
    """Notes the first weights, and leaves `adapter_off` by an exception."""

    def at_start(self, run):
        torch.save(run.model, "first.pt")

    def after_step(self, run):
        flags = [p.requires_grad for p in run.model.parameters()]
        with pytest.raises(ZeroDivisionError), run.adapter_off(), run.adapter_off():
            assert [p.requires_grad for p in run.model.parameters()] == flags
            raise ZeroDivisionError
        assert [p.requires_grad for p in run.model.parameters()] == flags


@pytest.mark.parametrize("kind", ["lora", "recomputed", "peft"])
def test_with_the_adapter_off_the_model_is_its_base(kind):
    import peft

    model = Net()
    base, overrides = copy.deepcopy(model), LORA + ["trainer.activation_checkpointing='^backbone$'"] * (kind != "lora")
    if kind == "peft":
        settings = peft.LoraConfig(target_modules=["backbone.1"], modules_to_save=["head"])
        model, overrides = peft.get_peft_model(model, settings), []
    runner.train(*PLAIN, *overrides, model=model, train=Blobs(36), task=beside_base, callbacks=[Watching()])
    twin = torch.load("first.pt", weights_only=False)
    expected = plain_loop(twin, lambda x, y: F.cross_entropy(twin(x), y) + F.mse_loss(twin(x), base(x)))
    assert_close(model.state_dict(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["launcher.nproc=2", "trainer.accumulate=2"],
        ["launcher.nproc=2", "trainer.parallel=fsdp", "trainer.activation_checkpointing='^backbone$'"],
        ["trainer.compile=true"],
    ],
    ids=["ddp", "fsdp", "compile"],
)
def test_both_work_on_ranks_and_compiled(train, spawn, more):
    shutil.move(train("trainer.max_steps=1", "seed=1"), "teacher")
    overrides = [*BESIDE_BASE, *PLAIN, from_run("teacher"), f"callbacks.asking._target_={TEACHERS}.Asking"]
    spawn(*TINY, *overrides, *more, "hydra.run.dir=other").wait(0)
    assert_close(weights("other"), weights(train(*overrides)))
