"""Optimizers with the interfaces of published ones, and callbacks that have a say in the update."""

from collections import defaultdict
from importlib import import_module

import torch
from torch.nn import functional as F

from runner import Output
from tests.support.parts import Net, blobs

HERE = __name__


def by_config(kind, **arguments):
    fields = "".join(f",{key}:{value}" for key, value in arguments.items())
    return ["~optimizer", f"+optimizer={{_target_:{HERE}.{kind}{fields}}}"]


def calling(kind, **arguments):
    fields = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"callbacks.{kind.lower()}={{_target_:{HERE}.{kind}{fields}}}"


SGD = "{_target_:torch.optim.SGD,_partial_:true}"
WITH_SAM = by_config("SAM", base_optimizer=SGD, lr=0.1, momentum=0.9, rho=0.2, closure="true")


def keep_compiler(monkeypatch):
    """`TracingOnly` replaces both of these for the rest of the process."""
    inductor = import_module("torch._inductor")
    monkeypatch.setattr(torch, "compile", torch.compile)
    monkeypatch.setattr(inductor, "compile", inductor.compile)
    torch.compiler.reset()


def two_groups(model):
    head = {"params": model.head.parameters()}
    body = {"params": model.backbone.parameters(), "lr": 0.025, "momentum": 0.5, "weight_decay": 0.0}
    return torch.optim.SGD([head, body], lr=0.1, momentum=0.9, weight_decay=0.01)


def head_only(model):
    return torch.optim.SGD(model.head.parameters(), lr=0.1, momentum=0.9)


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization: it climbs by `rho`, and updates with the gradient from there."""

    def __init__(self, params, base_optimizer, rho=0.05, **kwargs):
        super().__init__(params, {"rho": rho, **kwargs})
        self.base_optimizer = base_optimizer(self.param_groups, **kwargs)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM needs a closure"
        moved = [(p, group["rho"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p, _ in moved]).norm()
        for p, rho in moved:
            self.state[p]["old_p"] = p.data.clone()
            p.add_(p.grad * (rho / (norm + 1e-12)))
        self.zero_grad()
        torch.enable_grad()(closure)()
        for p, _ in moved:
            p.data = self.state[p]["old_p"]
        self.base_optimizer.step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


def sam(model):
    return SAM(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9, rho=0.2)


def plain_sam(steps=15):
    torch.manual_seed(0)
    model = Net()
    optimizer, batches = sam(model), list(zip(*(tensor.split(12) for tensor in blobs(50)), strict=True))
    losses = []
    for step in range(steps):

        def closure(batch=batches[step % 5]):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            return loss

        losses.append(closure().item())
        optimizer.step(closure)
        optimizer.zero_grad()
    return model, losses


class Lookahead(torch.optim.Optimizer):
    """As in its paper's code: the state dict is the inner optimizer's, and so lacks the slow weights."""

    def __init__(self, params, lr, k=4):
        self.optimizer, self.k = torch.optim.Adam(params, lr=lr), k
        self.defaults, self.state = self.optimizer.defaults, defaultdict(dict)

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure=None):
        self.optimizer.step()
        self.state["steps"] = self.state.get("steps", 0) + 1
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            slow = self.state[p].setdefault("slow", p.clone())
            if self.state["steps"] % self.k == 0:
                p.copy_(slow.lerp_(p, 0.5))


class Counting(torch.optim.Optimizer):
    """Like MADGRAD, it keeps its step count in `state` under a name. It has whole numbers for each parameter too."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["k"] = self.state.get("k", torch.zeros(1, dtype=torch.long)) + 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                rises = self.state[p].setdefault("rises", torch.zeros_like(p, dtype=torch.long))
                rises += p.grad > 0
                p.sub_(p.grad * (1 + (rises & 1)), alpha=group["lr"] / self.state["k"].item() ** 0.5)


class Slowing(torch.optim.SGD):
    """It counts its steps in an attribute."""

    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for p in (p for group in self.param_groups for p in group["params"]):
            p.grad /= self.steps
        super().step()


class Signs:
    """Gradient surgery, which replaces each gradient by one in another memory layout."""

    def before_update(self, run):
        for p in (p for p in run.model.parameters() if p.grad is not None):
            p.grad = (0.1 * p.grad.sign()).t().contiguous().t()


class Noise:
    def before_update(self, run):
        for p in (p for p in run.model.parameters() if p.grad is not None):
            p.grad.add_(torch.randn_like(p.grad), alpha=0.01)


class Agreeing:
    """Fails unless all ranks have the same weights."""

    def after_step(self, run):
        flat = torch.cat([p.detach().flatten() for p in run.model.parameters()])
        assert all(torch.equal(flat, other) for other in run.group.gather(flat)), "the ranks have drifted apart"


class Decaying:
    """It compounds, from `at_start` on, which a resume calls again."""

    def __init__(self, first=100):
        self.first = first

    def at_start(self, run):
        run.optimizer.param_groups[0]["weight_decay"] *= self.first

    def after_step(self, run):
        run.optimizer.param_groups[0]["weight_decay"] *= 1.1


class Unfreezing:
    """The backbone trains in steps 3 to 5, and from step 10 on."""

    def at_start(self, run):
        run.model.backbone.requires_grad_(False)

    def after_step(self, run):
        if run.step in (3, 6, 10):
            run.model.backbone.requires_grad_(run.step != 6)


def unfreezing_task(model, batch, run):
    if run.step == 3:
        model.requires_grad_(True)
    return Output({"loss": F.cross_entropy(model(batch[0]), batch[1])})


class Adding:
    """After `at` updates the backbone gets a group. With 0, `at_start` adds it in every process."""

    def __init__(self, at=3):
        self.at = at

    def at_start(self, run):
        if not self.at:
            self.add(run.model, run.optimizer)

    def after_step(self, run):
        if run.step == self.at:
            self.add(run.model, run.optimizer)

    @staticmethod
    def add(model, optimizer):
        optimizer.add_param_group({"params": model.backbone.parameters(), "lr": 0.05, "momentum": 0.5})


class Quietening:
    def after_step(self, run):
        if run.step == 6:
            run.model.backbone.eval()


class Sampling:
    """It draws from the average in train mode, which moves batch norm's statistics, and then in eval mode."""

    @torch.no_grad()
    def after_step(self, run):
        with run.averaged():
            if run.group.leader:
                torch.save(run.model.state_dict(), run.directory / "seen.pt")
            run.model(torch.randn(5, 1, 4, 4, device=run.group.device))
            run.model.eval()
