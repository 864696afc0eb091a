"""The generators that a dataset or a collate object holds are seeded like the global ones."""

import random
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from runner.assembly.blueprint import Part
from runner.assembly.data.facts import Facts
from runner.assembly.experiment import make_dataset
from runner.loader.iterable.stream import Place, Stream
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.devices import CPU
from runner.system.seeding import own_generators
from tests.support import generators
from tests.support.generators import Collate, Draws, Lazy, Numbers, draw
from tests.support.parts import Blobs
from tests.support.runs import TINY, assert_same_run, callback, rows, weights

HERE, ORDER = generators.__name__, Order(16, 8, seed=3)
BASE = [*(each for each in TINY if "epochs" not in each), "trainer.max_steps=16"]
STOP = callback("Trip", at=7)
COLLATE = f"data.collate={{_target_:{HERE}.Collate}}"
MAPS = [f"data.train._target_={HERE}.Jittered", f"data.val._target_={HERE}.Jittered", COLLATE]
STREAMS = [
    *("~data.train", f"+data.train={{_target_:{HERE}.JitteredStream,size:200}}", COLLATE),
    *("~data.val", f"+data.val={{_target_:{HERE}.JitteredStream,size:20}}"),
]


def read(dataset, workers=0, order=ORDER, split="train", steps=(0, 4), collate=None):
    loader = MultiEpoch(Source(dataset, order, collate, seeded_as=split), CPU, workers)
    try:
        return [batch.parts[0][0] for batch in loader.batches(*steps)]
    finally:
        loader.close()


def same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def test_no_draw_repeats_and_none_depends_on_the_workers_or_the_first_step():
    found = read(Numbers(), workers=2)
    assert len(torch.cat(found).unique()) == 2 * 16 * 12
    same(found, read(Numbers()))
    same(found[3:], read(Numbers(), steps=(3, 4)))


@pytest.mark.slow
def test_spawned_workers_draw_the_same_numbers(no_fork):
    expected = read(data := Numbers())
    same(read(data, workers=2), expected)


def test_ranks_share_the_draws_of_one_process():
    halves = [read(Numbers(), order=replace(ORDER, rank=rank, ranks=2)) for rank in (0, 1)]
    same([torch.cat(pair) for pair in zip(*halves, strict=True)], read(Numbers()))


def test_another_split_or_seed_draws_other_numbers():
    found = [read(Numbers()), read(Numbers(), split="val"), read(Numbers(), order=replace(ORDER, seed=4))]
    assert len(torch.cat([torch.cat(each) for each in found]).unique()) == 3 * 2 * 16 * 12


def test_the_seeded_draws_follow_their_distribution():
    generator = np.random.default_rng()
    found = torch.cat(read(Numbers(4000, generator.random), order=Order(4000, 1000, shuffle=False))).numpy()
    # Kolmogorov-Smirnov at the level of 0.001, and the correlation of neighbours within four standard errors.
    assert abs(np.sort(found) - np.linspace(0, 1, 4000)).max() < 1.95 / 4000**0.5
    assert abs(np.corrcoef(found[1:], found[:-1])[0, 1]) < 4 / 4000**0.5


def in_module(generator):
    layer = nn.Identity()
    layer.generator = generator
    return nn.Sequential(*(nn.Identity() for _ in range(70)), layer)


def in_cycle(generator):
    holder = SimpleNamespace()
    holder.me, holder.generator = holder, generator
    return holder


HOLDERS = {
    "closure": lambda g: lambda: draw(g),
    "default": lambda g: lambda g=g: draw(g),
    "partial": lambda g: partial(draw, g),
    "keyword": lambda g: partial(draw, generator=g),
    "method": lambda g: g.random,
    "containers": lambda g: [({"a": deque([[[[[np.array([g], dtype=object)]]]]])},)],
    "class": lambda g: type("Child", (type("Base", (), {"generator": g}),), {})(),
    "many attributes": lambda g: SimpleNamespace(**{f"n{n}": n for n in range(99)}, generator=g),
    "long list": lambda g: [SimpleNamespace(generator=g) for _ in range(99)],
    "module": in_module,
    "cycle": in_cycle,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_generator_is_found_however_it_is_held(hold):
    for generator in (np.random.default_rng(), np.random.RandomState(), random.Random()):
        assert list(own_generators(Numbers(1, hold(generator))).values()) == [generator]


def test_the_search_leaves_out_global_generators_models_and_long_lists_of_data():
    model = nn.Linear(1, 1)
    model.generator = torch.Generator()
    data = [*range(100), random.Random()]
    assert not own_generators(
        [random.random, np.random.rand, torch.default_generator, random.SystemRandom(), model, data]
    )


def test_an_item_seeds_its_own_part_among_many_and_no_other():
    def joined():
        parts = [Numbers(2, random.Random().random) for _ in range(100)]
        return Subset(ConcatDataset([Subset(ConcatDataset(parts), range(200))]), range(-1, -193, -12))

    found = read(joined(), workers=2)
    assert len(torch.cat(found).unique()) == 32
    same(found, read(joined()))


def test_a_generator_that_is_made_at_its_first_use_is_seeded():
    order = replace(ORDER, shuffle=False)
    same(*(read(ConcatDataset([Blobs(8), Lazy(8)]), workers, order) for workers in (0, 2)))


def test_a_transform_that_was_replaced_is_seeded_from_the_next_epoch():
    source = Source(data := Numbers(), ORDER, seeded_as="train")
    source[0]
    data.draws = Draws()
    same(source[2].parts[0][0], read(Numbers())[2])


def test_reading_leaves_the_generators_as_they_were():
    shared = random.Random(5)
    read(Numbers(16, shared.random), collate=lambda items: shared.random())
    assert shared.random() == random.Random(5).random()


def test_a_collate_object_draws_anew_for_each_batch():
    found = [read([(torch.zeros(()), 0)] * 16, workers, collate=Collate()) for workers in (0, 2)]
    same(*found)
    assert len({images[0].item() for images, _ in found[0]}) == 4


class Calling(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function, None)


def test_passes_that_share_a_generator_do_not_disturb_each_other():
    generator = np.random.default_rng()
    stream = Stream(Calling(lambda: generator.random()), "data.train", 0, seeds_generators=True)
    expected = [list(islice(stream.open(Place(0, epoch)), 5)) for epoch in (0, 1)]
    in_turn = list(islice(zip(stream.open(Place(0, 0)), stream.open(Place(0, 1)), strict=True), 5))
    assert in_turn == list(zip(*expected, strict=True)) and len(np.unique(expected)) == 10


def test_a_stream_that_seeds_its_own_generator_keeps_those_numbers():
    class Splitting(IterableDataset):
        generator = random.Random()

        def __iter__(self):
            self.generator.seed(42)
            yield from iter(self.generator.random, None)

    expected = list(islice(iter(random.Random(42).random, None), 5))
    assert Stream(Splitting(), "data.val", 0, seeds_generators=True).first(5) == expected


def test_a_shuffled_hugging_face_stream_keeps_its_split():
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_dict({"n": range(60)}).to_iterable_dataset().shuffle(seed=1, buffer_size=30)
    for key, part in (("data.train", whole.skip(10)), ("data.val", whole.take(10))):
        assert Stream(part, key, 0, seeds_generators=True).first(60) == list(part)


@pytest.mark.parametrize("data", [MAPS, STREAMS], ids=["maps", "streams"])
def test_a_resume_gives_the_same_bits_with_no_workers_and_with_two(train, cli, data):
    whole = train(*data, base=BASE)
    assert "same seeds" not in train.result.out + train.result.err
    for before, after in ((0, 2), (2, 0)):
        run = train(*data, STOP, f"loader.num_workers={before}", base=BASE, code=143)
        result = cli("resume", run, f"loader.num_workers={after}")
        assert_same_run(run, whole)
        assert data is MAPS or "from its saved state" in result.out + result.err


@pytest.mark.slow
@pytest.mark.parametrize("data", [MAPS, STREAMS], ids=["maps", "streams"])
def test_a_resume_gives_the_same_bits_on_two_ranks(spawn, data):
    two = [*BASE, *data, "launcher.nproc=2"]
    spawn(*two, "hydra.run.dir=whole").wait(0)
    for workers in (0, 2):
        spawn(*two, STOP, f"loader.num_workers={workers}", f"hydra.run.dir=run{workers}").wait(143)
        spawn("resume", f"run{workers}").wait(0)
        assert_same_run(f"run{workers}", "whole")


def test_eval_repeats_the_score_of_the_run(train, cli):
    run = train(*MAPS)
    assert f"{rows(run, 'val/loss')[-1]['val/loss']:.4f}"[:5] in cli("eval", run).out


def test_the_key_turns_it_off_and_cannot_change_on_resume(train, cli):
    off = [*MAPS, "data.seed_generators=false"]
    assert not torch.equal(*(weights(train(*off))["head.weight"] for _ in range(2)))
    assert "cannot change" in cli("resume", train(STOP, code=143), off[-1], code=2).err


@pytest.mark.parametrize(("kind", "warns"), [("Fresh", True), ("Lazy", False)])
def test_a_new_unseeded_generator_for_each_item_is_named(train, kind, warns):
    run = train(f"data.train._target_={HERE}.{kind}", "trainer.epochs=1")
    said = Path(run, "train.log").read_text()
    assert said.count("data.train: two readings") == said.count("a new unseeded generator for each item") == warns


def test_what_reads_items_before_training_gets_seeded_draws():
    part = Part("data.train", {"_target_": f"{HERE}.Numbers"}, {})
    same(*(make_dataset(part, Facts({}, 3, seeds_generators=True))[0] for _ in range(2)))
