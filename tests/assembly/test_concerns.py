import pytest
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

import runner
from tests.support.parts import Blobs, Net
from tests.support.runs import PARTS, TINY

SHORT = "trainer.max_steps=1"


def test_balancing_twice_is_questioned(train):
    train(SHORT, "sampler=balanced", "task.class_weights=balanced")
    assert "Use one" in train.result.err


def test_a_tasks_options_that_no_update_uses_are_named(train):
    train(SHORT, "task.mixup=0.4", f"updates.all={{params:.,task:{{_target_:{PARTS}.two_losses}}}}")
    assert "task.mixup is ignored" in train.result.err


def test_starting_from_another_folds_run_is_questioned(train):
    first = train(SHORT, "data.folds=3", "data.fold=0")
    for fold in (0, 1):
        train(SHORT, "data.folds=3", f"data.fold={fold}", f"init_from={first}")
        assert ("look too good" in train.result.err) == bool(fold)


@pytest.mark.parametrize(
    ("overrides", "sampler", "words"),
    [
        (["data.folds=3", "data.fold=0"], SubsetRandomSampler(range(20)), "other samples"),
        ([], WeightedRandomSampler([1.0, 3.0, 7.0], 50), "3 weights for 50 samples"),
    ],
)
def test_a_sampler_whose_indices_mean_something_else_is_refused(overrides, sampler, words):
    with pytest.raises(runner.ConfigError, match=words):
        runner.train(*overrides, model=Net(), train=Blobs(50), sampler=sampler)


def test_find_lr_tries_optimizer_lr_whatever_update_comes_first(cli):
    same = "{params:backbone,optimizer:{_target_:torch.optim.SGD,lr:1e-12}}"
    found = cli("find-lr", *TINY, f"updates.a={same}", "updates.b.params=head", "--steps=10", "--json").json()
    expected = cli("find-lr", *TINY, "freezer=backbone", "--steps=10", "--json").json()
    assert found["loss"] == pytest.approx(expected["loss"])
