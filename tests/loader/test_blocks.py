import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from runner.loader.blocks import BlockOrder, BlockShuffle
from runner.loader.order import Order
from runner.loader.source import Source

SIZES = [5, 0, 7, 1, 3, 0, 0, 9, 4, 6, 2]


@pytest.mark.parametrize("window", [1, 2, 3, 11, 50])
def test_any_slice_is_that_of_one_permutation(window):
    whole = BlockShuffle(SIZES, 2**64 - 1, window)[:].tolist()
    assert sorted(whole) == list(range(37)) != whole
    shuffle = BlockShuffle(SIZES, 2**64 - 1, window)
    for start, stop in np.random.RandomState(0).randint(0, 42, (100, 2)):
        assert shuffle[start:stop].tolist() == whole[start:stop]
    assert BlockShuffle(SIZES, 1, window)[:].tolist() != whole
    assert BlockShuffle([], 1, window)[:].tolist() == []


def test_a_window_mixes_whole_blocks_from_anywhere():
    blocks = BlockShuffle([10] * 60, 3, 4)[:].reshape(15, 40) // 10
    assert [len(set(window)) for window in blocks] == [4] * 15
    assert np.ptp(blocks, axis=1).mean() > 20
    assert (np.diff(blocks) != 0).mean() == pytest.approx(30 / 39, abs=0.06)


def test_every_sample_is_as_likely_at_a_position():
    firsts = np.bincount([BlockShuffle([3] * 4, key, 2)[5:6][0] for key in range(600)], minlength=12)
    assert ((firsts - 50) ** 2 / 50).sum() < 31.3  # chi-squared with 11 degrees of freedom, at 0.999


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_step_of_a_billion_samples_takes_little_memory(shuffle):
    sizes = np.full(250_000, 4000)
    order = BlockOrder(10**9, 8, sizes=sizes, window=16) if shuffle else Order(10**9, 8, shuffle=False)
    tracemalloc.start()
    batch = Source(range(10**9), order)[10**8].parts[0][0].tolist()
    assert batch == order.samples(10**8) and len(set(batch)) == 8
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    "order", [Order(37, 8, 1), Order(37, 8, shuffle=False), BlockOrder(37, 8, 1, sizes=np.array(SIZES), window=3)]
)
def test_the_ranks_share_the_draws_of_each_epoch(order):
    ranks = [Source(range(37), replace(order, rank=rank, ranks=3)) for rank in range(3)]
    for epoch in (1, 0, 2):
        steps = range(5 * epoch, 5 * epoch + 5)
        found = [index for step in steps for source in ranks for index in source[step].parts[0][0].tolist()]
        assert found == order.draws(epoch)[0].tolist() == [index for step in steps for index in order.samples(step)]
    assert (order.samples(0) != order.samples(5)) == order.shuffle
