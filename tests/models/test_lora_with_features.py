"""Adapters together with ranks, compiling, sweeps and other features."""

import pytest
import torch
from safetensors.torch import load_file

from tests.models.test_lora import LORA, THAW_BIAS
from tests.support.runs import TINY, assert_close, callback, record, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_resume_and_give_the_weights_of_one(train, spawn, parallel):
    overrides = (*LORA, "ema.decay=0.9", THAW_BIAS)
    ranks = ("launcher.nproc=2", f"trainer.parallel={parallel}", "hydra.run.dir=two", callback("Trip", at=7))
    spawn(*TINY, *overrides, *ranks).wait(143)
    spawn("resume", "two").wait(0)
    assert_close(weights("two"), weights(train(*overrides)))


@pytest.mark.parametrize("other", ["trainer.compile=true", "trainer.accumulate=3"])
def test_the_weights_are_those_of_a_plain_step(train, other):
    assert_close(weights(train(*LORA, other)), weights(train(*LORA)))


@pytest.mark.parametrize("other", ["lr_multiplier=layerwise", "debug=smoke", "trainer.precision=bf16"])
def test_it_trains_with(train, other):
    assert weights(train(*LORA, other))["backbone.1.lora_B.default.weight"].any()


def test_a_sweep_is_checked_first_and_runs(cli, spawn):
    assert "q_proj" in cli("--multirun", *TINY, "adapter=lora", "adapter.targets=all,q_proj", code=2).err
    spawn("--multirun", *TINY, "adapter=none,lora", "hydra.sweep.dir=sweep").wait(0)
    assert [record(f"sweep/{job}")["status"] for job in (0, 1)] == ["finished"] * 2


def test_a_timm_model_trains_its_head_and_exports_under_its_own_names(train, cli):
    import timm

    model = ("model=timm", "model.name=resnet10t", "model.pretrained=false", "+model.in_chans=1")
    run = train(
        *model,
        "adapter=lora",
        "trainer.max_steps=2",
        "trainer.val_batches=1",
        "optimizer.lr=1e-3",
        base=TINY[:1] + TINY[2:],
    )
    assert {name for name in weights(run) if ".lora_" not in name} == {"fc.weight", "fc.bias"}
    cli("export", run, "--program")
    timm.create_model("resnet10t", in_chans=1, num_classes=3).load_state_dict(
        load_file(run / "export/model.safetensors")
    )
    assert torch.export.load(run / "export/model.pt2")
