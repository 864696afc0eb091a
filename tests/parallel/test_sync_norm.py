import copy
import pickle

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from runner.parallel import sync_norm
from runner.parallel.sync_norm import synchronise_batch_norm


class Scaled(nn.BatchNorm1d):
    def forward(self, x, scale=2):
        return super().forward(x) * scale


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("name", ["test_efficientnet", "mobilenetv3_small_050", "regnetx_002", "test_resnet"])
def test_timms_models_compute_what_they_did(name):
    plain, images = timm.create_model(name), torch.randn(3, 3, 32, 32)
    model = copy.deepcopy(plain)
    synchronise_batch_norm(model)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    assert norms and all(isinstance(layer, nn.SyncBatchNorm) for layer in norms)
    for training in (True, False):
        assert torch.equal(model.train(training)(images), plain.train(training)(images))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [timm.layers.BatchNormAct2d, Scaled])
def test_a_subclass_takes_its_statistics_over_all_ranks(kind, monkeypatch):
    mine, theirs = torch.randn(2, 4, 3, *[5] * (1 if kind is Scaled else 2))

    def over_ranks(x, weight, bias, mean, variance, eps, momentum, group, size):  # Torch's own needs GPUs.
        return F.batch_norm(torch.cat([x, theirs]), mean, variance, weight, bias, True, momentum, eps)[: len(x)]

    monkeypatch.setattr(sync_norm.OverRanks, "apply", over_ranks)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    whole, layer = kind(3), kind(3)
    synchronise_batch_norm(layer)
    layer = pickle.loads(pickle.dumps(layer))
    torch.testing.assert_close(layer(mine), whole(torch.cat([mine, theirs]))[:4])
    torch.testing.assert_close(layer.state_dict(), whole.state_dict())


def test_a_plain_layer_keeps_its_hooks():
    layer = nn.BatchNorm1d(3)
    layer.register_forward_hook(lambda _, inputs, output: output.relu())
    synchronise_batch_norm(layer)
    assert type(layer) is nn.SyncBatchNorm and layer(torch.randn(8, 3)).min() == 0


def test_a_layer_that_cannot_be_synchronised_is_named(caplog):
    layer, x = ByHand(3), torch.randn(8, 3)
    synchronise_batch_norm(layer)
    assert torch.equal(layer(x), x - x.mean(0)) and "ByHand does not call" in caplog.text
