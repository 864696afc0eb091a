import pytest

import runner
from tests.loader.test_live import (
    BASE,
    FROZEN,
    POOL,
    assert_as_by_hand,
    data,
    log,
    points,
    pool_by_hand,
    rollouts_by_hand,
)
from tests.loader.test_no_data import SINE
from tests.support.live import line, noting
from tests.support.runs import assert_same_run, callback


def on(device):
    return [f"trainer.device={device}", "trainer.deterministic=true"]


@pytest.mark.parametrize(("options", "expected"), [(POOL, pool_by_hand), (data("Rollouts"), rollouts_by_hand)])
def test_a_live_set_that_reads_the_model_gives_a_plain_loops_samples(train, device, options, expected):
    assert_as_by_hand(train(*options, *on(device), base=BASE), expected())


def test_a_task_that_draws_on_the_device_resumes_to_the_same_bits(train, cli, device):
    run = train(*on(device), callback("Trip", at=1, action="raise"), base=SINE, code=1)
    cli("resume", run)
    assert_same_run(run, train(*on(device), base=SINE))


def test_a_change_in_place_that_the_devices_copy_lacks_warns(device):
    class Clear:
        def after_step(self, run):
            run.train_set.tensors[1].zero_()

    runner.train(*FROZEN, *on(device), model=line(), train=points(), task=noting, callbacks=[Clear()], directory="run")
    assert "other values in its tensors" in log()
