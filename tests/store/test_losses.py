"""Each step's own loss and the gradient's norm, as a run records them. Expected values come from a plain loop."""

import random
from pathlib import Path

import pytest
import torch

import runner
from runner.store.losses import LossFile, read_losses
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, rows, weights


def steps(run):
    return {row["iter"]: row["loss"] for row in runner.load(run).steps()}


def expected(**options):
    return pytest.approx(dict(enumerate(plain_loop(**options)[1])), abs=1e-6)


def test_steps_has_every_steps_own_loss_whatever_the_log_period(train):
    run = train(*PLAIN, "log.period=4", "trainer.accumulate=2")
    assert steps(run) == expected()
    (run / "losses.bin").unlink()
    with pytest.raises(runner.ConfigError, match="has no losses"):
        steps(run)


def test_a_loss_of_zero_is_told_from_the_zeros_of_a_power_cut():
    file = LossFile(path := Path("losses.bin"), {}, "")
    file.add({0: 0.0, 2: 1.5})
    file.file.write(bytes(16))
    file.file.close()
    assert repr(read_losses(path)) == "{0: 0.0, 2: 1.5}"


def test_a_branch_has_its_parents_losses_and_then_its_own(train, cli):
    parent = train(*PLAIN, "checkpoint.keep_every=4")
    cli("branch", parent, "--step", 8, "optimizer.lr=0.02", "--no-start", "hydra.run.dir=child")
    assert list(read_losses(Path("child/losses.bin"))) == list(range(8))
    cli("resume", "child")

    def slower(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.02 if step >= 8 else 0.1

    assert steps("child") == expected(before=slower) and steps(parent) == expected()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trainer.epochs=2,3 sweep.share=true", "optimizer.lr=0.1,1e-4 sweep.prune=halving"])
def test_jobs_that_share_steps_or_are_pruned_have_the_losses_of_their_steps(spawn, kind):
    rest = [each for each in TINY if each.partition("=")[0] not in kind]
    spawn("-m", *rest, *PLAIN, *kind.split(), "sweep.parallel=1", "hydra.sweep.dir=sweep").wait(0)
    assert "shared" in record("sweep/0") or record("sweep/1")["status"] == "pruned"
    for job in ("sweep/0", "sweep/1"):
        ran = record(job)

        def rate(step, model, optimizer, lr=ran["config"]["optimizer"]["lr"]):
            optimizer.param_groups[0]["lr"] = lr

        assert read_losses(Path(job, "losses.bin")) == expected(steps=ran["step"], before=rate)


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda raw: raw[:29], range(3, 11)),
        (lambda raw: b"", range(11)),
        (lambda raw: raw[:24] + bytes(32) + raw[56:], range(3, 7)),
        (lambda raw: raw[:32] + random.Random(0).randbytes(40) + raw[72:], range(3, 9)),
    ],
    ids=["cut", "empty", "zeros", "garbage"],
)
def test_a_repair_leaves_no_false_loss_and_says_what_is_lost(train, cli, damage, lost):
    run = train(*PLAIN, "log.period=2", "trainer.stop_at=11", code=75)
    (run / "losses.bin").write_bytes(damage((run / "losses.bin").read_bytes()))
    said = cli("resume", run, "trainer.stop_at=13", code=75)
    assert f"between iter {lost[0]} and {lost[-1]}" in said.out + said.err and (run / "losses.bin.damaged").exists()
    said = cli("resume", run)
    assert "damaged" not in said.out + said.err
    kept = {step: loss for step, loss in enumerate(plain_loop()[1]) if step not in lost}
    assert steps(run) == pytest.approx(kept, abs=1e-6)


def test_a_resume_from_before_a_damaged_checkpoint_records_each_step_once(train, cli):
    run = train(*PLAIN, "log.period=2", "checkpoint.every_steps=4", "trainer.stop_at=11", code=75)
    for name in ("checkpoints/model_iter_11.pt", "run.json", "metrics.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:300])
    said = cli("resume", run, "trainer.stop_at=null")
    assert steps(run) == expected() and "losses.bin" not in said.out + said.err


@pytest.mark.parametrize("clip", [None, 0.1])
def test_the_log_has_the_norm_before_clipping_and_the_weights_are_a_plain_loops(train, clip):
    """With Nesterov momentum, SGD's `foreach` form writes over the gradients."""
    options = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0, "foreach": True}
    norms = []

    def optimizer(model):
        made = torch.optim.SGD(model.parameters(), **options)
        made.register_step_pre_hook(lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit)))
        return made

    limit = clip or float("inf")
    model, _ = plain_loop(optimizer)
    words = [f"++optimizer.{key}={value}" for key, value in options.items()]
    run = train(*PLAIN, *words, "log.period=4", f"trainer.clip_grad_norm={clip or 'null'}")
    logged = {row["iter"]: row["grad_norm"] for row in rows(run, "eta")}
    assert logged == pytest.approx({step: norms[step].item() for step in (0, 4, 8, 12, 14)}, rel=1e-4)
    assert_close(weights(run), model.state_dict())


def test_a_line_that_a_failure_left_due_has_its_norm_after_the_resume(train, cli):
    run = train("log.period=4", callback("Trip", at=5, action="raise"), code=1)
    cli("resume", run)
    assert_same_run(run, train("log.period=4"))
    assert [row["iter"] for row in rows(run, "grad_norm")] == [0, 4, 8, 12, 14]


class OwnNorm:
    def after_step(self, run):
        run.log("grad_norm", -1)


def test_a_users_own_grad_norm_keeps_its_name(train):
    run = train("log.period=4", f"callbacks.own={{_target_:{__name__}.OwnNorm}}")
    assert [row["grad_norm"] for row in rows(run, "grad_norm")] == [-1] * 15
