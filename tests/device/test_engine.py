"""The step, batches and saved state on the device. The expected weights are the CPU's."""

from pathlib import Path

import pytest

from tests.support import cramped, hidden
from tests.support.on_device import KINDS
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, weights

OWN = "tests.support.on_device"
STATEFUL = ["~task", f"+task._target_={OWN}.Centre", f"callbacks.pull={{_target_:{OWN}.Pull}}"]


@pytest.fixture
def on(device):
    return [f"trainer.device={device}", "trainer.deterministic=true", "launcher.nproc=1", "loader.num_workers=0"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_any_class_reaches_the_device(train, on, kind):
    own = [f"+data.collate={{_target_:{OWN}.Collate,kind:{kind}}}", "~task", f"+task._target_={OWN}.by_field"]
    assert_close(weights(train(*own, *on)), weights(train()))


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(train, on):
    own = [f"+data.collate={{_target_:{OWN}.packed,_partial_:true}}", f"model._target_={OWN}.LastRow"]
    own += ["~task", f"+task._target_={OWN}.on_sequences"]
    assert_close(weights(train(*own, *on)), weights(train(*own)))


@pytest.mark.parametrize("extra", [[], ["trainer.slices=2"], ["checkpoint.sharded=true"]])
def test_the_state_of_a_task_and_a_callback_comes_back_where_it_was(train, cli, on, extra):
    unbroken, stopped = train(*STATEFUL, *on, *extra), train(*STATEFUL, *on, *extra, callback("Trip", at=7), code=143)
    cli("resume", stopped)
    assert_same_run(stopped, unbroken)
    assert_close(weights(unbroken), weights(train(*STATEFUL, *extra)))
    assert cli("eval", stopped).json() == pytest.approx(record(unbroken)["metrics"] | {"samples": 21})


def test_attributes_come_back_on_the_device_that_they_were_on(train, cli, on, device):
    config = [*hidden.overrides(), f"callbacks.teacher={{_target_:{hidden.__name__}.Teacher}}", "trainer.epochs=2"]
    stopped = train(*config, *on, callback("Trip", at=7), code=143)
    cli("resume", stopped)
    assert_same_run(stopped, train(*config, *on))
    moved = train(*config, callback("Trip", at=7), code=143)
    cli("resume", moved, f"trainer.device={device}")
    assert_close(weights(moved), weights(stopped), 1e-3)


def test_a_run_moves_from_the_cpu_to_the_device_and_back(train, cli, on, device):
    run = train(*STATEFUL, callback("Trip", "a", at=4), callback("Trip", "b", at=9), code=143)
    cli("resume", run, f"trainer.device={device}", code=143)
    cli("resume", run, "trainer.device=cpu")
    assert_close(weights(run), weights(train(*STATEFUL)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_resume_says_that_equal_bits_need_deterministic_algorithms(train, cli, on, deterministic):
    run = train(*on, f"trainer.deterministic={deterministic}", callback("Trip", at=4), code=143)
    shown = cli("resume", run)
    assert ("only if both have trainer.deterministic=true" in shown.out + shown.err) != deterministic


def test_a_pass_in_which_nothing_counts_adds_nothing(train, on):
    own = ["~task", f"+task._target_={OWN}.ignoring", "loader.drop_last=true", "~data.val"]
    assert_close(weights(train(*own, *on, "trainer.accumulate=6")), weights(train(*own)))


def test_passes_shrink_until_they_fit(train, on):
    cramped.now["step"] = 0
    assert_close(weights(train(*on, cramped.CRAMPED, "trainer.accumulate=auto")), weights(train()))


def test_tf32_trains_close_to_fp32(train, on):
    assert_close(weights(train(*on, "trainer.precision=tf32")), weights(train()), 1e-2)


def waits_in(steps, train, waits, *overrides, base=TINY):
    waits.clear()
    train(*overrides, f"trainer.max_steps={steps}", "log.period=100", "trainer.val_every_steps=100", base=base)
    return dict(waits)


def test_a_language_model_never_waits_for_its_count_between_log_lines(train, on, waits):
    Path("book.txt").write_text("It was the best of passes, it was the worst of passes.\n" * 200)
    text = ["experiment=text", "data.path=book.txt", "trainer.accumulate=2", "data.context=16", "logger=none", *on]
    text += ["model.depth=1", "model.width=16", "model.heads=2", "loader.batch_size=8"]
    assert waits_in(25, train, waits, base=text) == waits_in(5, train, waits, base=text) != {}


@pytest.mark.parametrize(
    "extra",
    [
        ["~task", f"+task._target_={OWN}.ignoring", "trainer.accumulate=2", "loader.drop_last=true"],
        ["trainer.accumulate=auto", "+model.batch_norm=true"],
        ["trainer.clip_grad_norm=1", "ema.decay=0.9", "data.augment.flip=true", "data.augment.shift=1"],
        ["trainer.slices=2"],
        ["updates={a:{params:backbone},b:{params:head,every:2}}"],
        ["optimizer=adamw"],
    ],
)
def test_the_host_never_waits_between_log_lines(train, on, waits, extra):
    assert waits_in(25, train, waits, *on, *extra) == waits_in(5, train, waits, *on, *extra) != {}
