import random

import pytest

from tests.support import kills as killing
from tests.support.runs import assert_same_run


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "total"), [(1, 34), (2, 33), (3, 33)])
def test_kills_at_random_moments_change_no_bit(spawn, ranks, total):
    config = killing.config(ranks, epochs=20)
    spawn(*config, "hydra.run.dir=whole").wait(0)
    rng, kills, runs = random.Random(ranks), 0, 0
    while kills < total:
        kills += killing.run_with_kills(config, f"run{runs}", ranks, rng, total - kills)
        assert_same_run(f"run{runs}", "whole")
        runs += 1
