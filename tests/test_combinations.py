import random

import pytest

from tests.support.combinations import OPTIMIZERS, check, covering_all_pairs, draw, label

# Compiling takes most of a minute, so one draw has it. Each optimizer meets FSDP. The last two are refused.
FIXED = [
    {"compile": True, "ranks": 1, "accumulate": 2, "precision": "fp16", "updates": False, "stop": "SIGTERM"},
    *({"compile": False, "optimizer": name, "parallel": "fsdp", "ranks": 2, "accumulate": 2} for name in OPTIMIZERS),
    *[{"compile": False}] * 5,
    *[{"compile": False, "ranks": 1}] * 4,
    {"compile": False, "ranks": 2, "parallel": "ddp", "accumulate": "auto"},
    {"parallel": "fsdp", "accumulate": "auto"},
    {"ranks": 3, "accumulate": 5},
]


@pytest.mark.parametrize("seed", range(len(FIXED)))
def test_features_in_combination_give_the_plain_loops_weights_or_a_refusal(spawn, seed):
    check(draw(random.Random(seed), **FIXED[seed]), spawn)


@pytest.mark.slow
@pytest.mark.parametrize("case", covering_all_pairs(), ids=label)
def test_every_pair_of_features_gives_the_plain_loops_weights_or_a_refusal(spawn, case):
    check(case, spawn)
