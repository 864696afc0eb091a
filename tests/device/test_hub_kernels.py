"""Models of transformers download no kernels unless `model.use_kernels` says so."""

import pytest
import torch

import runner
from runner.errors import ConfigError
from runner.models.huggingface import huggingface_model
from tests.support.language import CAUSAL, save_gpt2, sums
from tests.support.runs import record

transformers = pytest.importorskip("transformers")
LOADED = "{_target_:transformers.AutoModelForCausalLM.from_pretrained,pretrained_model_name_or_path:gpt2}"


@pytest.fixture
def base(monkeypatch, device):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    save_gpt2()
    short = ["loader.batch_size=4", "trainer.max_steps=2"]
    return [*CAUSAL, *sums(), "data.tokenizer=gpt2", *short, f"trainer.device={device}"]


@pytest.fixture
def asked(monkeypatch):
    """The devices for which transformers is told to fetch kernels. It fetches none."""
    devices = []

    def set_use_kernels(model, wanted, *_):
        devices.extend([model.device.type] if wanted else [])
        model._use_kernels = wanted

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", set_use_kernels)
    monkeypatch.setattr(transformers.PreTrainedModel, "train", torch.nn.Module.train)
    return devices


def without_model(base):
    return [override for override in base if not override.startswith("model")]


def test_a_run_trains_scores_generates_and_exports_without_them(base, train, cli):
    run = train(base=base)
    assert record(run)["config"]["model"]["use_kernels"] is False
    cli("eval", run)
    cli("predict", run, "--text", "1 + 1?")
    cli("export", run, "--huggingface")


def test_a_model_that_the_user_loads_has_none_either(base, train):
    run = train("~model", f"+model={LOADED}", base=without_model(base))
    assert not runner.load(run).model.use_kernels
    given = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    runner.train(*without_model(base), "trainer.device=cpu", model=given)
    assert not given.use_kernels


@pytest.mark.parametrize("pretrained", ["true", "false"])
def test_the_key_asks_for_those_of_the_device_once(base, train, asked, device, pretrained):
    train(f"model.pretrained={pretrained}", base=base)
    assert asked == []
    train(f"model.pretrained={pretrained}", "model.use_kernels=true", base=base)
    assert asked == [device]


def test_the_key_also_serves_a_target_of_the_users(base, train, asked, device):
    train("~model", f"+model={LOADED}", "+model.use_kernels=true", base=without_model(base))
    assert asked == ["cpu", device]


def test_kernels_that_cannot_be_had_are_refused_by_their_key(base, device, monkeypatch):
    def offline(*_):
        raise OSError("no network")

    model = huggingface_model("gpt2", "CausalLM", use_kernels=True).to(device)
    monkeypatch.setattr(model, "set_use_kernels", offline)
    with pytest.raises(ConfigError, match=r"model\.use_kernels: .*no network"):
        model(torch.ones(1, 2, dtype=torch.long, device=device))
