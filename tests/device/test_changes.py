"""Files that hold only what has changed, with the base on a device."""

import zlib
from itertools import pairwise

import pytest
import torch

from runner.checkpoint.changes import fingerprints
from runner.checkpoint.checksum import crc32
from tests.support.dispatched import Dispatched
from tests.support.runs import assert_close, callback, weights

NUDGE = "callbacks.nudge={_target_:tests.support.adapted.Nudge}"


@pytest.mark.parametrize("size", [0, 1, 64, 65, 67, 127, 128, 129, 1000, 4096, 2**23 + 2**22 + 5])
def test_the_checksum_is_zlibs(device, size):
    content = torch.randint(256, (size + 1,), dtype=torch.uint8)
    there = content.to(device)
    assert crc32(there[1:]) == zlib.crc32(content[1:].numpy().tobytes())
    assert torch.equal(there.cpu(), content)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_base_has_the_same_fingerprints_on_any_device(device, dtype):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 33, 3), torch.nn.BatchNorm2d(33)).to(dtype)
    expected = fingerprints(model, model.state_dict())
    assert len(expected) == 7
    assert fingerprints(model.to(device, memory_format=torch.channels_last), expected) == expected


def test_saving_an_adapter_leaves_the_base_on_the_device(train, device):
    pytest.importorskip("peft")
    copied = []

    def see(name, arguments, result):
        source = arguments.get("src" if name == "copy_" else "self")
        if name in ("_to_copy", "copy_") and result.is_cpu and not source.is_cpu:
            copied.append(result.nbytes)

    sizes = pairwise([16, 512, 512, 3])
    layers = ",".join(f"{{_target_:torch.nn.Linear,in_features:{n},out_features:{m}}}" for n, m in sizes)
    model = f"+model={{_target_:torch.nn.Sequential,_args_:[{{_target_:torch.nn.Flatten}},{layers}]}}"
    with Dispatched(see):
        run = train("~model", model, "adapter=lora", "adapter.rank=1", "trainer.epochs=1", f"trainer.device={device}")
    assert "2.lora_A.default.weight" in weights(run) and "2.base_layer.weight" not in weights(run)
    assert 0 < sum(copied) < 512 * 512  # a quarter of that layer's bytes


def test_a_frozen_weight_that_changes_is_saved_and_resumed(train, cli, device):
    overrides = ("freezer=backbone", NUDGE, f"trainer.device={device}")
    whole = train(*overrides)
    small = train(*overrides, "checkpoint.changes_only=true", callback("Trip", at=7), code=143)
    cli("resume", small)
    assert weights(small).keys() == {"backbone.1.bias", "head.weight", "head.bias"}
    assert_close(weights(small), {name: weights(whole)[name] for name in weights(small)}, 0)
