import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import runner
from tests.support.adapted import Encoder
from tests.support.parts import Blobs, Net
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, callback, record, weights

pytest.importorskip("peft")
LORA = ("adapter=lora", "adapter.rank=2", "adapter.alpha=6")
A, B = (f"backbone.1.lora_{part}.default.weight" for part in "AB")
TRAINED = {A, B, "head.weight", "head.bias"}
PLAIN = ("trainer.epochs=2", "loader.batch_size=12", "trainer.threads=1", "trainer.device=cpu", "logger=none")
THAW_BIAS = "+freezer.rules.bias={regex:base_layer.bias,frozen:false,step:5}"


def test_the_adapter_and_the_head_train_and_merge_by_the_formula(train, cli):
    base = train("seed=3")
    run = train(*LORA, f"init_from={base}")
    own, expected = weights(run), weights(base)
    assert own.keys() == TRAINED and own[B].any()
    assert not torch.equal(own["head.weight"], expected["head.weight"])
    expected |= {name: own[name] for name in ("head.weight", "head.bias")}
    expected["backbone.1.weight"] = expected["backbone.1.weight"] + 6 / 2 * own[B] @ own[A]
    cli("export", run)
    assert_close(load_file(run / "export/model.safetensors"), expected, 1e-6)
    assert_close(weights(train(f"init_from={run}", "optimizer.lr=0", "seed=7")), expected, 1e-6)
    scored = json.loads(cli("eval", run).out.splitlines()[-1])
    assert scored["val/loss"] == pytest.approx(record(run)["metrics"]["val/loss"])


@pytest.mark.parametrize("small", [True, False])
def test_it_resumes_exactly_and_a_thaw_leaves_the_base_frozen(train, cli, small):
    overrides = (*LORA, *EVERYTHING, "adapter.dropout=0.2", f"checkpoint.changes_only={small}")
    unbroken, run = train(*overrides), train(*overrides, callback("Trip", at=8), code=143)
    for change in ("adapter.rank=3", "adapter=none"):
        assert "cannot change" in cli("resume", run, change, code=2).err
    cli("resume", run)
    assert_same_run(run, unbroken)
    torch.manual_seed(0)
    expected = Net().backbone[1].weight
    assert torch.equal(runner.load(run).model.backbone[1].base_layer.weight, expected)
    assert weights(run)[B].any() and (weights(run).keys() == TRAINED) == small


def test_a_rule_for_the_base_alone_thaws_it(train):
    assert weights(train(*LORA, THAW_BIAS)).keys() == TRAINED | {"backbone.1.base_layer.bias"}


def test_its_keys_can_be_set_beside_an_option_that_brings_updates(train):
    assert weights(train(*LORA, "optimizer=muon"))[B].any()


def test_plan_counts_what_trains(cli):
    plan = cli("plan", *TINY, *LORA, "--json").json()
    assert set(plan["trainable"]) == {2 * (16 + 8) + 8 * 3 + 3}


def test_a_given_model_gets_the_adapter_and_another_base_is_refused():
    net, data = Net(batch_norm=True), {"train": Blobs(50), "val": Blobs(21)}
    fresh, other = copy.deepcopy(net), Net(batch_norm=True)
    result = runner.train(*LORA, *PLAIN, model=net, **data, directory="run")
    assert result.model is net and net.state_dict()[B].any()
    assert result.evaluate()["val/loss"] == pytest.approx(result.metrics["val/loss"])
    assert_close(runner.load("run", model=fresh).model.state_dict(), net.state_dict(), 0)
    assert runner.resume("run", "trainer.epochs=3", model=net, **data).status == "finished"
    assert "backbone.1.base_layer.weight" not in weights("run")
    with pytest.raises(runner.ConfigError, match="base model is not the one"):
        runner.load("run", model=other)
    assert other.state_dict().keys() == Net(batch_norm=True).state_dict().keys()
    with pytest.raises(runner.ConfigError, match="has an adapter already"):
        runner.train(*LORA, *PLAIN, model=net, **data, directory="again")


def test_torchs_encoder_layer_uses_its_adapter_in_eval_mode_too():
    model, inputs = Encoder(), torch.randn(5, 1, 4, 4)
    runner.train(*LORA, *PLAIN, model=model, train=Blobs(50), val=Blobs(21), directory="run")
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(inputs), model.train()(inputs))


def test_a_language_models_head_is_adapted_not_trained_whole(train, tmp_path):
    (tmp_path / "text").write_text("to be or not to be, " * 40)
    small = ("model.width=8", "model.depth=1", "data.context=8", "trainer.max_steps=2", "logger=none")
    run = train("experiment=text", "data.path=text", *small, *LORA, base=[])
    assert all(".lora_" in name for name in weights(run)) and len(weights(run)) == 2 * 5


def test_regression_keeps_its_scale():
    inputs = torch.randn(24, 16)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1) * 50 + 900)
    result = runner.train("task=regression", *LORA, *PLAIN, model=Net(classes=1), train=data, val=data, directory="run")
    with torch.no_grad():
        error = (result.model(inputs)[:, 0] - data.tensors[1]).abs().mean()
    assert float(error) == pytest.approx(result.metrics["val/mae"], rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["adapter.targets=q_proj"], 'adapter.targets: "q_proj" matches no layer'),
        (["adapter.targets=[backbone.1,nope]"], "nope"),
        (["adapter.rank=0"], "adapter.rank"),
        (['adapter.train="("'], "not a valid regex"),
        (["adapter.train=."], "no linear or convolutional layer"),
        (["freezer=backbone"], "freezes the whole adapter"),
        (["model._target_=tests.support.adapted.Reading"], "did not call backbone.1"),
    ],
)
def test_an_adapter_that_could_not_work_is_refused(train, overrides, words):
    train("adapter=lora", *overrides, code=2)
    assert words in train.result.err


def test_a_setting_without_an_adapter_is_not_ignored_in_silence(train):
    assert "adapter is ignored" in (train("+adapter.rank=4") / "train.log").read_text()


def test_an_adapter_that_is_frozen_at_first_resumes_branches_and_loads(train, cli, tmp_path):
    rules = ("+freezer.rules.a={regex:backbone,step:0}", "+freezer.rules.b={regex:backbone,frozen:false,step:6}")
    overrides = (*LORA, "freezer=dynamic", *rules, "checkpoint.keep_every=5")
    unbroken, run = train(*overrides), train(*overrides, callback("Trip", at=4), code=143)
    assert A in runner.load(run).model.state_dict()
    train(f"init_from={run}", "trainer.max_steps=1")
    cli("resume", run)
    assert_same_run(run, unbroken)
    cli("branch", unbroken, "--step=5", f"hydra.run.dir={tmp_path / 'branch'}")
    assert_same_run(tmp_path / "branch", unbroken)
