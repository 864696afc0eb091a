import json
from pathlib import Path

import torch
from torch import nn

from runner.config.clock import Clock
from runner.optim import siamfcpp
from runner.optim.freezer import Freezer
from runner.optim.lr_multiplier import Multiplier, spare_from_decay
from runner.optim.matching import matching
from tests.support.parts import Net
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import TINY, assert_close, shared, weights

CLOCK = Clock(100, 10)


def frozen_by_step(freezer, model):
    return {stage.step: {name.split(".")[0] for name in stage.frozen} for stage in freezer(model)}


def three_layers():
    return nn.ModuleDict({name: nn.Linear(1, 1) for name in "abc"})


def test_reference_freezing_and_groups(cli):
    (case,) = json.loads(shared("reference/freezing.json").read_text())
    Path("siam.py").write_text(
        "import torch, torchvision\n"
        "def net():\n"
        "    base = torchvision.models.inception_v3(aux_logits=False, init_weights=False)\n"
        "    return torch.nn.ModuleDict({'basemodel': base, 'head': torch.nn.Linear(1000, 10)})\n"
    )
    groups = [f"{group}=siamfcpp" for group in ("lr_policy", "lr_multiplier", "freezer")]
    config = cli("--cfg", "job", *groups).out
    assert all(entry in config.replace("\n    ", " ") for entry in case["freezer"] + case["lr_multiplier"])
    plan = cli("plan", "--json", *TINY, *groups, "model._target_=siam.net", "trainer.epochs=20").json()
    assert (plan["groups"], plan["trainable"]) == (case["groups"], case["trainable"])


def test_last_matching_ratio_wins_and_no_parameter_is_lost():
    model = Net(batch_norm=True)
    rules = {"wide": {"regex": "backbone", "ratio": 0.1}, "gone": None, "norm": {"regex": r"\.2\.", "ratio": 2}}
    groups = spare_from_decay(Multiplier(rules)(model), model)
    assert [(group.name, group.ratio, group.decay, group.names) for group in groups] == [
        ("wide", 0.1, True, ["backbone.1.weight"]),
        ("wide/no_decay", 0.1, False, ["backbone.1.bias"]),
        ("norm/no_decay", 2, False, ["backbone.2.weight", "backbone.2.bias"]),
        ("default", 1, True, ["head.weight"]),
        ("default/no_decay", 1, False, ["head.bias"]),
    ]


def test_latest_rule_wins_then_the_last_written():
    rules = {
        "late": {"regex": "^a", "frozen": False, "epoch": 5},
        "early": {"regex": "^(a|b)"},
        "tie1": {"regex": "^b", "frozen": True, "step": 70},
        "tie2": {"regex": "^b", "frozen": False, "epoch": 7},
    }
    assert frozen_by_step(Freezer(CLOCK, rules), three_layers()) == {0: {"a", "b"}, 50: {"b"}, 70: set()}


def test_siamfcpp_rule_says_the_opposite_before_its_epoch():
    schedule = [
        {"name": "x", "regex": "^(a|b)", "epoch": 6, "freezed": False},
        {"name": "y", "regex": "^b", "epoch": 3, "freezed": True},
    ]
    assert frozen_by_step(siamfcpp.freezer(CLOCK, schedule), three_layers()) == {0: {"a"}, 30: {"a", "b"}, 60: {"b"}}


def test_parameters_created_frozen_stay_so_until_a_rule_names_them():
    model = three_layers()
    model["a"].requires_grad_(False)
    model["b"].requires_grad_(False)
    rules = {"thaw": {"regex": "^b", "frozen": False, "step": 5}}
    assert frozen_by_step(Freezer(CLOCK, rules), model) == {0: {"a", "b"}, 5: {"a"}}


def test_backbone_is_all_but_the_head():
    with_head = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("fc1", "fc", "stem")})
    assert matching("key", "auto", with_head) == ["fc1.weight", "stem.weight"]
    assert matching("key", "auto", nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))) == ["0.weight", "0.bias"]


def test_frozen_layers_keep_their_weights_and_statistics(train):
    torch.manual_seed(0)
    initial = Net(batch_norm=True).state_dict()
    frozen = ["+model.batch_norm=true", "freezer=backbone", "optimizer=adamw", "optimizer.weight_decay=0.5"]
    final = weights(train(*frozen))
    assert [name for name in initial if not torch.equal(final[name], initial[name])] == ["head.weight", "head.bias"]
    assert "27 parameters trainable, 152 frozen" in train.result.out
    drifting = weights(train(*frozen, "freezer.freeze_norm_stats=false"))
    assert not torch.equal(drifting["backbone.2.running_mean"], initial["backbone.2.running_mean"])


def test_thawed_group_gets_its_ratio_and_no_stale_momentum(train):
    def optimizer(model):
        groups = [{"params": model.backbone.parameters(), "lr": 0.01}, {"params": model.head.parameters()}]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=1e-4)

    def before(step, model, optimizer):
        model.backbone.requires_grad_(not 4 <= step < 9)
        for parameter in model.backbone.parameters() if step == 4 else ():
            del optimizer.state[parameter]

    rules = "+freezer.rules={a:{regex:backbone,step:4},b:{regex:backbone,frozen:false,step:9}}"
    run = train(*PLAIN, "lr_multiplier=backbone", "freezer=dynamic", rules)
    assert_close(weights(run), plain_loop(optimizer, before=before)[0].state_dict(), 1e-6)
