"""`before_update` and `optimizer.closure`: a user's say between the passes and the update."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests.support.optimizers import WITH_SAM, calling, keep_compiler, plain_sam
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, HOOKS, TINY, assert_close, assert_same_run, callback, rows, weights

SEEN = []
WATCH = f"callbacks.watch={{_target_:{__name__}.Watch}}"


class Watch:
    def __init__(self):
        SEEN.clear()

    def before_update(self, run):
        torch.rand(3)
        if run.step == 7 and Path("broken").exists():
            run.model.head.weight.grad.zero_()
            raise ValueError("a slip")
        gradients = {name: p.grad.clone() for name, p in run.model.named_parameters() if p.grad is not None}
        SEEN.append((run.step, run.updating, gradients))


def with_signs(clip=None):
    def make(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)

        def surgery(*_):
            for p in model.parameters():
                p.grad = 0.1 * p.grad.sign()
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip or 1e9)

        optimizer.register_step_pre_hook(surgery)
        return optimizer

    return plain_loop(make)[0].state_dict()


@pytest.mark.parametrize(
    ("extra", "tolerance"),
    [("trainer.accumulate=3", 1e-6), ("trainer.slices=3", 1e-6), ("trainer.precision=fp16", 2e-3)],
)
def test_it_sees_the_whole_gradient_unscaled_and_unclipped(train, extra, tolerance):
    train(*PLAIN, WATCH, extra, "trainer.clip_grad_norm=0.01", "trainer.max_steps=3")
    torch.manual_seed(0)
    model, (images, labels) = Net(), blobs(50)
    F.cross_entropy(model(images[:12]), labels[:12]).backward()
    assert_close(SEEN[0][2], {name: p.grad for name, p in model.named_parameters()}, tolerance)
    assert all(g.isfinite().all() for _, _, gradients in SEEN for g in gradients.values())


def test_the_gradients_that_it_leaves_are_clipped_and_applied(train):
    assert_close(weights(train(*PLAIN, calling("Signs"), "trainer.clip_grad_norm=0.5")), with_signs(0.5))


def test_a_compiled_step_calls_it(train, monkeypatch):
    keep_compiler(monkeypatch)
    run = train(*PLAIN, calling("Signs"), "trainer.compile=true", callback("TracingOnly"))
    assert "forward and backward pass as one graph" in train.result.out
    assert_close(weights(run), with_signs())


def test_one_that_only_looks_changes_no_bit_and_is_told_which_updates_are_due(train):
    task = "{_target_:tests.support.targets.silent}"
    config = [*EVERYTHING[:-2], "updates.a.params=weight", "updates.b={params:rest,every:2}", f"updates.a.task={task}"]
    assert_same_run(train(*config, WATCH), train(*config))
    assert [seen[:2] for seen in SEEN[:4]] == [(0, ("a",)), (0, ("b",)), (1, ("a",)), (2, ("a",))]


def test_it_is_not_called_for_a_step_that_the_guard_skips(train):
    run = train(*PLAIN, WATCH, "guard.nonfinite=skip", f"data.train._target_={HOOKS}.Spoilt", "+data.train.value=nan")
    skipped = rows(run, "skipped_steps")[-1]["skipped_steps"]
    assert skipped and len(SEEN) == 15 - skipped


def test_it_follows_each_evaluation_of_a_closure(train):
    train(*PLAIN, WATCH, *WITH_SAM, "trainer.max_steps=2")
    assert [seen[0] for seen in SEEN] == [0, 0, 1, 1]


def test_a_failure_in_it_saves_no_half_made_step(train, cli):
    config = [*EVERYTHING, WATCH, calling("Noise"), "checkpoint.every_steps=5"]
    whole = train(*config)
    Path("broken").touch()
    run = train(*config, code=1)
    assert [path.name for path in run.glob("checkpoints/model_*")] == ["model_iter_5.pt"]
    Path("broken").unlink()
    cli("resume", run)
    assert_same_run(run, whole)


@pytest.mark.parametrize("extra", ["trainer.accumulate=1", "trainer.accumulate=2", "guard.nonfinite=skip"])
def test_sam_gives_a_plain_loops_weights_and_logs_the_first_loss(train, extra):
    run, (model, losses) = train(*PLAIN, *WITH_SAM, extra, "log.period=1", "log.window=1"), plain_sam()
    assert_close(weights(run), model.state_dict())
    assert [row["loss"] for row in rows(run, "loss")] == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize(
    ("extra", "words"), [("trainer.precision=fp16", "cannot scale"), ("updates.a.params=.", "several optimizers")]
)
def test_a_closure_is_refused_where_it_cannot_work(train, extra, words):
    train(*WITH_SAM, extra, code=2)
    assert words in train.result.err and "optimizer.closure" in train.result.err


@pytest.mark.slow
def test_on_two_ranks_it_sees_the_mean_and_its_noise_is_the_same_on_both(train, spawn):
    config = [*PLAIN, *WITH_SAM, calling("Noise"), calling("Agreeing")]
    spawn(*TINY, *config, "launcher.nproc=2", "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), weights(train(*config)))


@pytest.mark.slow
def test_under_fsdp_it_changes_the_shards(spawn):
    config = [*TINY, *PLAIN, "launcher.nproc=2", "trainer.parallel=fsdp"]
    spawn(*config, f"callbacks.own={{_target_:{__name__}.SignsInPlace}}", "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), with_signs())


class SignsInPlace:
    def before_update(self, run):
        for p in run.model.parameters():
            p.grad.sign_().mul_(0.1)
