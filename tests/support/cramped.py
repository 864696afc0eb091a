"""Parts that run out of memory, as they would on a small GPU."""

import torch
from torch.nn import functional as F

from runner import Output
from tests.support.parts import Net

CRAMPED = "model._target_=tests.support.cramped.Cramped"
now = {"step": 0}


class Clock:
    """A callback that tells the model the step."""

    def at_start(self, run):
        now["step"] = run.step

    after_step = at_start


class Cramped(Net):
    """From step `since`, on `rank` or on all, it holds `most` samples in training and `most_scored` in validation.

    It fails late, once buffers have moved and numbers are drawn. With `in_backward`, the head has its gradient by then.
    """

    def __init__(self, most=4, most_scored=None, since=0, rank=None, in_backward=False, **rest):
        super().__init__(**rest)
        self.most, self.most_scored, self.since, self.rank = most, most_scored or most, since, rank
        self.in_backward = in_backward

    def forward(self, images):
        features = self.backbone(images)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        most = self.most if self.training else self.most_scored
        if len(images) > most and now["step"] >= self.since and self.rank in (None, rank):
            if self.in_backward and features.requires_grad:
                features.register_hook(_fail)
            else:
                _fail()
        return self.head(features)


def _fail(*_):
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")


class Counting:
    """A task whose loss depends on all that it has seen, before the model may fail."""

    def __init__(self):
        self.seen = torch.zeros(())

    def __call__(self, model, batch):
        images, labels = batch
        if model.training:
            self.seen = self.seen.to(images.device) + len(labels)
        return Output({"loss": F.cross_entropy(model(images) / (1 + self.seen / 100), labels)})

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Greedy(torch.optim.SGD):
    def step(self, closure=None):
        _fail()


def gathering(model, batch, run):
    images, labels = batch
    return Output({"loss": F.cross_entropy(run.gather(model(images)), run.gather(labels))})
