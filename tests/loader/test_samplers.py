from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, WeightedRandomSampler

import runner
from runner.assembly.blueprint import read_blueprint
from runner.assembly.data.facts import Facts
from runner.assembly.data.sampling import order_data
from runner.assembly.experiment import Components
from runner.cli import main
from runner.config.compose import composer, make_spec
from runner.config.names import OWN, builtin_value
from runner.config.resume import resume_spec
from runner.errors import ConfigError
from runner.loader.augment import Augment
from runner.loader.in_memory import InMemory
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.per_sample import labels, numbers
from runner.loader.source import Source
from runner.system.devices import CPU
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, record, rows, weights
from tests.support.samplers import Numbered, rare_digits

HERE, TORCH = "tests.support.samplers", "torch.utils.data"
RANDOM = f"{{_target_:{TORCH}.RandomSampler,data_source:auto}}"
BATCHES = f"sampler={{_target_:{TORCH}.BatchSampler,sampler:{RANDOM},batch_size:7,drop_last:false}}"


def own(kind):
    return f"sampler={{_target_:{HERE}.Own,dataset:auto,kind:{kind}}}"


def compose(*overrides):
    with composer(["own"] if Path("own").is_dir() else []) as hydra:
        return make_spec(hydra.compose(overrides), "run")


def order_of(dataset, *overrides):
    blueprint = read_blueprint(compose("loader.batch_size=8", "trainer.epochs=4", *overrides).config)
    components = Components(blueprint.config, blueprint.settings, print, None, Facts({}), dataset, None, None)
    order, clock = order_data(components)
    assert clock.total_steps == 4 * order.steps_per_epoch
    return order


def test_balanced_draws_the_classes_of_digits_cut_20_to_1_equally_often():
    digits = rare_digits()
    order = order_of(digits, "sampler=balanced")
    for epoch in range(2):
        batches = MultiEpoch(Source(digits, order), CPU).batches(79 * epoch, 79 * (epoch + 1))
        assert torch.cat([batch.parts[0][0][1] for batch in batches]).bincount().tolist() == [63] * 10
        assert set(Counter(order.epoch(epoch).tolist()).values()) == {1, 10, 11}
    assert set(order.epoch(0)) != set(order.epoch(1))


def test_weighted_draws_in_proportion():
    drawn = order_of(Numbered(), "sampler=weighted", "sampler.num_samples=12000").epoch(0)
    counts = np.bincount(drawn % 4)
    assert counts[0] == 0 and counts[1:] == pytest.approx([2000, 4000, 6000], abs=200)
    order = order_of(Numbered(), "sampler=weighted", "sampler.num_samples=30", "sampler.replacement=false")
    assert sorted(order.epoch(0)) == [index for index in range(40) if index % 4]


def test_by_length_gives_every_sample_once_among_its_like():
    data = Numbered()
    order = order_of(data, "sampler=by_length")
    found = sorted(sorted(data.lengths[index] for index in order.samples(step)) for step in range(5))
    assert found == np.arange(40).reshape(5, 8).tolist()
    assert sorted(order_of(Numbered(43), "sampler=by_length", "sampler.window=2").epoch(1)) == list(range(43))
    assert order_of(Numbered(43), "sampler=by_length", "loader.drop_last=true").steps_per_epoch == 5


def test_members_are_found_behind_subsets_and_concatenations():
    data = Subset(ConcatDataset([Numbered(), Subset(Numbered(), [8, 3])]), [41, 1, 40])
    assert numbers(data, "sample_weights").tolist() == [3, 1, 0]
    assert numbers(data, "lengths").tolist() == [21, 7, 16]
    assert labels(data).tolist() == [0, 0, 1]
    assert labels([(0, torch.tensor(2)), (0, torch.tensor(1))]).tolist() == [2, 1]


@pytest.mark.parametrize("kind", ["in_place", "global_torch", "own_torch", "own_numpy", "own_legacy", "own_python"])
def test_an_own_sampler_is_a_function_of_seed_and_epoch(kind):
    one, other, reseeded = (order_of(Numbered(), own(kind), f"seed={seed}") for seed in (0, 0, 1))
    state = torch.get_rng_state()
    epochs = [one.epoch(epoch).tolist() for epoch in range(3)]
    assert torch.equal(state, torch.get_rng_state())
    assert other.epoch(2).tolist() == epochs[2] != epochs[1] != reseeded.epoch(1).tolist()


def test_a_batch_sampler_decides_the_batches():
    order = order_of(Numbered(), BATCHES)
    assert [len(order.samples(step)) for step in range(7)] == [7, 7, 7, 7, 7, 5, 7]
    assert sorted(order.epoch(1)) == list(range(40)) and order.fixed_batch_size == 7
    assert order_of(Numbered(), own("uneven")).fixed_batch_size is None


def test_set_epoch_is_called_and_an_epoch_that_was_not_checked_ahead_is_checked_when_it_comes():
    order = order_of(Numbered(), f"sampler={{_target_:{HERE}.Growing,after:5}}")
    assert order.samples(7) == [3, 9]
    with pytest.raises(ConfigError, match="3 in epoch 5"):
        order.samples(10)


@pytest.mark.parametrize("sampler", ["sampler=balanced", own("uneven")])
def test_the_batches_are_the_same_on_any_ranks_and_workers_in_both_loaders(sampler):
    data = TensorDataset(torch.rand(40, 1, 5, 5), torch.tensor(Numbered().targets))
    order, augment = order_of(data, sampler), Augment(flip=True, shift=2)
    expected = [batch.parts[0][0][0] for batch in InMemory(Source(data, order, None, augment), CPU).batches(0, 12)]
    for kind, workers, ranks in [(InMemory, 0, 3), (MultiEpoch, 0, 2), (MultiEpoch, 2, 1)]:
        shares = []
        for rank in range(ranks):
            loader = kind(
                Source(data, replace(order, rank=rank, ranks=ranks, accumulate=2), None, augment), CPU, workers
            )
            shares.append(list(loader.batches(3, 12)))
            loader.close()
        for images, batches in zip(expected[3:], zip(*shares, strict=True), strict=True):
            passes = zip(*(batch.parts for batch in batches), strict=True)
            assert torch.equal(torch.cat([part[0] for parts in passes for part, samples in parts if samples]), images)


@pytest.mark.parametrize("augment", [Augment(), Augment(shift=20)])
def test_a_repeat_is_augmented_anew_and_a_first_draw_as_without_a_sampler(augment):
    data = TensorDataset(torch.rand(40, 1, 41, 41), torch.zeros(40)) if augment else Numbered()
    order = order_of(data, "sampler={_target_:builtins.list,_args_:[[5,2,5,5]]}")
    drawn = Source(data, order, None, augment)[1].parts[0][0][0]
    plain = Source(data, Order(40, 40, shuffle=False), None, augment)[1].parts[0][0][0]
    assert torch.equal(drawn[:2], plain[[5, 2]])
    for one, other in [(0, 2), (0, 3), (2, 3)]:
        assert (drawn[one] != drawn[other]).sum() >= 3


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"sampler={{_target_:{TORCH}.DistributedSampler,dataset:auto}}", "one rank's share"),
        (f"sampler={{_target_:{HERE}.Growing,after:3}}", "2 batches in epoch 0 and 3 in epoch 3"),
        (own("unseeded"), "two orders"),
        (own("counting"), "set_epoch"),
        (own("endless"), "has not ended"),
        (own("outside"), "index -1"),
        (own("fractions"), "whole numbers"),
        (own("empty_batch"), "non-empty"),
        (BATCHES + " loader.drop_last=true", "drop_last would be ignored"),
        ("sampler=balanced loader.shuffle=false", "shuffle=false would be ignored"),
        ("sampler=balanced sampler.num_samples=0", "1 or more"),
        ("sampler=balanced sampler.num_samples=3 loader.drop_last=true", "leaves no batch"),
        ("sampler=weighted sampler.replacement=false", "from the 30"),
    ],
)
def test_what_could_not_be_honoured_is_refused(overrides, words):
    with pytest.raises(ConfigError, match=words):
        order_of(Numbered(), *overrides.split())


def test_data_without_what_the_sampler_needs_is_refused():
    with pytest.raises(ConfigError, match="one class for each"):
        labels(TensorDataset(torch.rand(4), torch.rand(4)))
    with pytest.raises(ConfigError, match="no `lengths`"):
        numbers(rare_digits(), "lengths")
    data = Numbered()
    data.sample_weights[3] = float("nan")
    with pytest.raises(ConfigError, match=r"\[3\] is nan"):
        numbers(data, "sample_weights")


@pytest.mark.parametrize(
    "overrides", ["+sampler=ddim", "+sampler.steps=5", "+sampler=balanced +x=${sampler}", "+sampler=mine"]
)
def test_a_sampler_key_of_the_users_stays_theirs(overrides):
    if "mine" in overrides:
        Path("own/sampler").mkdir(parents=True)
        Path("own/sampler/mine.yaml").write_text("steps: 5")
    spec = compose(*overrides.split())
    assert spec.config[OWN] == ["sampler"] and read_blueprint(spec.config).sampler is None
    if "steps" in overrides:
        assert resume_spec("run", spec.new_record(), ["sampler.steps=6"]).config["sampler"] == {"steps": 6}


@pytest.mark.parametrize(
    "overrides", ["experiment=e", "sampler=mine +sampler.window=3", "+sampler=by_length sampler.window=3"]
)
def test_keys_beside_a_chosen_sampler_are_its_arguments(overrides):
    for name, text in {
        "experiment/e": "# @package _global_\ndefaults: [{override /sampler: by_length}]\nsampler: {window: 3}",
        "sampler/mine": "_target_: mine.ByLength",
    }.items():
        Path("own", name).parent.mkdir(parents=True)
        Path("own", f"{name}.yaml").write_text(text)
    node = builtin_value(compose(*overrides.split()).config, "sampler")
    assert node["window"] == 3 and node["_target_"].endswith("ByLength")


def test_the_sampler_cannot_change_on_resume():
    stored = compose("sampler=balanced").new_record()
    assert resume_spec("run", stored, ["sampler=balanced"]).config == stored["config"]
    for override in ("sampler=shuffle", "sampler.num_samples=9", "~sampler", "+sampler=ddim"):
        with pytest.raises(ConfigError, match="sampler cannot change"):
            resume_spec("run", stored, [override])


@pytest.mark.parametrize("sampler", ["sampler=balanced", own("uneven")])
def test_a_run_resumes_exactly(train, cli, sampler):
    options = [*EVERYTHING, sampler, "checkpoint.every_steps=7"]
    whole, cut = train(*options), train(*options)
    for name in ("*iter_14.pt", "*iter_15.pt", "best*"):
        for file in cut.glob(f"checkpoints/{name}"):
            file.unlink()
    (cut / "model.safetensors").unlink()
    (cut / "run.json").write_text((cut / "run.json").read_text().replace('"finished"', '"interrupted"'))
    cli("resume", cut)
    assert record(cut)["resumes"][0]["step"] == 7
    assert_same_run(cut, whole)


@pytest.mark.slow
def test_uneven_batches_train_alike_on_two_ranks(train):
    assert_close(weights(train(own("uneven"), "launcher.nproc=2")), weights(train(own("uneven"))))


def test_ranks_that_draw_different_orders_are_refused(capfd):
    assert main([*TINY, own("by_rank"), "launcher.nproc=2", "hydra.run.dir=run"]) == 2
    assert "different orders" in capfd.readouterr().err


def test_plan_counts_the_samplers_steps(cli):
    out = cli("plan", "sampler=balanced", "sampler.num_samples=640").out
    assert "20 epochs of 20, with 640 draws by Balanced from 1,437 samples in batches of 32" in out


def test_a_sampler_from_python_is_used_and_must_give_the_same_order_on_resume():
    data, options = Numbered(), ["trainer.epochs=1", "logger=none", "loader.batch_size=4"]
    runner.train(*options, train=data, sampler=WeightedRandomSampler(data.sample_weights, 12), directory="run")
    assert record("run")["step"] == 3
    with pytest.raises(ConfigError, match="no longer gives the order"):
        runner.resume("run", "trainer.epochs=2", train=data, sampler=WeightedRandomSampler(data.lengths, 12))
    runner.resume("run", "trainer.epochs=2", train=data, sampler=WeightedRandomSampler(data.sample_weights, 12))
    assert record("run")["step"] == 6 and not runner.load("run").model.training


def test_a_step_that_the_guard_leaves_out_names_the_samplers_indices(train):
    sampler = "sampler={_target_:builtins.list,_args_:[[[5,2,5],[7,1]]]}"
    directory = train(sampler, "guard.nonfinite=skip", "optimizer.lr=1e30", "lr_policy=constant", "~data.val", code=1)
    named = {row["iter"] % 2: row["samples"] for row in rows(directory, "samples")}
    assert named == {0: [5, 2, 5], 1: [7, 1]}
