import json
import math
import random

import pytest
import torch

from runner.config.clock import Clock
from runner.optim.lr_policy import Cosine, Linear, MultiStep, Plateau, Step
from runner.optim.phases import Phases
from tests.support.runs import PARTS, TINY, rows, shared


def typed(value):
    return (
        "[" + ",".join(f"'{v}'" if isinstance(v, str) else str(v) for v in value) + "]"
        if isinstance(value, list)
        else value
    )


@pytest.mark.parametrize("index", range(7))
def test_reference_schedules(cli, index):
    cases = json.loads(shared("reference/schedules.json").read_text())
    assert len(cases) == 7
    case = cases[index]
    overrides = [f"lr_policy.{key}={typed(value)}" for key, value in case["settings"].items()]
    overrides += [f"optimizer.lr={case.get('optimizer_lr', 1)}", f"data.size={12 * case.get('steps_per_epoch', 5)}"]
    plan = cli(
        "plan",
        "--json",
        *TINY,
        f"lr_policy={case['lr_policy']}",
        f"trainer.max_steps={case['total_steps']}",
        *overrides,
    ).json()
    assert len(plan["lr"]) == case["total_steps"]
    assert {step: plan["lr"][int(step)] for step in case["lr"]} == pytest.approx(case["lr"], rel=1e-6, abs=1e-12)


def test_default_siamfcpp_schedule_is_the_recipe(cli):
    recipe = json.loads(shared("reference/schedules.json").read_text())[0]["lr"]
    plan = cli("plan", "--json", "lr_policy=siamfcpp", "loader.batch_size=144").json()
    assert {step: plan["lr"][int(step)] for step in recipe} == pytest.approx(recipe, rel=1e-6)


POLICIES = ["constant", "warmup_cosine", "linear", "step", "multistep", "exponential", "phases", "plateau", "siamfcpp"]


@pytest.mark.parametrize("policy", [*POLICIES, "steps_with_lrs lr_policy.epochs=[0,2] lr_policy.lrs=[0.1,0.02]"])
def test_a_run_logs_the_planned_rates_across_an_unfreeze(cli, train, policy):
    thaw = "+freezer.rules={a:{regex:backbone},b:{regex:backbone,frozen:false,epoch:1}}"
    overrides = [*f"lr_policy={policy}".split(), "lr_multiplier=backbone", "freezer=dynamic", thaw, "log.period=1"]
    plan = cli("plan", "--json", *TINY, *overrides).json()
    assert [row["lr"] for row in rows(train(*overrides), "lr")] == plan["lr"]
    assert plan["trainable"] == [27, 163, 163]


def test_lengths_in_epochs_and_floors():
    clock = Clock(100, 10)
    assert Cosine(clock=clock, lr=1.0, min_lr=0.2)(50) == pytest.approx(0.6)
    assert Linear(clock=clock, lr=1.0, min_lr=0.2)(25) == pytest.approx(0.8)
    assert Linear(clock=clock, lr=1.0, warmup_epochs=2, warmup_factor=0)(10) == pytest.approx(0.9 * 0.5)
    assert [Step(clock=clock, lr=1.0, step_size_epochs=3, gamma=0.5)(t) for t in (29, 30, 60)] == [1, 0.5, 0.25]
    assert [MultiStep(clock=clock, lr=1.0, milestone_epochs=[1.5], gamma=0.5)(t) for t in (14, 15)] == [1, 0.5]


def test_phases_chain_from_where_the_last_ended():
    phases = [
        {"kind": "linear", "start": 0, "end": 1, "epochs": 1},
        {"kind": "constant", "steps": 10},
        {"kind": "exponential", "end": 0.01, "share": 0.2},
        {"kind": "cosine", "end": 0},
    ]
    policy = Phases(Clock(100, 10), 2.0, phases)
    expected = {5: 1.0, 15: 2.0, 30: 0.2, 40: 0.02, 55: 0.01 * (1 + math.cos(math.pi / 4))}
    assert {step: policy(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_matches_torch(mode):
    rng = random.Random(0)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, 2, 0.01, cooldown=1, min_lr=0.01)
    policy = Plateau(clock=Clock(9, 1), lr=1.0, mode=mode, gamma=0.5, threshold=0.01, cooldown=1, min_lr=0.01)
    for step in range(60):
        value = 1 + rng.random() + step * (0.01 if mode == "max" else -0.01)
        reference.step(value)
        policy.observe(value)
        assert policy(0) == pytest.approx(optimizer.param_groups[0]["lr"])
    assert policy(0) < 0.2


def test_a_function_of_the_step_is_a_policy(train):
    own = f"+lr_policy={{_target_:{PARTS}.halving,lr:auto,every:5}}"
    run = train("~lr_policy", own, "log.period=5")
    assert [row["lr"] for row in rows(run, "lr")] == [0.1, 0.05, 0.025, 0.025]
