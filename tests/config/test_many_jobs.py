"""The short cuts for composing many jobs give what composing each alone gives."""

import random

import pytest
from omegaconf import OmegaConf

from runner.config.compose import composer, reusing
from runner.config.yaml_text import YamlWriter

LEAVES = [None, True, 1, 1.0, 1e-8, "1", "yes", "", "a: b", "two\nlines", "é", "word " * 40, "${x}", [], {}]


def tree(draw, depth):
    if not depth or draw.random() < 0.3:
        return draw.choice(LEAVES)
    if draw.random() < 0.2:
        return [tree(draw, depth - 1) for _ in range(draw.randint(1, 3))]
    return {key: tree(draw, depth - 1) for key in draw.sample(["a", "b", "no", "1", "x y", "k" * 130, 3], 2)}


def test_the_yaml_is_omegaconfs():
    draw, writer = random.Random(0), YamlWriter()
    for _ in range(200):
        config = OmegaConf.create({"top": tree(draw, 4), "next": tree(draw, 2)})
        assert writer(config) == OmegaConf.to_yaml(config)


@pytest.mark.parametrize(
    "lines",
    [
        [["optimizer.lr=0.5", "seed=1"], ["optimizer.lr=0.25", "seed=2"]],
        [["optimizer=sgd"], ["optimizer=adamw"], ["optimizer=sgd"]],
        [["+data.fold=mine"], ["+data.fold=2"], ["+data.fold=mine"]],
        [["+extra={a:1}"], ["+extra={b:2}"]],
    ],
)
def test_a_job_gets_nothing_from_the_jobs_before_it(lines):
    with composer([]) as source:
        alone = [OmegaConf.to_container(source.compose(line)) for line in lines]
        with reusing(source.hydra.config_loader):
            assert [OmegaConf.to_container(source.compose(line)) for line in lines] == alone
