"""What libraries' models and runner's own parts change in a pass is no state of the user's."""

import pytest
import torch

from runner.checkpoint.attributes.changes import Attributes
from runner.parallel.group import Group
from tests.support.runs import EVERYTHING, record

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DYNAMIC = {"max_position_embeddings": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
TIMM = "resnet10t levit_128s swin_tiny_patch4_window7_224 efficientvit_m0 eva02_tiny_patch14_224 test_vit test_nfnet"
VISION = "mobilenet_v3_small swin_v2_t fasterrcnn_mobilenet_v3_large_320_fpn ssdlite320_mobilenet_v3_large"


def assert_nothing_found(model, call):
    attributes = Attributes({"model": model}, [], Group(), lambda key: None, 2**30)
    with attributes.around_at_start():
        pass
    with torch.no_grad():
        for mode in (True, False):
            model.train(mode)
            call()
    assert attributes.state_dict() == {} and not any(attributes.found.values())


def test_built_in_parts_add_nothing_to_a_checkpoint(train):
    run = train(*EVERYTHING, "lr_policy=plateau", "task.mixup=0.2", "trainer.precision=fp16", "guard.spike=5")
    content = torch.load(run / "checkpoints/model_iter_15.pt", weights_only=True)
    assert "attributes" not in record(run) and not {"attributes", "edits", "ranks"} & {*content, *content["state"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM.split())
def test_timm(name):
    import timm

    model = timm.create_model(name)
    assert_nothing_found(model, lambda: model(torch.rand(2, *model.pretrained_cfg["input_size"])))


@pytest.mark.slow
@pytest.mark.parametrize("name", VISION.split())
def test_torchvision(name):
    from torchvision.models import get_model

    detects = "320" in name
    model = get_model(name, **{"weights_backbone": None} if detects else {})
    targets = [[{"boxes": torch.tensor([[1.0, 1, 20, 20]]), "labels": torch.tensor([1])}] * 2] * detects
    assert_nothing_found(model, lambda: model(torch.rand(2, 3, 64, 64), *targets))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", DYNAMIC),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("gpt2", "bert", "gpt_neox", "opt", "mamba")),
        *(
            pytest.param(name, {"num_key_value_heads": 1}, marks=pytest.mark.slow)
            for name in ("qwen3", "gemma2", "mixtral")
        ),
    ],
)
def test_transformers(name, options):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SMALL, **options))
    tokens = torch.randint(50, (2, 8))
    assert_nothing_found(model, lambda: model(tokens, labels=tokens))
