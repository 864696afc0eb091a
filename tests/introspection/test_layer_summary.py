import copy
import random

import pytest
import torch
from torch import nn

from runner import summary
from tests.support.runs import PARTS, record


def test_vgg16_gives_the_published_figures():
    from torchvision.models import vgg16

    with torch.device("meta"):
        result = summary(vgg16(), (2, 3, 224, 224))
    first, last = result.rows[0], result.rows[-1]
    assert (len(result.rows), result.total_params, result.trainable_params) == (39, 138_357_544, 138_357_544)
    assert (first.kind, first.shapes, first.params) == ("Conv2d", [(64, 224, 224)], 1792)
    assert (last.kind, last.shapes, last.params) == ("Linear", [(1000,)], 4_097_000)
    # Each convolution and its ReLU, each pooling, the adaptive pooling, then the classifier's seven layers.
    stages = [(64, 224, 2), (128, 112, 2), (256, 56, 3), (512, 28, 3), (512, 14, 3)]
    elements = sum(c * side**2 * (2 * convs + 1 / 4) for c, side, convs in stages) + 512 * 49 + 6 * 4096 + 1000
    one_sample, parameters, batch = 2 * elements * 4 / 2**20, 138_357_544 * 4 / 2**20, 2 * 3 * 224**2 * 4 / 2**20
    sizes = [line.split()[-1] for line in str(result).splitlines()[-5:]]
    assert sizes[:3] == ["527.79", "1.15", "218.78"]
    assert sizes[3:] == [f"{2 * one_sample:.2f}", f"{parameters + batch + 2 * one_sample:.2f}"] == ["437.56", "966.50"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(10, 8), nn.LSTM(8, 8, batch_first=True)
        self.attention, self.out = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 10, bias=False)
        self.out.weight = self.embed.weight
        self.scale, self.idle = nn.Parameter(torch.ones(3), requires_grad=False), nn.Linear(1, 1)
        self.side = nn.Linear(4, 8)

    def forward(self, tokens, extra):
        x, _ = self.rnn(self.embed(tokens) + self.side(extra)[:, None])
        return {"logits": self.out(self.attention(x, x, x)[0]), "both": (x, None)}


def test_integer_inputs_rnns_attention_and_shared_weights():
    model = Mixed()
    result = summary(model, [(2, 5), (2, 4)])
    params = {row.name: row.params for row in result.rows}
    assert params == {"embed": 80, "side": 40, "rnn": 576, "attention": 288, "out": 0, "": 3, "idle": 2}
    assert (result.total_params, result.trainable_params) == (989, 986)
    example = {"tokens": torch.ones(2, 5, dtype=torch.long), "extra": torch.ones(2, 4)}
    assert str(summary(model, inputs=example)) == str(result) == str(summary(model, tuple(example.values())))


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout().eval()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.drop(self.norm(x)) + torch.rand(3) + random.random()


@pytest.mark.parametrize("size", [(4, 3), (4, 7)])
def test_model_and_random_state_are_left_as_they_were_even_after_an_error(size):
    model = Restless()
    state, torch_state, python_state = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    if size == (4, 3):
        summary(model, size)
    else:
        with pytest.raises(RuntimeError, match="running_mean"):
            summary(model, size)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert [layer.training for layer in model.modules()] == [True, True, False]
    assert not any(layer._forward_hooks for layer in model.modules())
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state


def test_a_model_that_cannot_be_traced_still_trains(train):
    run = train(f"model._target_={PARTS}.TrainingOnly", "data.val=null", "logger=tensorboard")
    text = (run / "summary.txt").read_text()
    assert record(run)["status"] == "finished" and "Total params: 163" in text and "could not be traced" in text
