import json

import pytest
import torch
from torch.nn import functional as F

from runner.optim.fused import direct_step
from tests.support.parts import blobs
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import PARTS, assert_close, callback, record, rows, weights

OPTIMIZERS = {
    "sgd": None,
    "adam": lambda model: torch.optim.Adam(model.parameters()),
    "adamw": lambda model: torch.optim.AdamW(model.parameters()),
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), lr=1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_metrics_are_those_of_a_plain_loop(train, name):
    run, (model, _) = train(*PLAIN, f"optimizer={name}"), plain_loop(OPTIMIZERS[name])
    assert_close(weights(run), model.state_dict(), 1e-6)
    images, labels = blobs(21, seed=1)
    logits = model(images).detach()
    expected = {
        "val/loss": F.cross_entropy(logits, labels),
        "val/accuracy": (logits.argmax(1) == labels).float().mean(),
    }
    assert record(run)["metrics"] == pytest.approx({key: float(value) for key, value in expected.items()}, abs=1e-6)


def test_sgd_and_adam_are_fused(train, monkeypatch):
    calls = []
    for kernel in ("_fused_sgd_", "_fused_adamw_"):
        monkeypatch.setattr(torch, kernel, lambda *_, kernel=kernel, **__: calls.append(kernel))
    train(), train("optimizer=adamw")
    assert calls == ["_fused_sgd_"] * 15 + ["_fused_adamw_"] * 15


@pytest.mark.parametrize("accumulate", [1, 2, 5])
def test_accumulation_and_clipping_give_the_plain_weights(train, accumulate):
    run = train(
        *PLAIN, f"trainer.accumulate={accumulate}", "trainer.clip_grad_norm=0.3", "log.period=1", "log.window=1"
    )
    model, losses = plain_loop(clip=0.3)
    assert_close(weights(run), model.state_dict())
    assert [row["loss"] for row in rows(run, "loss")] == pytest.approx(losses, abs=1e-5)


def test_passes_are_weighted_by_the_count_that_the_task_gives(train):
    run = train(*PLAIN, "~task", f"+task._target_={PARTS}.only_nonzero", "trainer.accumulate=6")
    model, _ = plain_loop(loss_of=lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=0))
    assert_close(weights(run), model.state_dict())


def test_no_decay_spares_biases(train):
    def optimizer(model):
        groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    run = train(*PLAIN, "optimizer.no_decay=true", "optimizer.weight_decay=0.1")
    assert_close(weights(run), plain_loop(optimizer)[0].state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_full_precision(train, precision):
    found = weights(
        train(
            *PLAIN,
            f"trainer.precision={precision}",
            "trainer.clip_grad_norm=0.5",
            "data.size=50",
            "trainer.max_steps=4",
        )
    )
    expected = plain_loop(steps=4, clip=0.5)[0].state_dict()
    assert_close(found, expected, 2e-3)
    assert (found["head.weight"] - expected["head.weight"]).abs().max() > 1e-6


def test_an_optimizer_with_a_closure_trains(train):
    run = train(
        "~optimizer",
        "+optimizer={_target_:torch.optim.LBFGS,lr:0.5,max_iter:4}",
        "loader.batch_size=50",
        "log.window=1",
    )
    first, last = (row["loss"] for row in rows(run, "loss"))
    assert last < first / 2


def test_a_last_batch_of_one_sample_passes_batch_norm(train):
    run = train("+model.batch_norm=true", "data.size=49")
    assert weights(run)["backbone.2.num_batches_tracked"] == 12


def test_a_model_that_views_its_images_trains_without_channels_last(train):
    assert record(train(f"model._target_={PARTS}.Viewing"))["status"] == "finished"
    assert "Not using channels-last" in train.result.out


def test_a_non_finite_loss_ends_the_run_at_its_step(train):
    run = train(callback("Trip", at=7, action="spoil"), code=1)
    assert record(run)["status"] == "diverged" and "at step 7" in record(run)["error"]
    assert "at step 7" in train.result.err and not (run / "model.safetensors").exists()


def test_steps_read_nothing_back_from_the_device(train, monkeypatch):
    reads = []
    item = torch.Tensor.item

    class Spy:
        def after_step(self, run):
            reads.append(f"step {run.step}")

    monkeypatch.setattr("tests.support.parts.Spy", Spy, raising=False)
    monkeypatch.setattr(torch.Tensor, "item", lambda self: reads.append("item") or item(self))
    train("trainer.clip_grad_norm=1", "trainer.val_every_steps=99", "ema.decay=0.9", callback("Spy"))
    assert reads[reads.index("step 2") : reads.index("step 15")] == [f"step {n}" for n in range(2, 15)]


def test_ema_is_validated_and_saved(train):
    average = {name: value.clone() for name, value in plain_loop(steps=0)[0].state_dict().items()}

    def after(model):
        for name, value in model.state_dict().items():
            average[name] = 0.8 * average[name] + 0.2 * value

    model, _ = plain_loop(after=after)
    run = train(*PLAIN, "ema.decay=0.8")
    assert_close(weights(run), average)
    assert_close(torch.load(run / "checkpoints/model_iter_15.pt")["model"], model.state_dict())
    model.load_state_dict(average)
    images, labels = blobs(21, seed=1)
    assert record(run)["metrics"]["val/loss"] == pytest.approx(F.cross_entropy(model(images), labels).item(), abs=1e-6)


def test_profile_writes_a_trace(train):
    trace = json.loads((train("trainer.profile=true") / "profile/rank0.trace.json").read_text())
    assert sum(event.get("name") == "aten::cross_entropy_loss" for event in trace["traceEvents"]) >= 5


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_kernel_call_has_the_bits_of_step_and_keeps_hooks(kind):
    options = {"lr": 0.1, "weight_decay": 0.1, "fused": True} | ({"momentum": 0.9} if kind is torch.optim.SGD else {})
    theirs = torch.randn(40)
    ours, calls = theirs.clone(), []
    reference, optimizer = kind([theirs], **options), kind([ours, torch.zeros(1)], **options)
    for step in range(5):
        if step == 4:
            optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        ours.grad = theirs.grad = torch.randn(40)
        reference.step()
        direct_step(optimizer)
    assert torch.equal(ours, theirs) and calls == ["hook"]
