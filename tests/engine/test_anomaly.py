import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner import Output
from runner.engine.debug.anomaly import watch_for_nan
from runner.errors import RunError
from runner.tasks.task_module import TaskModule
from tests.support.anomalies import Apply, Net, batch, rank, root_of_zero, task, trained


def report(model, task=task, given=None, steps=1):
    task_module = TaskModule(model, task)
    with (
        pytest.raises(RunError, match=r"^NaN at step 7: ") as caught,
        watch_for_nan(task_module, lambda: 7, backward=True),
    ):
        task_module(given) if given else trained(task_module, task_module, steps)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in task_module.modules())
    return str(caught.value)


def negative_log(x):
    return (-1 - x.abs()).log()


def test_a_nan_in_the_batch_is_found_with_its_place():
    @dataclass
    class Target:
        boxes: list

    given = batch() | {"target": Target([torch.ones(1), torch.tensor([torch.nan])])}
    assert "already in the batch, in batch['target'].boxes[1]" in report(Net(), given=given)


def test_a_nan_in_the_weights_names_their_layer_even_if_it_is_never_called():
    model = Net()
    model.head.bias.data[0] = torch.nan
    assert 'weights of layer "head" (Linear), in "bias"' in report(model)
    model = Net(nn.TransformerEncoderLayer(4, 1, 4))
    model.body[2].function.self_attn.out_proj.weight.data[0] = torch.nan
    assert 'weights of layer "body.2.function.self_attn.out_proj"' in report(model)


def test_a_layers_forward_is_named_and_an_inf_in_its_input():
    assert report(Net(negative_log)).endswith('layer "body.2" (Apply) made it in its forward pass.')
    overflow = nn.Sequential(Apply(lambda x: (x + 1000).exp()), Apply(lambda x: x.sub_(x.clone())))
    assert report(Net(overflow)).endswith('function.1" (Apply) made it in its forward pass. Its input held inf.')


def test_a_parents_own_code_is_told_from_its_layers():
    expected = 'the model (Net) made it in its own code, after layer "body" (Sequential) and before layer "head"'
    assert expected in report(Net(between=negative_log))
    model = Net()
    model.forward = lambda inputs: negative_log(model.head(inputs["x"]))
    assert 'the model (Net) made it in its own code, after layer "head"' in report(model)


def test_the_tasks_loss_is_named():
    def two_losses(model, batch):
        scores = model(batch)["scores"][0]
        return Output({"fit": scores.mean(), "size": negative_log(scores).mean()})

    assert "the task's loss made it (size)" in report(Net(), two_losses)


def test_a_backward_pass_is_named_unless_it_is_not_watched():
    assert 'made in the backward pass of layer "body.2" (Apply), in SqrtBackward0' in report(Net(root_of_zero))
    assert "backward pass of the model (Net)" in report(Net(between=root_of_zero))
    in_loss = report(Net(), lambda model, batch: Output({"loss": root_of_zero(model(batch)["scores"][0]).sum()}))
    assert "backward pass of the task's loss" in in_loss
    task_module = TaskModule(Net(root_of_zero), task)
    with watch_for_nan(task_module, lambda: 7, backward=False):
        task_module(batch())[0].backward()
    assert task_module.model.body[0].weight.grad.isnan().any()


def test_an_inf_gradient_is_traced_to_its_layer_when_a_later_node_or_the_optimizer_makes_the_nan():
    model = nn.Sequential(nn.Linear(1, 1), Apply(lambda x: (x - x.detach()).sqrt()))
    first, cause = report(model, lambda model, batch: Output({"loss": model(torch.zeros(1)).sum()})).splitlines()
    assert 'backward pass of layer "0" (Linear)' in first and 'inf in the backward pass of layer "1"' in cause
    found = report(model, lambda model, batch: Output({"loss": model(torch.ones(1)).sum()}), steps=2)
    assert (
        'weights of layer "0"' in found and 'inf in the backward pass of layer "1" (Apply), in SqrtBackward0' in found
    )


def test_validation_is_watched():
    task_module = TaskModule(Net(negative_log), task)
    evaluator = SimpleNamespace(update=lambda model, batch, samples: task(model, batch) and None)
    with watch_for_nan(task_module, lambda: 7, backward=True), torch.no_grad():
        with pytest.raises(RunError, match=r'"body\.2"'):
            task_module(batch(), evaluator, 6)
        task_module.model.body[2].function = torch.tanh
        assert task_module(batch(), evaluator=evaluator, samples=6) is None and task_module(None) == 0


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.softmax = nn.MultiheadAttention(4, 1), nn.Softmax(-1)

    def forward(self, x):
        mask = torch.full((6, 6), -torch.inf).triu(1)
        return self.softmax(x @ x.T + mask) @ self.attention(x, x, x, attn_mask=mask)[0]


class Indirect(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layers, self.call = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), call

    def forward(self, x):
        return self.call(self.layers, x)


@pytest.mark.parametrize(
    "layer",
    [
        Masked,
        lambda: Indirect(lambda layers, x: checkpoint(layers, x, use_reentrant=False)),
        lambda: Indirect(lambda layers, x: checkpoint(layers, x, use_reentrant=True)),
        lambda: Indirect(lambda layers, x: torch.vmap(layers)(x)),
        lambda: Indirect(lambda layers, x: torch.autograd.grad(layers(x).sum(), x, create_graph=True)[0]),
        lambda: torch.jit.script(nn.Linear(4, 4)),
        lambda: nn.LazyLinear(4),
    ],
)
def test_a_sound_model_trains_to_the_same_weights(layer):
    def task_module():
        torch.manual_seed(0)
        return TaskModule(Net(layer()), task)

    plain, watched = task_module(), task_module()
    with watch_for_nan(watched, lambda: 7, backward=True):
        found = trained(watched, watched)
    assert found == trained(plain, plain)


def test_a_compiled_model_is_watched():
    model = Net(negative_log)
    model.compile(backend="eager")
    model(batch())
    assert '"body.2"' in report(model)


def test_two_ranks_are_watched_under_ddp_and_fsdp():
    torch.multiprocessing.spawn(rank, nprocs=2)
    for number in (0, 1):
        found = json.loads(Path(f"{number}.json").read_text())
        for same, weights, backward in (found["ddp"], found["fsdp"]):
            assert same is True and 'weights of layer "body.0" (Linear)' in weights
            assert 'backward pass of layer "body.2" (Apply)' in backward
