import math

import pytest
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler as S

from tests.support.parts import Net, blobs
from tests.support.runs import TINY, assert_close, assert_same_run, callback, weights
from tests.support.teachers import inverse


def node(name, arguments=""):
    return f"{{_target_:torch.optim.lr_scheduler.{name}{arguments and ','}{arguments}}}"


def policy(scheduler):
    return ["lr_policy=torch", f"++lr_policy.scheduler={scheduler}", "optimizer.lr=0.05"]


CYCLE = node("OneCycleLR", "max_lr:0.1,total_steps:auto")
WARM, DECAY = node("LinearLR", "total_iters:4"), node("ExponentialLR", "gamma:0.8")
CASES = {
    "cycle": (CYCLE, lambda o: S.OneCycleLR(o, 0.1, 15)),
    "adam": (CYCLE, lambda o: S.OneCycleLR(o, 0.1, 15)),
    "cyclic": (node("CyclicLR", "base_lr:0.01,max_lr:0.1,step_size_up:4"), lambda o: S.CyclicLR(o, 0.01, 0.1, 4)),
    "epoch": (node("CosineAnnealingLR", "T_max:auto"), lambda o: S.CosineAnnealingLR(o, 3)),
    "lambda": (
        node("LambdaLR", "lr_lambda:{_target_:tests.support.teachers.inverse}"),
        lambda o: S.LambdaLR(o, inverse),
    ),
    "sequence": (
        node("SequentialLR", f"schedulers:[{WARM},{DECAY}],milestones:[4]"),
        lambda o: S.SequentialLR(o, [S.LinearLR(o, total_iters=4), S.ExponentialLR(o, 0.8)], [4]),
    ),
    "chain": (
        node("ChainedScheduler", f"schedulers:[{WARM},{DECAY}]"),
        lambda o: S.ChainedScheduler([S.LinearLR(o, total_iters=4), S.ExponentialLR(o, 0.8)]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_scheduler_gives_what_torchs_own_stepping_gives(train, cli, case):
    config = [*policy(CASES[case][0]), "loader.shuffle=false", "optimizer.weight_decay=0"]
    config += {"adam": ["optimizer=adam"], "epoch": ["lr_policy.interval=epoch"]}.get(case, [])
    torch.manual_seed(0)
    model, rates = Net(), []
    make, options = (torch.optim.Adam, {}) if case == "adam" else (torch.optim.SGD, {"momentum": 0.9})
    optimizer = make(model.parameters(), lr=0.05, **options)
    scheduler = CASES[case][1](optimizer)
    images, labels = (tensor.split(12) for tensor in blobs(50))
    for step in range(15):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        F.cross_entropy(model(images[step % 5]), labels[step % 5]).backward()
        optimizer.step()
        if case != "epoch" or step % 5 == 4:
            scheduler.step()
    assert cli("plan", "--json", *TINY, *config).json()["lr"] == rates
    assert_close(weights(train(*config)), model.state_dict())


def test_a_cycle_resumes_and_reaches_every_optimizer(train, cli):
    run = train(*policy(CYCLE))
    broken = train(
        *policy(CYCLE), "updates.a.params=backbone", "updates.b.params=head", callback("Trip", at=7), code=143
    )
    cli("resume", broken)
    assert_close(weights(broken), weights(run), 0)
    broken = train(*policy(CYCLE), callback("Trip", at=7), code=143)
    cli("resume", broken)
    assert_same_run(broken, run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lr_policy=torch"], "lr_policy.scheduler._target_ has no value"),
        (policy(node("ReduceLROnPlateau")), "lr_policy=plateau"),
        (policy(node("StepLR", "step_sise:3")), 'Did you mean "step_size"'),
        (policy(node("StepLR", "step_size:auto")), "can be auto"),
        (policy(node("StepLR", "step_size:3,last_epoch:4")), "is set by runner"),
        (policy(node("OneCycleLR", "max_lr:0.1,total_steps:14")), "the cycle ends after 14 steps"),
        (policy(node("SequentialLR", f"schedulers:[{WARM},{DECAY}],milestones:[]")), "number of milestones"),
        ([*policy(CYCLE), "schedules.m={phases:[{kind:constant,start:0.5}],sets:optimizer.momentum}"], "too"),
    ],
)
def test_a_bad_scheduler_is_refused(cli, overrides, message):
    assert message in cli("plan", *TINY, *overrides, code=2).err


@pytest.mark.parametrize(
    ("method", "left"),
    [("linear", lambda x: 1 - x), ("sqrt", lambda x: 1 - x**0.5), ("cosine", lambda x: math.cos(x * math.pi / 2) ** 2)],
)
def test_wsd_warms_up_holds_and_cools_down(cli, method, left):
    config = ["lr_policy=wsd", "optimizer.lr=1", "trainer.max_steps=40", f"lr_policy.cooldown_method={method}"]
    expected = [0.1, 0.55, *[1] * 30, *(left(step / 8) for step in range(8))]
    assert cli("plan", "--json", *TINY, *config).json()["lr"] == pytest.approx(expected)
