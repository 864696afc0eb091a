import random

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from runner.loader.augment import Augment
from runner.loader.choose import choose
from runner.loader.in_memory import InMemory
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.devices import CPU
from runner.system.seeding import mix
from tests.support.parts import Blobs, blobs
from tests.support.runs import PARTS, assert_same_run, weights


def test_mix_is_splitmix64():
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [mix(0, counter) for counter in range(3)] == known == mix(0, np.arange(3, dtype=np.uint64)).tolist()


def test_ranks_and_accumulation_split_each_step_exactly():
    rng = random.Random(0)
    for _ in range(200):
        size, ranks, accumulate = rng.randint(1, 60), rng.randint(1, 4), rng.randint(1, 3)
        batch = rng.randint(ranks * accumulate, 20)
        orders = [Order(size, batch, rank=rank, ranks=ranks, accumulate=accumulate) for rank in range(ranks)]
        for step in range(orders[0].steps_per_epoch):
            spans = [order.locate(step)[3] for order in orders]
            covered = [i for own in spans for span in own if span.samples for i in range(span.start, span.stop)]
            assert sorted(covered) == list(range(min(batch, size - step * batch)))
            assert len({len(own) for own in spans}) == 1 and all(span.samples for span in spans[0])


def test_each_epoch_and_seed_has_its_own_order():
    orders = [Order(30, 4, seed).epoch(epoch).tolist() for seed, epoch in ((0, 0), (0, 1), (1, 0), (2**32, 0))]
    assert all(sorted(order) == list(range(30)) for order in orders) and len(set(map(tuple, orders))) == 4


def test_augmentation_is_a_flip_and_a_shift_with_even_odds():
    augment, images = Augment(flip=True, shift=2), torch.rand(2000, 2, 5, 6)
    draws = augment.draws(0, 0, np.arange(2000))
    for image, result, (flip, top, left) in zip(images[:50], augment(images, draws), draws.tolist(), strict=False):
        window = torch.from_numpy(np.pad(image.numpy(), ((0, 0), (2, 2), (2, 2)))[:, top : top + 5, left : left + 6])
        assert torch.equal(result, window.flip(2) if flip else window)
    assert len(draws.unique(dim=0)) == 50 and draws.float().mean(0).tolist() == pytest.approx([0.5, 2, 2], abs=0.1)
    assert not torch.equal(draws, augment.draws(0, 1, np.arange(2000)))


def test_all_loaders_give_the_same_batches():
    source = Source(TensorDataset(*blobs(23)), Order(23, 8, 5, rank=1, ranks=2, accumulate=2), augment=Augment(True, 1))
    expected = [batch.parts for batch in InMemory(source, CPU).batches(2, 9)]
    for workers in (0, 2):
        loader = MultiEpoch(source, CPU, workers)
        torch.testing.assert_close([batch.parts for batch in loader.batches(2, 9)], expected, atol=0, rtol=0)
        loader.close()


def test_workers_start_once_and_a_break_shifts_nothing():
    source = Source(Blobs(12, noise=1.0), Order(12, 4))
    loader = MultiEpoch(source, CPU, 2)
    list(loader.batches(0, 3))
    workers = list(loader._workers._workers)
    next(loader.batches(3, 6))
    assert loader._workers._workers == workers
    torch.testing.assert_close([b.parts for b in loader.batches(6, 9)], [source[s].parts for s in (6, 7, 8)])
    loader.close()
    assert not any(worker.is_alive() for worker in workers)


def test_a_sample_draws_anew_in_each_epoch():
    source = Source(Blobs(4, noise=1.0), Order(4, 4, shuffle=False))
    first, second, again = (source[step].parts[0][0][0] for step in (0, 1, 0))
    assert torch.equal(first, again) and not torch.equal(first, second)


def test_default_does_not_skip_a_subclass_that_transforms():
    class Doubling(TensorDataset):
        def __getitem__(self, index):
            return [2 * value for value in super().__getitem__(index)]

    kinds = [type(choose(Source(kind(*blobs(4)), Order(4, 2)), CPU)) for kind in (TensorDataset, Doubling)]
    assert kinds == [InMemory, MultiEpoch]


@pytest.mark.parametrize("data", ["data.noise=0.3", "data=digits model=cnn loader.batch_size=50"])
def test_workers_change_no_bit(train, data):
    common = [
        *data.split(),
        "++model.dropout=0.2",
        "data.augment.flip=true",
        "data.augment.shift=1",
        "trainer.max_steps=32",
    ]
    assert_same_run(train(*common, "loader.num_workers=2"), train(*common, "loader.num_workers=0"))


def test_own_collate_function_is_used(train):
    by_name, by_node = train(f"data.collate={PARTS}.doubled"), train(f"+data.collate={{_target_:{PARTS}.doubled}}")
    assert_same_run(by_name, by_node)
    assert not torch.equal(weights(by_name)["head.weight"], weights(train())["head.weight"])


def test_a_run_that_waits_for_data_says_so_once(train, monkeypatch):
    monkeypatch.setattr("runner.stats.training._WAIT_SAMPLE_SECONDS", 0)
    train("+data.train.delay=0.003", "log.period=2")
    assert train.result.err.count("Raise loader.num_workers") == 1
