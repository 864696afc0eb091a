import math
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from tests.support.optimizers import SAM, head_only, plain_sam, sam, two_groups
from tests.support.parts import Blobs, Net, Trip
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import assert_close, assert_same_run, record, rows

SMALL = ["loader.batch_size=12", "trainer.epochs=3", "trainer.threads=1", "trainer.device=cpu", "logger=none"]
THAW = ["freezer=dynamic", "+freezer.rules={early:{regex:backbone},late:{regex:backbone,frozen:false,step:6}}"]
SLOW_BIAS = ["lr_multiplier=rules", "+lr_multiplier.rules.slow={regex:bias,ratio:0.5}"]


def objects(optimizer):
    torch.manual_seed(0)
    return {"model": Net(), "train": Blobs(50), "optimizer": optimizer}


def trained(optimizer, *overrides, **more):
    return runner.train(*SMALL, *overrides, **objects(optimizer) | more)


def test_each_group_keeps_its_options_and_follows_the_policy_from_its_own_rate():
    def cosine(step, model, optimizer):
        for group, base in zip(optimizer.param_groups, (0.1, 0.025), strict=True):
            group["lr"] = base * (1 + math.cos(math.pi * step / 15)) / 2

    result = trained(two_groups, "loader.shuffle=false", "lr_policy.warmup_share=0")
    assert_close(result.model.state_dict(), plain_loop(two_groups, before=cosine)[0].state_dict(), 1e-6)
    assert rows(result.directory, "lr")[0]["lr"] == 0.1


def test_a_multiplier_scales_parts_of_the_users_groups():
    def by_hand(model):
        groups = [
            group | {"params": [p], "lr": group["lr"] * (0.5 if p.ndim == 1 else 1)}
            for group in two_groups(model).param_groups
            for p in group["params"]
        ]
        return torch.optim.SGD(groups)

    assert_close(trained(two_groups, *PLAIN, *SLOW_BIAS).model.state_dict(), plain_loop(by_hand)[0].state_dict(), 1e-6)


def test_a_function_that_skips_frozen_parameters_gets_those_that_the_freezer_thaws():
    def trainable(model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)

    def frozen_at_first():
        given = objects(trainable)
        given["model"].backbone.requires_grad_(False)
        return given

    expected, _ = plain_loop(trainable, before=lambda step, model, _: model.backbone.requires_grad_(step >= 6))
    whole = runner.train(*SMALL, *PLAIN, *THAW, **frozen_at_first())
    assert_close(whole.model.state_dict(), expected.state_dict(), 1e-6)
    with pytest.raises(SystemExit):
        runner.train(*SMALL, *PLAIN, *THAW, **frozen_at_first(), callbacks=[Trip(4)], directory="run")
    with pytest.raises(runner.ConfigError, match="pass optimizer="):
        runner.resume("run", **frozen_at_first() | {"optimizer": None}, callbacks=[Trip(4)])
    runner.resume("run", "log.window=20", "checkpoint.keep=2", **frozen_at_first(), callbacks=[Trip(4)])
    assert_same_run("run", whole.directory)
    assert_close(runner.load("run", model=Net()).model.state_dict(), whole.model.state_dict(), 0)


def test_parameters_in_no_group_are_named_and_stay_as_they_are():
    result = trained(head_only, *PLAIN)
    assert_close(result.model.state_dict(), plain_loop(head_only)[0].state_dict(), 1e-6)
    assert "2 trainable parameters of Net are in none of its groups" in (result.directory / "train.log").read_text()


def test_what_the_function_freezes_stays_frozen_without_a_warning():
    def freezing(model):
        model.backbone.requires_grad_(False)
        return torch.optim.SGD(model.parameters(), lr=0.1)

    result = trained(freezing, *PLAIN)
    assert_close(result.model.state_dict(), plain_loop(freezing)[0].state_dict(), 1e-6)
    assert "none of its groups" not in (result.directory / "train.log").read_text()


def test_a_schedule_of_the_weight_decay_spares_the_groups_without_one():
    def decay(step, model, optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.3

    entry = "schedules.decay={phases:[{kind:linear,start:0.3,end:0.3}],sets:optimizer.weight_decay}"
    expected, _ = plain_loop(two_groups, before=decay)
    assert_close(trained(two_groups, *PLAIN, entry).model.state_dict(), expected.state_dict(), 1e-6)


def test_sam_from_python_gives_a_plain_loops_weights():
    result = trained(sam, *PLAIN, "optimizer.closure=true")
    assert_close(result.model.state_dict(), plain_sam()[0].state_dict(), 1e-6)


def test_a_run_is_scored_without_its_optimizer():
    directory = runner.train(*SMALL, "trainer.max_steps=2", optimizer=head_only).directory
    assert runner.load(directory).evaluate() == record(directory)["metrics"]


@pytest.mark.slow
def test_under_fsdp_the_function_gets_the_shards():
    result = trained(two_groups, *PLAIN, "launcher.nproc=2", "trainer.parallel=fsdp")
    assert_close(result.model.state_dict(), plain_loop(two_groups)[0].state_dict())


def test_what_cannot_be_honoured_is_refused():
    model = Net()
    made, frozen = head_only(model), Net().requires_grad_(False)
    frozen.head.requires_grad_(True)
    for optimizer, overrides, more, message in [
        (made, [], {}, "give a function that makes the SGD"),
        (torch.optim.SGD, [], {}, "give a function of the model"),
        (lambda _: made, [], {"model": model}, "already exists"),
        (lambda _: made, [], {}, "not a parameter of the model"),
        (lambda m: [head_only(m)], [], {}, "returns a list"),
        (lambda m: torch.optim.SGD([*m.parameters(), nn.Parameter(torch.ones(7))]), [], {}, r"shape \[7\]"),
        (lambda m: torch.optim.SGD(m.parameters(), lr=0), [], {}, "above 0"),
        (lambda m: torch.optim.SGD(m), [], {}, "raised TypeError"),
        (head_only, ["optimizer.lr=0.3"], {}, "would be ignored"),
        (head_only, ["lr_policy.min_lr=${optimizer.weight_decay}"], {}, "Give lr_policy.min_lr a value"),
        (head_only, ["updates.a.params=."], {}, "updates makes its optimizers"),
        (head_only, THAW, {"model": frozen}, "freezer unfreezes backbone"),
        (head_only, ["freezer=dynamic", "freezer.rules.a.regex=head"], {}, "every parameter in its groups is frozen"),
        (lambda m: SAM(m.parameters(), torch.optim.SGD, lr=0.1), SLOW_BIAS, {}, "cannot split"),
    ]:
        with pytest.raises(runner.ConfigError, match=message):
            runner.train(*SMALL, *overrides, **objects(optimizer) | more, directory="run")
        assert not Path("run").exists()
