import json

from torch import nn

from runner.config.clock import Clock
from runner.optim.freezer import Freezer
from runner.optim.frozen_layers import frozen_layers


def parts(model, **rules):
    found = frozen_layers(model, Freezer(Clock(100, 10), rules)(model), 100)
    return [(part["names"], part["more"], part["elements"], part["steps"]) for part in found]


def test_layers_that_freeze_together_are_named_by_their_outermost_modules():
    blocks = nn.ModuleList(nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)}) for _ in range(12))
    model = nn.ModuleDict({"stem": nn.Sequential(nn.Linear(2, 2)), "blocks": blocks})
    assert parts(model) == []
    rules = {"all": {"regex": r"^stem|\.a\."}, "thaw": {"regex": r"\.[3-5]\.a", "frozen": False, "step": 20}}
    assert parts(model, **rules, again={"regex": r"\.[3-5]\.a", "step": 50}) == [
        (["stem", "blocks.[0-2,6-11].a"], 0, 24, [(0, 100)]),
        (["blocks.[0-11].b"], 0, 24, []),
        (["blocks.[3-5].a"], 0, 6, [(0, 20), (50, 100)]),
    ]


def test_the_names_of_a_large_model_are_bounded():
    model = nn.ModuleDict({f"layer{index}": nn.Linear(1, 1) for index in range(100)})
    assert parts(model, a={"regex": "bias"})[1] == ([f"layer{i}.bias" for i in range(12)], 88, 100, [(0, 100)])


def test_a_run_records_its_frozen_layers(train):
    rules = ["+freezer.rules.a.regex=bias", "+freezer.rules.b={regex:bias,frozen:false,step:2}"]
    record = json.loads((train(*rules) / "run.json").read_text())
    trained, frozen = record["frozen"]
    assert (trained["steps"], frozen["steps"]) == ([], [[0, 2]])
    assert all(name.endswith(".bias") for name in frozen["names"])
    assert [0, trained["elements"], frozen["elements"]] == record["stages"][0]
