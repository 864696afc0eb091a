"""Models that make a NaN, and two ranks that watch them."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributed, nn

from runner import Output
from runner.engine.debug.anomaly import watch_for_nan
from runner.errors import RunError
from runner.parallel.wrappers import Replicated, Sharded
from runner.tasks.task_module import TaskModule


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """`inside` is a layer's code, and `between` the model's own."""

    def __init__(self, inside=torch.tanh, between=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), Apply(inside), nn.Dropout(0.1))
        self.head, self.between = nn.Linear(4, 2), between

    def forward(self, inputs):
        return {"scores": [self.head(self.between(self.body(inputs["x"])))]}


def task(model, batch):
    return Output({"fit": model(batch)["scores"][0].square().mean()}, {"undefined": torch.tensor(torch.nan)})


def batch():
    return {"x": torch.linspace(-1, 1, 24).view(6, 4)}


def root_of_zero(x):
    return (x - x.detach()).square().sqrt() + x


def trained(task_module, forward, steps=3):
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(task_module.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        forward(batch())[0].backward()
        optimizer.step()
    return torch.cat([getattr(p, "full_tensor", p.detach)().flatten() for p in task_module.parameters()]).tolist()


def rank(number):
    """Write down, for DDP and FSDP, whether watching changes the weights, and what it says of two faults."""
    distributed.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=number, world_size=2)
    found = {}
    for kind in ("ddp", "fsdp"):

        def wrapped(model, kind=kind):
            task_module = TaskModule(model, task)
            group = SimpleNamespace(device=torch.device("cpu"), size=2)
            return Replicated(task_module, False) if kind == "ddp" else Sharded(task_module, group)

        spoiled = Net()
        spoiled.body[0].weight.data[0, 0] = torch.nan  # in the shard of rank 0 alone
        (plain := wrapped(Net())).rewire()
        expected, found[kind] = trained(plain.task_module, plain.forward), []
        for parallel in map(wrapped, (Net(), spoiled, Net(root_of_zero))):
            try:
                with watch_for_nan(parallel.task_module, lambda: 7, backward=True):
                    parallel.rewire()
                    found[kind].append(trained(parallel.task_module, parallel.forward) == expected)
            except RunError as error:
                found[kind].append(str(error))
    Path(f"{number}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()
