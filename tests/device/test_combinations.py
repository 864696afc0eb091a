"""Features in combination on the device. The plain loop that some are held against runs on the CPU."""

import pytest

from tests.support.combinations import ON_HARDWARE, TOLERANCE, Check, draw

FEW = [
    draw(2000, "plain compiled two_passes fp16", without="ranks front"),
    draw(2001, "plain out_of_memory tf32", without="ranks compile front"),
    *(draw(seed, without="ranks compile front huggingface") for seed in range(2002, 2005)),
]
RANKS = [
    draw(2005, "plain two_ranks fsdp two_passes", without="compile front"),
    draw(2006, "plain two_ranks out_of_memory", without="compile front"),
]
MORE = [*RANKS, *(draw(seed, without="ranks compile front") for seed in range(2007, 2027))]


@pytest.fixture
def check(case, cli, spawn, device, need_devices, request):
    need_devices(2 if "ranks" in case else 1)
    return Check(
        case, cli, spawn, device, TOLERANCE if request.config.getoption("--device") == "stand-in" else ON_HARDWARE
    )


@pytest.mark.parametrize("case", [*FEW, *(pytest.param(case, marks=pytest.mark.slow) for case in MORE)], ids=str)
def test_a_combination_keeps_every_promise(check):
    check.all()


@pytest.mark.parametrize("case", RANKS, ids=str)
def test_ranks_give_the_plain_loops_weights(check):
    """Ranks on a device cannot be forked, and start slowly. So their stops and resumes are left to the slow test."""
    assert check.trains()
