import logging
from pathlib import Path

import pytest
import torch
from torch import nn

from runner.assembly.sharding.deferred import build_deferred, report
from runner.checkpoint.init_from import initialise
from runner.models.gpt import GPT
from runner.system.seeding import seed_everything
from runner.tensors.deferred.modules import materialise
from runner.tensors.deferred.tensor import Deferred, is_deferred
from tests.support.pieces import LIMITS, Awkward, FromNumpy, Resized


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for limit in LIMITS:
        monkeypatch.setattr(*limit)


def both(make):
    """The model built whole and in pieces, which leave the generator in the same state."""

    def seeded():
        seed_everything(3)
        return make()

    whole, state = seeded(), torch.get_rng_state()
    model = build_deferred(seeded)
    assert torch.equal(torch.get_rng_state(), state)
    return whole, model


def held(model):
    return [name for name, p in model.named_parameters() if p.numel() >= 64 and not is_deferred(p)]


def assert_same_bits(model, whole):
    state = torch.get_rng_state()
    for parameter in reversed(list(model.parameters())):
        materialise(model, [parameter], sharding=True)
    assert torch.equal(torch.get_rng_state(), state)
    found, expected = ({**dict(m.named_parameters()), **dict(m.named_buffers())} for m in (model, whole))
    assert not any(isinstance(tensor, Deferred) for tensor in found.values())
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_replay_gives_the_weights_of_building_whole():
    whole, model = both(Awkward)
    assert held(model) == []
    assert_same_bits(model, whole)
    assert model.head.weight is model.tokens.weight
    assert type(model.table) is torch.Tensor and torch.equal(model.table, whole.table)


def test_weights_from_numpy_are_held_and_the_log_says_so(caplog):
    whole, model = both(FromNumpy)
    assert held(model) == ["grown", "a.weight", "b.weight", "c.weight"]
    with caplog.at_level(logging.WARNING):
        report(model, is_given=False)
    assert "every rank holds" in caplog.text
    assert_same_bits(model, whole)


def test_what_cannot_be_replayed_is_built_whole_and_the_log_says_so(caplog):
    whole, model = both(Resized)
    assert "builds the whole model" in caplog.text and "resize_" in caplog.text
    assert_same_bits(model, whole)


@pytest.mark.parametrize("half", [False, True])
def test_a_trial_run_gives_the_true_outputs_and_holds_no_weights(half):
    whole, model = both(lambda: GPT(50, 8, 16, 2, 2))
    tokens = torch.arange(16).view(2, 8)
    with torch.no_grad(), torch.autocast("cpu", enabled=half):
        assert torch.equal(model(tokens), whole(tokens))
    assert held(model) == []


def test_lazy_layers_get_the_weights_of_building_whole():
    whole, model = both(lambda: nn.Sequential(nn.Linear(16, 16), nn.LazyLinear(16)))
    for each in (whole, model):
        seed_everything(1)
        each(torch.ones(1, 16))
    assert held(model) == ["1.weight"]
    assert_same_bits(model, whole)


@pytest.mark.parametrize(
    "options", [{}, {"pretrained": False}, {"kind": "SequenceClassification", "dtype": "bfloat16"}]
)
def test_hugging_face_weights_are_read_a_piece_at_a_time(options):
    transformers = pytest.importorskip("transformers")
    from runner.models.huggingface import huggingface_model

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("saved")
    whole, model = both(lambda: huggingface_model("saved", **{"kind": "CausalLM", **options}))
    assert held(model) == []
    assert_same_bits(model, whole)


def test_timm_weights_are_read_a_piece_at_a_time():
    timm = pytest.importorskip("timm")
    from safetensors.torch import save_file

    from runner.models.zoo import timm_model

    save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
    whole, model = both(lambda: timm_model("test_vit", 3, pretrained_cfg_overlay={"file": "vit.safetensors"}))
    assert held(model) == []
    assert_same_bits(model, whole)


def test_init_from_is_not_read_into_the_model_before_it_is_sharded():
    torch.save(GPT(60, 8, 16, 2, 2).half().state_dict(), "other.pt")
    whole, model = both(lambda: GPT(50, 8, 16, 2, 2))
    assert initialise(model, "other.pt") == initialise(whole, "other.pt") == ["tokens.weight", "head.weight"]
    assert held(model) == []
    assert_same_bits(model, whole)


def test_init_from_merges_an_adapter_a_piece_at_a_time():
    pytest.importorskip("peft")
    from runner.checkpoint.changes import Base, fingerprints
    from runner.checkpoint.weights import write_weights
    from runner.models.lora import Attached, Lora

    tuned, model = both(lambda: GPT(50, 8, 16, 2, 2))
    plan = Lora(rank=4).choose(tuned, (), is_language_model=True)
    attached = Attached(tuned, plan)
    added = {name: nn.init.normal_(p).detach() for name, p in tuned.named_parameters() if plan.adds(name)}
    base = Base(plan, fingerprint=fingerprints(tuned, tuned.state_dict().keys() - added.keys()))
    write_weights(Path("changes.safetensors"), added, base=base)
    attached.merge()
    initialise(model, "changes.safetensors")
    assert held(model) == []
    assert_same_bits(model, tuned)
