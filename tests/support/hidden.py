"""Ordinary ways to keep state outside a `state_dict`. Each kind's `draw` gives a number that depends on all before."""

import copy
import enum
import random
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from runner import Output
from tests.support.parts import Net

Pair = namedtuple("Pair", "value time")
Phase = enum.Enum("Phase", "WARM COLD")


@dataclass(slots=True)
class Meter:
    total: float = 0.0


def number(o, x):
    o.count = getattr(o, "count", 0) + 1
    return o.count / 20


def flag_and_text(o, x):
    o.phase, o.odd = "ab"[o.odd], not o.odd
    o.mood = Phase.COLD if o.mood is Phase.WARM and o.odd else Phase.WARM
    return o.odd + (o.phase == "a") / 3 + o.mood.value / 5


def new_tensor(o, x):
    o.last = x.mean() if o.last is None else (o.last + x.mean()) / 2
    return o.last


def tensor_in_place(o, x):
    o.total += x.mean().item()
    return o.alias.sum().item() / 9


def array(o, x):
    o.counts[int(o.counts.sum()) % 300] += np.float32(0.5)
    o.top = o.counts.argmin()
    return o.top / 9


def generators(o, x):
    drawn = o.numpy.random() + o.legacy.randn() + o.python.gauss(0, 1) + torch.rand((), generator=o.torch).item()
    o.late = o.late or np.random.Generator(np.random.Philox(int(x.abs().sum() * 100)))
    return drawn / 4 + o.late.random()


def containers(o, x):
    o.queue.append(Pair(x.mean(), len(o.history)))
    o.history.append(x.mean().item())
    o.seen.add(len(o.history) % 7)
    o.votes[len(o.history) % 3] += 1
    o.lists[len(o.history) % 2].append(1)
    return sum(p.value for p in o.queue) + o.same_history[0] + (len(o.seen) + o.votes[0] + len(o.lists[1])) / 20


def objects(o, x):
    o.meter.total += 0.1
    o.meters[len(o.meters) % 4].total += 0.1
    o.current = o.pool[int(o.meter.total * 10) % 2] if o.current.total > 0.15 else o.current
    o.current.total += 0.1
    return o.meter.total + sum(m.total for m in o.meters.values()) + o.pool[0].total


def shared_later(o, x):
    if len(o.episodes) < 2 or len(o.episode) == 4:
        o.episodes.append(episode := [])
        o.episode = episode
    o.episode.append(1)
    return len(o.episodes[-1]) / 4


def deleted(o, x):
    vars(o).pop("first", None) if o.ticks else None
    o.ticks += 1
    return float(hasattr(o, "first"))


KINDS = {
    number: dict,
    flag_and_text: lambda: {"odd": False, "mood": Phase.WARM},
    new_tensor: lambda: {"last": None},
    tensor_in_place: lambda: {"total": (total := torch.zeros(3)), "alias": total[:2]},
    array: lambda: {"counts": np.zeros(300, np.float32)},
    generators: lambda: {
        "numpy": np.random.default_rng(1),
        "legacy": np.random.RandomState(2),
        "python": random.Random(3),
        "torch": torch.Generator().manual_seed(4),
        "late": None,
    },
    containers: lambda: {
        "queue": deque(maxlen=3),
        "history": (history := []),
        "same_history": history,
        "seen": set(),
        "votes": Counter(),
        "lists": defaultdict(list),
    },
    objects: lambda: {
        "meter": Meter(),
        "meters": defaultdict(Meter),
        "current": (first := Meter()),
        "pool": [first, Meter()],
    },
    shared_later: lambda: {"episodes": [], "episode": None},
    deleted: lambda: {"first": 1, "ticks": 0},
}
NAMES = [kind.__name__ for kind in KINDS]


def begin(holder, kind):
    kinds = [each for each in KINDS if kind in ("all", each.__name__)]
    for each in kinds:
        for name, value in KINDS[each]().items():
            setattr(holder, name, value)
    holder.draw = lambda holder, x: 1 + sum(each(holder, x.detach()) for each in kinds) / (5 * len(kinds))


class Model(Net):
    def __init__(self, kind="all", **options):
        super().__init__(**options)
        begin(self, kind)
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, images):
        if self.training:
            self.scale = self.scale * 0.99
            images = images * self.draw(self, images)
        return super().forward(images * self.scale)


class Task:
    def __init__(self, kind="all"):
        begin(self, kind)

    def __call__(self, model, batch):
        return Output({"loss": F.cross_entropy(model(batch[0]) * self.draw(self, batch[0]), batch[1])})


class Callback:
    def __init__(self, kind="all"):
        begin(self, kind)

    @torch.no_grad()
    def after_step(self, run):
        run.log("drawn", self.draw(self, torch.tensor([run.step + run.group.rank / 2], device=run.group.device)))


def closure_task():
    steps, recent = 0, []

    def task(model, batch):
        nonlocal steps
        steps += 1
        recent.append(batch[0].mean().item())
        return Output({"loss": F.cross_entropy(model(batch[0]) * (1 + steps / 50 + sum(recent[-3:])), batch[1])})

    return task


class Teacher:
    """Makes its objects in `at_start`: a moving copy, an anchor that never changes, and a probe with an optimizer."""

    def at_start(self, run):
        self.model, self.file = run.model, open(run.directory / "notes", "a")  # noqa: SIM115
        self.anchor = {name: p.detach().clone() for name, p in run.model.named_parameters()}
        self.teacher, self.target = copy.deepcopy(run.model), copy.deepcopy(run.model)
        self.probe = nn.Linear(3, 1, device=run.group.device)
        self.optimizer = torch.optim.Adam(self.probe.parameters(), 0.1)
        self.steps, self.where = run.clock.total_steps, str(run.directory)

    def after_step(self, run):
        assert (self.steps, self.where) == (run.clock.total_steps, str(run.directory))
        self.optimizer.zero_grad()
        (loss := self.probe(run.model.head.bias.detach()).square().sum()).backward()
        self.optimizer.step()
        if run.step % 4 == 0:
            self.target = copy.deepcopy(run.model)
        for (name, p), mean, old in zip(
            self.model.named_parameters(), self.teacher.parameters(), self.target.parameters(), strict=True
        ):
            mean.data.lerp_(p.data, 0.3)
            p.data.lerp_((mean.data + old.data + self.anchor[name]) / 3, 0.1 + loss.item() / 100)
        self.model.backbone[-1].p = run.step / 100  # a setting of torch's own layer


class Lstm(nn.Module):
    """Carries its hidden state from batch to batch, in training and in validation."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.state = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 3), {}

    def forward(self, images):
        outputs, state = self.lstm(images[:, 0], self.state.get((self.training, len(images))))
        self.state[self.training, len(images)] = tuple(part.detach() for part in state)
        return self.head(outputs[:, -1])


class Reinforce:
    """Each pass goes on with the episode that the one before left."""

    def __init__(self):
        import gymnasium

        self.env, self.observation, self.episodes = gymnasium.make("CartPole-v1"), None, 0

    def __call__(self, model, samples, run):
        if self.observation is None:
            self.observation, _ = self.env.reset(seed=run.group.rank)
        terms = []
        for _ in range(samples):
            choice = torch.distributions.Categorical(logits=model(torch.tensor(self.observation)))
            action = choice.sample()
            self.observation, _, fell, timed_out, _ = self.env.step(int(action))
            terms.append(choice.log_prob(action) * abs(float(self.observation[2])))
            if fell or timed_out:
                self.observation, self.episodes = self.env.reset()[0], self.episodes + 1
        return Output({"loss": torch.stack(terms).mean()}, {"episodes": self.episodes})


def overrides(kind="all"):
    model = [f"model._target_={__name__}.Model", f"+model.kind={kind}"]
    task = ["~task", f"+task={{_target_:{__name__}.Task,kind:{kind}}}"]
    return [*model, *task, f"callbacks.own={{_target_:{__name__}.Callback,kind:{kind}}}"]
