import pytest
import torch
from torch import nn

from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.models.gpt import GPT
from runner.models.mlp import MLP
from runner.optim.freezer import Freezer
from runner.optim.layerwise import Layerwise
from runner.optim.lr_multiplier import Multiplier
from runner.optim.schedule import Schedule
from tests.support.parts import Net
from tests.support.runs import TINY


def ratios(multiplier, model):
    return {name: group.ratio for group in multiplier(model) for name in group.names}


@pytest.mark.parametrize("regex", ["auto", r"^blocks\.\d+"])
def test_the_rate_falls_from_the_head_to_the_embeddings(regex):
    found = ratios(Layerwise(0.5, regex, {"own": {"regex": "positions", "ratio": 3}}), GPT(5, 4, 8, depth=2))
    expected = {"tokens": 0.125, "positions": 3, "blocks.0": 0.25, "blocks.1": 0.5, "norm": 1, "head": 1}
    assert found == {name: next(v for k, v in expected.items() if name.startswith(k)) for name in found}


def test_a_norm_layer_has_the_rate_of_the_layer_before_it():
    found = ratios(Layerwise(0.5), MLP([4], 2, [3, 3], batch_norm=True))
    assert [found[f"{name}.weight"] for name in ("backbone.0", "backbone.1", "backbone.3", "backbone.4", "head")] == [
        *(0.25, 0.25, 0.5, 0.5, 1)
    ]


def test_a_timm_model_gets_timms_own_ratios():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit")
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = pytest.importorskip("timm.optim").param_groups_layer_decay(model, layer_decay=0.7)
    assert ratios(Layerwise(0.7), model) == {names[p]: group["lr_scale"] for group in groups for p in group["params"]}


def test_one_layer_is_not_decayed_in_silence():
    with pytest.raises(ConfigError, match="only one layer"):
        Layerwise()(nn.Linear(2, 2))


def in_eval_mode(rules, step):
    model = Net(batch_norm=True)
    stages, groups = Freezer(Clock(10, 5), rules)(model), Multiplier({})(model)
    Schedule(lambda step: 0.1, groups, stages, model, torch.optim.SGD(model.parameters())).apply(step)
    return [name for name, module in model.named_modules() if not module.training]


def test_a_rule_fixes_the_mode_of_its_modules_until_a_later_one_takes_them():
    body = ["backbone", *(f"backbone.{index}" for index in range(5))]
    rules = {"a": {"regex": "^backbone", "mode": "eval"}, "b": {"regex": r"backbone\.2", "frozen": False, "step": 4}}
    assert in_eval_mode(rules, 3) == body
    assert in_eval_mode(rules, 4) == [name for name in body if name != "backbone.2"]
    assert in_eval_mode({"a": {"regex": "^backbone"}}, 0) == ["backbone.2"]
    assert in_eval_mode({"a": {"regex": "^backbone", "mode": "train"}}, 0) == []
    only_mode = {"a": {"regex": r"2\.(weight|bias)", "frozen": False, "mode": "eval", "step": 2}}
    assert (in_eval_mode(only_mode, 1), in_eval_mode(only_mode, 2)) == ([], ["backbone.2"])
    with pytest.raises(ConfigError, match="matches no whole submodule"):
        in_eval_mode({"a": {"regex": "bias", "mode": "eval"}}, 0)


def test_plan_says_where_norm_layers_are_held(cli):
    config = [*TINY, "+model.batch_norm=true", "freezer=backbone", "lr_multiplier=layerwise"]
    config += ["freezer.rules.late={regex:backbone,mode:train,step:6}"]
    text = cli("plan", *config).out
    assert "Steps 0-5: norm layers held in eval mode, with fixed statistics: backbone.2." in text
    assert "Steps 6-14: in train mode by a rule: backbone\n" in text
    held = cli("plan", "--json", *config).json()["held_norms"]
    assert held == [{"step": 0, "layers": ["backbone.2"]}, {"step": 6, "layers": []}]
