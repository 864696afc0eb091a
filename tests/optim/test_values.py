import json
import math

import pytest
import torch
from torch.nn import functional as F

from tests.support.parts import Net, blobs
from tests.support.runs import TINY, assert_close, assert_same_run, callback, rows, weights

TASK = ["~task", "+task._target_=tests.support.teachers.weighted"]
BETA = "schedules.beta.phases=[{kind:linear,start:0.2,end:1,steps:8},{kind:constant}]"
PLAIN = ["lr_policy=constant", "optimizer.lr=0.05", "loader.shuffle=false", "log.period=1"]


def sets(field, start, end, name="x"):
    return f"schedules.{name}={{phases:[{{kind:linear,start:{start},end:{end}}}],sets:{field}}}"


def beta(step):
    return 0.2 + 0.1 * min(step, 8)


def test_a_task_and_the_optimizer_follow_their_schedules_as_in_a_plain_loop(train, cli):
    decay, first = sets("optimizer.weight_decay", 0, 1.5), sets("optimizer.betas.0", 0.9, 0.6, "y")
    config = [*TASK, BETA, decay, first, *PLAIN, "optimizer=adamw", "optimizer.no_decay=true"]
    run = train(*config)
    torch.manual_seed(0)
    model = Net()
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0)
    images, labels = (tensor.split(12) for tensor in blobs(50))
    for step in range(15):
        optimizer.param_groups[0]["weight_decay"] = 0.1 * step
        for group in optimizer.param_groups:
            group["betas"] = (0.9 - 0.02 * step, 0.999)
        optimizer.zero_grad()
        (beta(step) * F.cross_entropy(model(images[step % 5]), labels[step % 5])).backward()
        optimizer.step()
    assert_close(weights(run), model.state_dict())
    expected = pytest.approx([beta(step) for step in range(15)])
    assert [row["schedules/beta"] for row in rows(run, "eta")] == expected
    assert cli("plan", "--json", *TINY, *config).json()["schedules"]["beta"] == expected
    assert "Schedule x, which sets optimizer.weight_decay" in cli("plan", *TINY, *config).out

    broken = train(*config, callback("Trip", at=7), code=143)
    cli("resume", broken)
    assert_same_run(broken, run)


def test_validation_and_eval_see_the_value_of_the_step_just_made(train, cli):
    run = train(*TASK, "schedules.beta.phases=[{kind:cosine,start:-1,end:2}]", "optimizer.lr=0.001")
    expected = [2 - 1.5 * (1 + math.cos(math.pi * step / 15)) for step in (4, 9, 14)]
    assert [row["val/beta"] for row in rows(run, "val/beta")] == pytest.approx(expected)
    assert json.loads(cli("eval", run).out.splitlines()[-1])["val/beta"] == pytest.approx(expected[-1])


def test_a_schedule_reaches_every_optimizer_unless_one_is_named(train):
    both, one = sets("optimizer.weight_decay", 0.5, 0.5), sets("updates.b.optimizer.weight_decay", 0.2, 0.2, "y")
    updates = [*PLAIN, "updates.a.params=backbone", "updates.b.params=head"]
    own = "updates.b.optimizer={_target_:torch.optim.SGD,lr:0.05,momentum:0.9,weight_decay:0.2}"
    assert_close(weights(train(*updates, both, one)), weights(train(*updates, own, "optimizer.weight_decay=0.5")), 0)


def test_scheduled_options_are_not_compiled_into_the_step(train, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    config = [sets("optimizer.momentum", 0, 0.9), *PLAIN]
    compiled = train(*config, "trainer.compile=true")
    assert "as one graph" in (compiled / "train.log").read_text()
    assert_close(weights(compiled), weights(train(*config)), 0)


@pytest.mark.parametrize("command", [[], ["plan"]])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([sets("optimizer.lr", 0, 1)], "lr_policy sets the learning rate"),
        ([sets("model.dropout", 0, 1)], "is not an option of an optimizer"),
        ([sets("optimizer.nesterov", 0, 1)], 'SGD has no number "nesterov"'),
        ([sets("optimizer.betas", 0, 1), "optimizer=adam"], "betas.0, betas.1"),
        ([sets("optimizer.betas.1", 0.9, 1.5), "optimizer=adam"], "Invalid beta"),
        ([sets("optimizer.momentum", 0, 0.9), "optimizer=rmsprop"], "the momentum is 0 at step 0"),
        ([sets("updates.a.optimizer.momentum", 0, 1)], 'there is no update "a"'),
        ([sets("optimizer.momentum", 0, 1), sets("optimizer.momentum", 0, 1, "y")], "Remove one"),
        (["schedules.a.phases=[{kind:linear,end:1}]"], "schedules.a.phases.0.start is missing"),
        (["schedules.a.phases=[{kind:constant,start:1,steps:3}]"], "ends after 3 steps"),
        (TASK, "Add schedules.beta"),
    ],
)
def test_a_bad_schedule_is_refused_before_the_first_step(cli, command, overrides, message):
    assert message in cli(*command, *TINY, *overrides, code=2).err
