import pytest
import torch

from tests.support.parts import blobs
from tests.support.runs import TINY, assert_close, assert_same_run, callback, weights
from tests.support.teachers import Pair, distil

TEACHERS = "tests.support.teachers"
PAIR = ["~task", f"+task._target_={TEACHERS}.distil", f"model._target_={TEACHERS}.Pair", "loader.shuffle=false"]
PAIR += ["lr_policy=constant", "optimizer.lr=0.1", "freezer.rules.t.regex=teacher", "+task.spoil=3"]
PAIR += ["guard.nonfinite=skip", "schedules.tau.phases=[{kind:linear,start:0.6,end:0.9}]"]
PAIR += ["callbacks.t={_target_:runner.optim.moving_average.MovingAverage,source:student,target:teacher,momentum:tau}"]


def by_hand(batch_norm=False, own=False):
    torch.manual_seed(0)
    model = Pair(batch_norm)
    model.teacher.load_state_dict(model.student.state_dict())
    model.teacher.train(own)
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    images, labels = (tensor.split(12) for tensor in blobs(50))
    for step in [step for step in range(15) if step != 3]:
        optimizer.zero_grad()
        distil(model, (images[step % 5], labels[step % 5]), run=type("Run", (), {"step": 0})).losses["loss"].backward()
        optimizer.step()
        tau, student = 0.6 + 0.02 * step, model.student.state_dict()
        for name, tensor in model.teacher.state_dict().items():
            if not (own and name not in dict(model.teacher.named_parameters())):
                tensor.copy_(tau * tensor + (1 - tau) * student[name] if tensor.is_floating_point() else student[name])
    return model.state_dict()


@pytest.mark.parametrize("own", [False, True])
def test_the_teacher_is_the_average_of_the_updates_made_and_resumes(train, cli, own):
    config = [*PAIR, "+model.batch_norm=true", *(["freezer.rules.t.mode=train", "callbacks.t.buffers=own"] * own)]
    run = train(*config)
    assert_close(weights(run), by_hand(True, own), 1e-4)
    assert ("held in eval mode" in (run / "train.log").read_text()) != own
    # An earlier callback fails on the step that is left out, so the average is owed it after the resume.
    broken = train(callback("Trip", at=4, action="raise"), *config, code=1)
    cli("resume", broken)
    assert_same_run(broken, run)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_keep_the_same_teacher(spawn, parallel):
    spawn(*TINY, *PAIR, "launcher.nproc=2", f"trainer.parallel={parallel}", "hydra.run.dir=two").wait(0)
    assert_close(weights("two"), by_hand())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("callbacks.t.source=studnt", 'Did you mean "student"'),
        ("callbacks.t.source=student.head", "has no counterpart"),
        ("callbacks.t.source=teacher", "has no weights of its own"),
        ("freezer.rules.t.frozen=false", "is trainable"),
        ("callbacks.t.momentum=rho", "there is no schedules.rho"),
        ("callbacks.t.momentum=2", "from 0 to 1"),
        ("schedules.tau.phases=[{kind:linear,start:0.5,end:2}]", "Keep it from 0 to 1"),
    ],
)
def test_an_average_that_cannot_be_kept_is_refused(train, override, message):
    train(*PAIR, override, code=2)
    assert message in train.result.err
