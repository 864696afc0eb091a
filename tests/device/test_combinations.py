"""Features in combination on the device, against a plain loop on the CPU."""

import random

import pytest

from tests.support.combinations import ON_HARDWARE, TOLERANCE, check, covering_all_pairs, draw, label

# Ranks on a device cannot be forked, and start slowly. Their stops and resumes are left to the slow test.
FIXED = [
    {"compile": True, "ranks": 1, "parallel": "ddp", "accumulate": 2, "precision": "fp16", "updates": False},
    {"compile": False, "ranks": 2, "parallel": "fsdp", "accumulate": 2, "stop": None},
    {"compile": False, "ranks": 2, "parallel": "ddp", "accumulate": "auto", "stop": None},
    {"compile": False, "ranks": 1, "parallel": "ddp", "accumulate": "auto", "precision": "tf32"},
    *[{"compile": False, "ranks": 1}] * 4,
]


@pytest.fixture
def check_here(spawn, device, need_devices, request):
    def run(case):
        need_devices(case["ranks"])
        check(case, spawn, device, TOLERANCE if request.config.getoption("--device") == "stand-in" else ON_HARDWARE)

    return run


@pytest.mark.parametrize("seed", range(len(FIXED)))
def test_features_in_combination_give_the_cpus_weights_or_a_refusal(check_here, seed):
    check_here(draw(random.Random(seed), **FIXED[seed]))


@pytest.mark.slow
@pytest.mark.parametrize("case", covering_all_pairs(), ids=label)
def test_every_pair_of_features_gives_the_cpus_weights_or_a_refusal(check_here, case):
    check_here(case)
