import pytest

from runner.assembly import instantiate
from runner.config.options import comparable
from runner.config.tree import flatten, select

VOC = ["data=voc", "data.root=boxes"]
COCO = ["data=coco", "data.root=boxes"]
TABLE = ["data=csv", "data.path=a.csv", "data.target=y"]
# The overrides, the node, and the arguments that it had in the first release.
RELEASED = [
    (["task=classification"], "task", {"label_smoothing"}),
    (["task=detection"], "task", {"min_score"}),
    (["model=timm", "model.name=resnet18"], "model", {"name", "pretrained", "num_outputs"}),
    (["lr_policy=linear"], "lr_policy", None),
    (VOC, "data.train", None),
    (COCO, "data.val", None),
    (TABLE, "data.train", None),
    (TABLE, "data.val", None),
]
GAINED = {"warmup_first", "side", "paired", "paired_images", "header", "exact_targets", "mixup", "crop_mode"}


def anything(**arguments):
    return arguments


def named(warmup_first=None, **others):
    return warmup_first


@pytest.mark.parametrize(("overrides", "key", "released"), RELEASED)
def test_an_own_target_over_an_option_gets_no_argument_that_is_new(compose, overrides, key, released):
    node = select(compose(*overrides, f"{key}._target_={__name__}.anything").config, key)
    arguments = instantiate.build(key, node)
    assert len(arguments) < len(node) - 1
    assert not arguments.keys() & GAINED
    assert released is None or arguments.keys() >= released


def test_it_gets_one_that_it_names_or_that_was_set(compose):
    def made(target, *overrides):
        config = compose("lr_policy=linear", f"lr_policy._target_={__name__}.{target}", *overrides).config
        return instantiate.build("lr_policy", config["lr_policy"])

    assert made("named") is False
    assert made("anything", "+lr_policy.warmup_first=true")["warmup_first"] is True


@pytest.mark.parametrize(("overrides", "key"), [case[:2] for case in RELEASED])
def test_a_run_from_before_the_new_arguments_compares_as_equal(compose, overrides, key):
    config = compose(*overrides).config
    node = select(config, key)
    older = instantiate.build(key, node | {"_target_": f"{__name__}.anything"}) | {"_target_": node["_target_"]}
    assert comparable(flatten(older, key)) == comparable(flatten(node, key))
