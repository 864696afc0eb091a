"""Each draw is refused with its reason, or it resumes, branches, evaluates and exports as a user expects."""

import pytest

from tests.support.combinations import Check, draw
from tests.support.features import FEATURES

FEW = [
    draw(1000, "plain two_ranks fsdp two_passes adamw thawing SIGKILL", without="compile front"),
    draw(1001, "noisy two_ranks idle_steps raise", without="compile front"),
    draw(1002, "plain traced fp16 two_passes SIGTERM", without="ranks front"),
    draw(1003, "plain out_of_memory bad_batch python", without="ranks compile"),
    *(draw(seed, without="ranks compile huggingface") for seed in range(1004, 1010)),
    draw(1010, "plain three_ranks five_passes"),
    draw(1011, "endless balanced", without="ranks"),
]
MANY = [
    *map(draw, range(296)),
    draw(296, "instructions text_metric"),
    draw(297, "text_table"),
    draw(298, "groups group_folds"),
    draw(299, "plain compiled sgd", without="ranks freezer front"),
]


@pytest.mark.parametrize("case", FEW, ids=str)
def test_a_few_combinations_keep_every_promise(case, cli, spawn):
    Check(case, cli, spawn).all()


@pytest.mark.slow
@pytest.mark.preload("lightning", "peft", "torchmetrics", "torchvision", "transformers.models.bert.modeling_bert")
@pytest.mark.parametrize("case", MANY, ids=str)
def test_many_combinations_keep_every_promise(case, cli, spawn):
    Check(case, cli, spawn).all()


def test_the_draws_run_every_feature_and_many_have_several_ranks():
    running = [case for case in MANY if not case.refusals()]
    assert 0 < len(MANY) - len(running) <= 15
    assert sum("ranks" in case for case in running) >= 50
    drawn = {feature.name for case in running for feature in case.features.values()}
    assert drawn == {feature.name for options in FEATURES.values() for feature in options}
