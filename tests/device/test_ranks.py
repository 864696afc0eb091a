"""Two ranks, each with a device of its own."""

import pytest

from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, callback, record, weights


@pytest.fixture
def two(device, need_devices):
    need_devices(2)
    return [*TINY, f"trainer.device={device}", "launcher.nproc=2", "trainer.deterministic=true"]


@pytest.mark.parametrize("way", ["trainer.parallel=ddp", "trainer.parallel=fsdp", "trainer.slices=4"])
def test_weights_are_those_of_a_plain_cpu_loop(spawn, device, two, way):
    spawn(*two, *PLAIN, way, "hydra.run.dir=run").wait(0)
    assert [name.split()[0] for name in record("run")["provenance"]["devices"]] == [f"{device}:0", f"{device}:1"]
    assert_close(weights("run"), plain_loop()[0].state_dict(), 1e-4)


@pytest.mark.hardware("torch has synchronised batch norm's kernels only for GPUs")
def test_synchronised_batch_norm_gives_the_weights_of_one_rank(spawn, two):
    spawn(*two, *PLAIN, "trainer.sync_batch_norm=true", "+model.batch_norm=true", "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), plain_loop(batch_norm=True)[0].state_dict(), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [[], ["trainer.parallel=fsdp"], ["trainer.parallel=fsdp", "checkpoint.sharded=true"]],
    ids=["ddp", "fsdp", "sharded"],
)
def test_resume_is_exact(spawn, two, way):
    config = [*two, *EVERYTHING, *way]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    spawn(*config, callback("Trip", at=8), "hydra.run.dir=run").wait(143)
    spawn("resume", "run").wait(0)
    assert_same_run("run", "whole")


def test_slices_give_the_same_bits_on_one_device_and_on_two(spawn, train, two):
    config = [*two, *EVERYTHING, "trainer.accumulate=1", "trainer.slices=4"]
    spawn(*config, "hydra.run.dir=two").wait(0)
    assert_close(weights("two"), weights(train("launcher.nproc=1", base=config)), 0)
