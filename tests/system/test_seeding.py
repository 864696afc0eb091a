import random

import numpy as np
import pytest
import torch

from runner.system.devices import CPU
from runner.system.seeding import random_state, reseed, set_random_state, storable


def draws():
    return float(torch.rand(())), np.random.normal(), np.random.rand(), random.random()


@pytest.mark.parametrize("earlier_draws", [0, 1, 700])
def test_a_stored_random_state_gives_the_same_draws_again(earlier_draws):
    reseed(5)
    for _ in range(earlier_draws):
        draws()
    torch.save(storable(random_state(CPU)), "state.pt")
    expected = draws()
    set_random_state(torch.load("state.pt"), CPU)
    assert draws() == expected
