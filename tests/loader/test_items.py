"""However little a data set is seeded, its batches are those of seeding everything for each sample."""

import random
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import Subset, default_collate

from runner.loader.augment import Augment
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source, stacked
from runner.system.seeding import Stream, derive, mix, reseed

DRAWS = {
    "none": lambda: 0.0,
    "torch": lambda: float(torch.rand(())),
    "numpy": lambda: np.random.randn(),
    "random": lambda: random.gauss(0, 1),
    "initial_seed": lambda: torch.initial_seed() % 1000 / 7,
    "seed_of_generator": lambda: torch.default_generator.initial_seed() % 1000 / 7,
    "forked": lambda: forked(),
    "named_generator": lambda: float(torch.rand((), generator=torch.default_generator)),
}
ORDER = Order(42, 8, seed=3, shuffle=False)


def forked():
    with torch.random.fork_rng(devices=[]):
        return float(torch.rand(()))


class Drawing:
    def __init__(self, draw="none", first=0):
        self.draw, self.first, self.single = DRAWS[draw], first, 0

    def __len__(self):
        return 42

    def __getitem__(self, index):
        self.single += 1
        return self.item(index)

    def item(self, index):
        return torch.tensor([index, self.draw() if index >= self.first else 0.0])


class Together(Drawing):
    def __getitems__(self, indices):
        return list(map(self.item, indices))


class Collating(Drawing):
    def __getitems__(self, indices):
        return torch.stack(list(map(self.item, indices)))


class Doubling(Together):
    def __getitem__(self, index):
        return 2 * self.item(index)


class OnlyHere(Order):
    def epoch(self, epoch):
        assert torch.utils.data.get_worker_info() is None
        return super().epoch(epoch)


def noisy(items):
    return default_collate(items) + DRAWS["torch"]() + DRAWS["numpy"]() + DRAWS["random"]()


def by_definition(dataset, step):
    epoch, items = step // 6, []
    for index in ORDER.samples(step):
        reseed(mix(derive(3, Stream.SAMPLE, epoch), index))
        items.append(dataset[index])
    return noisy(items)


@pytest.mark.parametrize("kind", [Drawing, Together, Collating, Doubling])
def test_the_draws_are_those_of_seeding_each_sample(kind):
    # From sample 30 on is a draw that the first batches do not show.
    for draw, first in product(DRAWS, [0, 30]):
        source = Source(kind(draw, first), ORDER, noisy)
        for step in range(12):
            assert torch.equal(source[step].parts[0][0], by_definition(kind(draw, first), step)), (draw, first, step)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(42))])
def test_getitems_reads_whole_batches_once_it_has_given_the_same_items(wrap):
    source = Source(wrap(data := Together()), ORDER)
    for step in range(5):
        assert source[step].parts[0][0][:, 0].tolist() == ORDER.samples(step)
    assert data.single == 16


def test_a_dataset_that_draws_nothing_is_read_once_with_no_seeding_for_each_item():
    data, real = Drawing(), torch.default_generator
    data.draw = lambda: real.initial_seed() % 1000  # No watch sees a reference that was taken before.
    source = Source(data, ORDER)
    assert [len(source[step].parts[0][0][:, 1].unique()) for step in range(3)] == [8, 1, 1] and data.single == 24


def test_torch_has_its_own_default_generator_again_after_an_item_fails():
    data, real = Drawing(first=30), torch.default_generator
    data.draw, source = lambda: 1 / 0, Source(data, ORDER)
    with pytest.raises(ZeroDivisionError):
        for step in range(5):
            source[step]
    assert torch.default_generator is real and torch.random.default_generator is real


@pytest.mark.parametrize("labels", [(1, 2), (True, False), (1, 2.5), (1, True), (np.int32(1), np.int32(2)), ("a", "b")])
def test_tuples_are_joined_as_by_default_collate(labels):
    items = [(torch.rand(2), label, {"n": label}, (label, 3)) for label in labels]
    assert repr(stacked(items)) == repr(default_collate(items))


def test_a_data_set_with_a_generator_of_its_own_is_read_once():
    data = Together()
    data.generator = np.random.default_rng(0)
    data.draw, source = data.generator.random, Source(data, ORDER)
    found = torch.cat([source[step].parts[0][0][:, 1] for step in range(5)])
    assert found.tolist() == pytest.approx(np.random.default_rng(0).random(40).tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("augment", [Augment(True), Augment(False, 2), Augment(True, 1)])
def test_a_batch_is_augmented_as_each_image_would_be(dtype, augment):
    images = torch.randint(200, (9, 2, 5, 6)).to(dtype)
    before, draws, expected = images.clone(), augment.draws(0, 0, np.arange(9)), []
    for image, (flipped, top, left) in zip(images, draws.tolist(), strict=True):
        window = F.pad(image, [augment.shift] * 4)[:, top : top + 5, left : left + 6]
        expected.append(window.flip(2) if flipped else window)
    for collate in (None, lambda items: default_collate(items)):
        source = Source(list(zip(images, range(9), strict=True)), Order(9, 9, shuffle=False), collate, augment)
        found, labels = source[0].parts[0][0]
        assert torch.equal(found, torch.stack(expected)) and labels.tolist() == list(range(9))
    assert torch.equal(augment(images, draws), found) and torch.equal(images, before)


def test_images_of_several_sizes_are_augmented_one_by_one():
    images = [(torch.rand(1, side, side), 0) for side in (3, 4)]
    found = Source(images, Order(2, 2, shuffle=False), list, Augment(True, 1))[0].parts[0][0]
    assert [image.shape[-1] for image, _ in found] == [3, 4]


def test_workers_build_no_order_of_their_own():
    loader = MultiEpoch(Source(list(range(20)), OnlyHere(20, 8)), torch.device("cpu"), 2)
    try:
        assert [batch.parts[0][0].tolist() for batch in loader.batches(0, 9)] == list(
            map(Order(20, 8).samples, range(9))
        )
    finally:
        loader.close()


def test_a_batch_reader_that_gives_other_items_is_named(caplog):
    class Noisy(Drawing):
        def __getitems__(self, indices):
            return [self[0] for _ in indices]

    source = Source(Noisy(), ORDER, noisy)
    for step in range(3):
        source[step]
    assert caplog.text.count("Noisy.__getitems__ gives other items") == 1
