import random

import pytest

from tests.support.combinations import OPTIMIZERS, check, draw

# Compiling takes most of a minute, so one draw has it. Each optimizer meets FSDP.
FIXED = [
    {"compile": True, "ranks": 1, "accumulate": 2, "precision": "fp16", "updates": False, "stop": "SIGTERM"},
    *({"compile": False, "optimizer": name, "parallel": "fsdp", "ranks": 2} for name in OPTIMIZERS),
    *[{"compile": False}] * 5,
    *[{"compile": False, "ranks": 1}] * 4,
]


@pytest.mark.parametrize("seed", range(len(FIXED)))
def test_features_in_combination_give_the_plain_loops_weights_or_a_refusal(spawn, seed):
    check(draw(random.Random(seed), **FIXED[seed]), spawn)
