import json
import math
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from runner.parallel.slices.tree import nodes_by_rank
from runner.system.processes import cores
from tests.support.gan import by_hand
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import (
    EVERYTHING,
    PARTS,
    TINY,
    assert_close,
    assert_same_run,
    callback,
    record,
    rows,
    task,
    weights,
)

GAN = "tests.support.gan"
SLICED = [*TINY, "trainer.slices=4"]
ROUGH = [*SLICED, *(override for override in EVERYTHING if "accumulate" not in override), "trainer.clip_grad_norm=1"]
COUNTING = ["~task", f"+task._target_={PARTS}.only_nonzero"]
ADVERSARIAL = [
    *(f"model._target_={GAN}.Gan", "data.val=null", "loader.shuffle=false", "lr_policy=linear"),
    f"updates.critic={{params:critic,task:{{_target_:{GAN}.critic_loss}},optimizer:{{_target_:torch.optim.Adam,lr:0.004}}}}",
    f"updates.generator={{params:generator,task:{{_target_:{GAN}.generator_loss}}}}",
]


@pytest.mark.parametrize("slices", [1, 3, 5, 12])
def test_slices_train_as_the_whole_batch_does(train, slices):
    run = train(*PLAIN, f"trainer.slices={slices}", "+model.unused=true", "log.period=1", "log.window=1")
    model, losses = plain_loop(unused=True)
    assert_close(weights(run), model.state_dict())
    assert [row["loss"] for row in rows(run, "loss")] == pytest.approx(losses, abs=1e-5)
    images, labels = blobs(21, seed=1)
    assert record(run)["metrics"]["val/loss"] == pytest.approx(F.cross_entropy(model(images), labels).item(), abs=1e-5)


def test_a_tasks_own_count_weights_the_slices(train):
    def loss_of(logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=0)

    assert_close(weights(train(*PLAIN, *COUNTING, base=SLICED)), plain_loop(loss_of=loss_of)[0].state_dict())


def test_several_updates_are_sliced_each(train):
    batches = list(zip(*(tensor.split(12) for tensor in blobs(50)), strict=True))
    assert_close(weights(train(*ADVERSARIAL, base=SLICED)), by_hand(batches, 15))


def test_norm_statistics_are_those_of_the_first_slice(train):
    found = weights(train(*PLAIN, "+model.batch_norm=true", "trainer.max_steps=1", base=SLICED))
    torch.manual_seed(0)
    model = Net(batch_norm=True)
    model(blobs(50)[0][:3])
    assert_close({name: found[name] for name, _ in model.named_buffers()}, dict(model.named_buffers()))


def test_each_slice_draws_its_own_dropout(train, monkeypatch):
    masks, forward = [], nn.Dropout.forward

    def noting(layer, inputs):
        outputs = forward(layer, inputs)
        masks.extend([str(outputs == 0)] if layer.training else [])
        return outputs

    monkeypatch.setattr(nn.Dropout, "forward", noting)
    train("+model.dropout=0.5", "trainer.max_steps=2", base=SLICED)
    assert len(set(masks)) == len(masks) == 8


@pytest.mark.parametrize("ranks", [2, 4])
def test_any_number_of_ranks_gives_the_same_bits_and_the_same_log(train, spawn, ranks):
    spawn(*ROUGH, f"launcher.nproc={ranks}", "hydra.run.dir=ranks").wait(0)
    assert_same_run("ranks", train(base=ROUGH))


def test_a_run_killed_on_three_ranks_and_resumed_on_two_has_the_same_bits(train, spawn, cli):
    kill = [callback("Trip", at=9, action="SIGKILL", rank=1), "checkpoint.every_steps=4"]
    assert spawn(*ROUGH, *kill, "launcher.nproc=3", "hydra.run.dir=moved").wait() in (1, -signal.SIGKILL)
    resumed = spawn("resume", "moved", "launcher.nproc=2")
    resumed.wait(0)
    assert "The rank count was 3 and is 2, which changes nothing" in resumed.output
    assert_same_run("moved", train(base=ROUGH))
    assert json.loads(cli("eval", "moved").out.splitlines()[-1]).items() >= record("moved")["metrics"].items()


@pytest.mark.parametrize(
    "extra",
    [
        [*ADVERSARIAL, "+model.rough=true", "updates.generator.every=2", "guard.nonfinite=skip", "trainer.slices=7"],
        [
            *(*COUNTING, "+model.unused=true", "trainer.max_steps=7", "trainer.slices=5"),
            *(f"data.{split}._target_={PARTS}.Stream" for split in ("train", "val")),
        ],
        [*task("Remembering"), "~optimizer", "+optimizer={_target_:torch.optim.LBFGS,lr:0.1,max_iter:2}"],
    ],
    ids=["updates", "count and stream", "a task with a memory and a line search"],
)
def test_other_kinds_of_step_have_the_same_bits_on_three_ranks(train, spawn, extra):
    spawn(*SLICED, *extra, "launcher.nproc=3", "hydra.run.dir=ranks").wait(0)
    assert_same_run("ranks", train(*extra, base=SLICED))


def test_a_rank_sends_no_more_sums_than_twice_the_depth_of_the_tree():
    for slices in (*range(1, 40), 1000):
        for ranks in range(1, min(slices, 9) + 1):
            nodes = nodes_by_rank(slices, ranks)
            assert [number for own in nodes for node in own for number in node] == list(range(slices))
            assert all(1 <= len(own) <= max(2 * math.log2(slices), 1) for own in nodes)
    assert [len(own) for own in nodes_by_rank(1024, 8)] == [1] * 8


def test_automatic_threads_follow_the_slices(train):
    for slices in (1, 4):
        run = train("trainer.threads=auto", "trainer.max_steps=1", f"trainer.slices={slices}")
        assert record(run)["threads"] == max(cores() // slices, 1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["trainer.accumulate=2"], "Set trainer.accumulate=1"),
        (["trainer.parallel=fsdp"], "Set trainer.parallel=ddp"),
        (["trainer.sync_batch_norm=true"], "norm statistics of its own"),
        (["launcher.nproc=5"], "5 ranks cannot share 4 slices"),
        (["trainer.slices=13"], "a batch of 12 samples cannot be cut into 13"),
        (task("contrastive"), "run.gather in a task"),
        ([*task("contrastive"), "data.val=null"], "run.gather in a task"),
    ],
)
def test_what_slices_cannot_keep_equal_is_refused(train, overrides, words):
    train(*overrides, base=SLICED, code=2)
    assert words in train.result.err


def test_another_number_of_slices_on_resume_gets_a_warning(train, cli):
    stopped = train("trainer.slices=2", callback("Trip", at=3), code=143)
    assert "trainer.slices changes" in cli("branch", stopped, "trainer.slices=null").err
    assert "trainer.slices changes" in cli("resume", stopped, "trainer.slices=3").err
