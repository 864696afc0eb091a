import random

import pytest

from tests.support.kills import run_with_kills
from tests.support.runs import EVERYTHING, TINY, assert_same_run, callback


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "total"), [(1, 34), (2, 33), (3, 33)])
def test_kills_at_random_moments_change_no_bit(spawn, ranks, total):
    extras = ["loader.num_workers=1", "checkpoint.every_steps=3", callback("Census"), callback("Pace", seconds=0.01)]
    config = [*TINY, *EVERYTHING, *extras, f"launcher.nproc={ranks}", "trainer.epochs=20"]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    rng, kills, runs = random.Random(ranks), 0, 0
    while kills < total:
        kills += run_with_kills(config, f"run{runs}", ranks, rng, total - kills)
        assert_same_run(f"run{runs}", "whole")
        runs += 1
