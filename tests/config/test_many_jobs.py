"""The short cuts for composing many jobs give what composing each alone gives."""

import random

import pytest
from omegaconf import OmegaConf

from runner.config.compose import composer, reusing, to_yaml
from runner.config.composition.loader import _Composition

LEAVES = [None, True, 1, 1.0, 1e-8, "1", "1e-3", "yes", "", "a: b", "two\nlines", "é", "word " * 40, "${x}", [], {}]


def tree(draw, depth):
    if not depth or draw.random() < 0.3:
        return draw.choice(LEAVES)
    if draw.random() < 0.2:
        return [tree(draw, depth - 1) for _ in range(draw.randint(1, 3))]
    return {key: tree(draw, depth - 1) for key in draw.sample(["a", "b", "no", "1", "x y", "k" * 130, 3], 2)}


def test_the_yaml_reads_back_as_omegaconfs_does():
    draw = random.Random(0)
    for _ in range(200):
        config = OmegaConf.create({"top": tree(draw, 4), "next": tree(draw, 2)})
        ours, theirs = (OmegaConf.create(write(config)) for write in (to_yaml, OmegaConf.to_yaml))
        assert repr(ours) == repr(theirs) == repr(config)


def test_the_yaml_can_hold_a_file_name_that_is_not_utf_8():
    config = OmegaConf.create({"path": "caf\udce9"})
    assert to_yaml(config) == OmegaConf.to_yaml(config)


@pytest.mark.parametrize(
    "lines",
    [
        [["optimizer.lr=0.5", "seed=1"], ["optimizer.lr=0.25", "seed=2"]],
        [["optimizer=sgd"], ["optimizer=adamw"], ["optimizer=sgd"]],
        [["+data.fold=mine"], ["+data.fold=2"], ["+data.fold=mine"]],
        [["+extra={a:1}"], ["+extra={b:2}"]],
        [
            ["+extra=1", "++other=a"],
            ["+extra=b", "++other=null"],
            ["+extra=${seed}", "++other=[1]"],
            ["+extra=2", "++other=a"],
        ],
        [["+extra.a=1", "extra={a:3}"], ["+extra.a=2", "extra={a:3}"]],
        [["seed=1", "~seed"], ["seed=2", "~seed"]],
    ],
)
def test_a_job_gets_nothing_from_the_jobs_before_it(lines):
    with composer([]) as source:
        alone = [OmegaConf.to_container(source.compose(line)) for line in lines]
        with reusing(source.hydra.config_loader):
            assert [OmegaConf.to_container(source.compose(line)) for line in lines] == alone


def test_a_grid_reads_its_files_once(cli, monkeypatch):
    """Hydra's sweeper would compose each job once more, in silence."""
    made, real = [], _Composition.__init__
    monkeypatch.setattr(_Composition, "__init__", lambda self, *a, **k: (made.append(1), real(self, *a, **k))[1])
    assert "lrr" in cli("--multirun", "seed=range(10)", "+optimizer.lrr=1,2", code=2).err
    assert len(made) == 2  # the sweep's own config, and its jobs'


def test_a_later_jobs_monitor_is_checked_too(cli):
    error = cli("--multirun", "monitor.metric=val/loss,val/lost", "seed=0,1", code=2).err
    assert "job 2 " in error and "val/lost" in error
