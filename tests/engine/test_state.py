"""State that a resume changes, and checkpoints that it goes back to."""

import copy
import json

import pytest
import torch
from torch.nn import functional as F

from tests.support.hooks import Sorted
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN
from tests.support.runs import HOOKS, TINY, assert_close, assert_same_run, callback, hook, record, rows, task, weights

AT = 7
BACKBONE = "{regex:backbone,ratio:0.25}"
# For each feature: its values, from off, as overrides and as the plain loop's options.
CHANGES = {
    "average": [([f"ema.decay={v or 'null'}"], {"decay": v}) for v in (None, 0.9, 0.5)],
    "clip": [([f"trainer.clip_grad_norm={v or 'null'}"], {"clip": v}) for v in (None, 0.3, 0.1)],
    "momentum": [([f"optimizer.momentum={v}"], {"momentum": v}) for v in (0, 0.9, 0.5)],
    "weight_decay": [([f"optimizer.weight_decay={v}"], {"weight_decay": v}) for v in (0, 0.1, 0.3)],
    "nesterov": [([f"optimizer.nesterov={v}"], {"nesterov": v}) for v in (False, True)],
    "dampening": [([f"++optimizer.dampening={v}"], {"dampening": v}) for v in (0, 0.5)],
    "no_decay": [
        ([f"optimizer.no_decay={v}", "optimizer.weight_decay=0.2"], {"spare": v, "weight_decay": 0.2})
        for v in (False, True)
    ],
    "ratio": [
        (["lr_multiplier=none"], {}),
        (["lr_multiplier=rules", f"lr_multiplier.rules.a={BACKBONE}"], {"ratio": 0.25}),
    ],
    "freezer": [(["freezer=none"], {}), (["freezer=backbone"], {"frozen": True})],
    "warm_up": [([f"lr_policy.warmup_steps={v}"], {"warm_up": v}) for v in (0, 10)],
    "precision": [([f"trainer.precision={v}"], {"half": h}) for v, h in (("fp32", None), ("bf16", torch.bfloat16))],
    "no effect": [
        (
            [
                f"trainer.accumulate={n}",
                f"log.window={n}",
                f"trainer.val_every_steps={n + 2}",
                f"loader.num_workers={n - 1}",
                f"guard.spike={9 * n}",
                f"early_stop.patience={20 * n}",
                f"checkpoint.keep={n}",
            ],
            {},
        )
        for n in (1, 2)
    ],
}
CASES = [
    (name, *pair) for name, values in CHANGES.items() for pair in [(0, 1), (1, 0), (1, 2)] if pair[1] < len(values)
]


def changing_loop(first, second):
    torch.manual_seed(0)
    model, average = Net(), None
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()], lr=0.1)
    batches = list(zip(*(tensor.split(12) for tensor in blobs(50)), strict=True))
    for step in range(15):
        now = {"momentum": 0.9, "weight_decay": 1e-4, "nesterov": False, "dampening": 0} | (
            first if step < AT else second
        )
        lr = 0.1 * (0.1 + 0.9 * step / now["warm_up"] if step < now.get("warm_up", 0) else 1)
        for (name, parameter), group in zip(model.named_parameters(), optimizer.param_groups, strict=True):
            in_backbone = name.startswith("backbone")
            group.update({key: now[key] for key in ("momentum", "weight_decay", "nesterov", "dampening")})
            group["lr"] = lr * (now.get("ratio", 1) if in_backbone else 1)
            group["weight_decay"] *= not (now.get("spare") and name.endswith("bias"))
            parameter.requires_grad_(not (in_backbone and now.get("frozen")))
        average = (average or copy.deepcopy(model.state_dict())) if now.get("decay") else None
        optimizer.zero_grad()
        with torch.autocast("cpu", now.get("half"), enabled=bool(now.get("half"))):
            loss = F.cross_entropy(model(batches[step % 5][0]), batches[step % 5][1])
        loss.backward()
        if now.get("clip"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), now["clip"])
        optimizer.step()
        if average:
            average = {name: average[name].lerp(value, 1 - now["decay"]) for name, value in model.state_dict().items()}
    return average or model.state_dict()


@pytest.mark.parametrize(("feature", "before", "after"), CASES)
def test_a_key_turned_on_off_or_changed_at_a_resume_acts_as_in_a_plain_loop(train, cli, feature, before, after):
    (old, first), (new, second) = CHANGES[feature][before], CHANGES[feature][after]
    run = train(*PLAIN, *old, callback("Trip", at=AT), code=143)
    cli("resume", run, *new)
    assert_close(weights(run), changing_loop(first, second))


def test_a_callback_of_another_class_does_not_get_the_old_ones_state(train, cli):
    run = train(callback("Census", "a"), callback("Trip", at=AT), code=143)
    cli("resume", run, f"callbacks.a._target_={HOOKS}.Forgetful")
    assert record(run)["status"] == "finished"


def test_the_average_of_half_precision_weights_keeps_its_small_updates(train):
    run = train(
        f"model._target_={HOOKS}.Half",
        "ema.decay=0.999",
        hook("Trace"),
        "checkpoint.every_steps=1",
        "checkpoint.keep=99",
    )
    expected = torch.load(run / "checkpoints/model_iter_1.pt")["state"]["ema"]["weight"].double()
    for step in range(2, 16):
        expected = 0.999 * expected + 0.001 * torch.load(run / f"after_{step}")["weight"].double()
    found = torch.load(run / "checkpoints/model_iter_15.pt")["state"]["ema"]["weight"]
    assert (found - expected).abs().max() < 1e-6
    assert torch.equal(weights(run)["weight"], found.bfloat16())


@pytest.mark.parametrize("lost", [False, True])
def test_best_weights_and_record_agree_after_going_back(train, cli, lost):
    config = ["monitor.metric=val/loss", "trainer.val_every_steps=2", "checkpoint.every_steps=5", hook("Trace")]
    run = train(*config, callback("Trip", at=13), code=143)
    assert record(run)["best"]["step"] > 5
    for step in (10, 13):
        (run / f"checkpoints/model_iter_{step}.pt").write_bytes(b"torn")
    if lost:
        (run / "checkpoints/best_4.pt").unlink()
    result = cli("resume", run, "optimizer.lr=30")
    best = record(run)["best"]
    assert (best["step"] == 4) != lost and ("no longer kept" in result.err) == lost
    assert_close(torch.load(run / "checkpoints/best.pt")["model"], torch.load(run / f"after_{best['step']}"), 0)
    assert cli("eval", run, "--best").json()["val/loss"] == pytest.approx(best["value"])
    assert (run / "checkpoints/best.pt.abandoned").exists()


def test_a_beaten_best_goes_with_the_last_checkpoint_that_needs_it(train):
    run = train("monitor.metric=val/loss", "trainer.val_every_steps=2", "checkpoint.every_steps=5", "checkpoint.keep=1")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["best.pt", "model_iter_15.pt"]


def test_kept_checkpoints_stay_whatever_a_resume_sets(train, cli):
    config = ["checkpoint.keep_every=4", "checkpoint.every_steps=1", "checkpoint.keep=1", "data.val=null"]
    run = train(*config, callback("Trip", at=9), code=143)
    cli("resume", run, "checkpoint.keep_every=5")
    assert sorted(int(path.stem.split("_")[-1]) for path in (run / "checkpoints").iterdir()) == [4, 8, 10, 15]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_time_limit_saves_and_stops_with_75(spawn, ranks):
    config = [*TINY, f"launcher.nproc={ranks}"]
    stopped = spawn(*config, "trainer.max_minutes=1e-9", "hydra.run.dir=run")
    stopped.wait(75)
    assert "trainer.max_minutes" in stopped.output and (record("run")["status"], record("run")["step"]) == (
        "interrupted",
        ranks,
    )
    spawn("resume", "run", "trainer.max_minutes=60").wait(0)
    spawn(*config, "hydra.run.dir=whole").wait(0)
    assert_same_run("run", "whole")


def test_a_finished_run_takes_the_launchers_keys_and_does_nothing(train, cli):
    run = train()
    before = record(run)
    assert "is finished" in cli("resume", run, "launcher.nnodes=2", "launcher.rdzv_endpoint=localhost:1").out
    assert record(run) == before


@pytest.mark.parametrize(
    "extra", [["trainer.accumulate=2"], ["launcher.nproc=2"], ["launcher.nproc=2", "trainer.parallel=fsdp"]]
)
def test_a_pass_that_counts_nothing_adds_nothing(train, spawn, extra):
    # The last batch, of two samples, counts nothing at all.
    config = [*PLAIN, *task("masked"), f"data.train._target_={HOOKS}.Sorted", "log.period=1"]
    spawn(*TINY, *config, *extra, "hydra.run.dir=cut").wait(0)
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    images, labels = blobs(50)[0].split(12), Sorted(size=50).labels.split(12)
    for step in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model(images[step % 5]), labels[step % 5], ignore_index=0).backward()
        optimizer.step()
    for run in ("cut", train(*config)):
        assert_close(weights(run), model.state_dict())


def test_each_line_has_the_largest_loss_since_the_one_before(train):
    each = [row["loss"] for row in rows(train(*task("spiking", at=6), "log.period=1", "log.window=1"), "loss")]
    found = [row["loss_max"] for row in rows(train(*task("spiking", at=6), "log.period=5"), "loss")]
    assert found == [each[0], max(each[1:6]), max(each[6:11]), max(each[11:])]


def test_the_logger_gets_the_largest_gradient_norm(train):
    def scalars(*overrides):
        run = train("trainer.clip_grad_norm=0.5", f"+logger._target_={HOOKS}.Notes", "+logger.run=auto", *overrides)
        return [json.loads(line) for line in (run / "notes").read_text().splitlines() if "grad_norm" in line]

    each = [row["grad_norm"] for row in scalars("log.period=1")]
    assert [row["grad_norm_max"] for row in scalars("log.period=7")] == [each[0], max(each[1:8]), max(each[8:])]


def test_an_evaluator_adds_to_the_tasks_loss_and_any_metric_can_be_monitored(train, cli):
    run = train(*task("Declaring"), "monitor.metric=val/loss")
    assert record(run)["metrics"] == pytest.approx(record(train())["metrics"])
    assert cli("eval", run).json()["val/loss"] == record(run)["metrics"]["val/loss"]
    assert record(run)["monitor"] == {"metric": "val/loss", "mode": "min"}


def test_parameters_that_a_plain_task_holds_are_named(train):
    train(*task("Holding"))
    assert "task.heads.extra has trainable parameters" in train.result.err
