"""Sharded checkpoints on several ranks."""

from pathlib import Path

import pytest

from tests.engine.test_updates import ADVERSARIAL, FREE, LATE
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, callback, record, weights

pytestmark = pytest.mark.slow
FSDP = ["launcher.nproc=2", "trainer.parallel=fsdp", "checkpoint.every_steps=4"]
SHARDED = "checkpoint.sharded=true"


@pytest.mark.parametrize(
    "config",
    [
        [*EVERYTHING, "data.size=48", "trainer.max_steps=15", "optimizer=adamw", "checkpoint.changes_only=true"],
        [*ADVERSARIAL, *LATE],
        FREE,
    ],
    ids=["everything", "updates", "schedule-free"],
)
def test_a_kill_and_a_shard_that_only_the_second_rank_checks_change_no_bit(spawn, config):
    spawn(*TINY, *config, *FSDP, "hydra.run.dir=whole").wait(0)
    spawn(*TINY, *config, *FSDP, SHARDED, callback("Trip", at=14, action="SIGKILL"), "hydra.run.dir=run").wait(1)
    shard = max(Path("run").glob("checkpoints/shards/12-*/*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    spawn("resume", "run").wait(0)
    assert record("run")["resumes"][0]["step"] == 8
    assert_same_run("run", "whole")


def test_shards_pass_between_one_rank_fsdp_and_ddp(spawn, train):
    config = ["optimizer=adamw", "ema.decay=0.9"]
    run = train(*config, SHARDED, *(callback("Trip", f"at{step}", at=step) for step in (4, 8)), code=143)
    spawn("resume", run, "launcher.nproc=3", "trainer.parallel=fsdp").wait(143)
    spawn("resume", run, "launcher.nproc=2", "trainer.parallel=ddp").wait(0)
    assert_close(weights(run), weights(train(*config)))
