"""Runs with a spike in their loss, from a bad sample or from a bad learning rate."""

import torch
from torch.nn import functional as F

from runner import Output
from tests.support.parts import Blobs


class Poisoned(Blobs):
    """Hard enough that the loss stays well above 0. The sample `at` is huge, with a wrong label, or else NaN."""

    def __init__(self, size, at=None, value=40.0, seed=0, noise=0.0):
        super().__init__(size, seed, noise)
        self.images = self.images + 2 * torch.randn(self.images.shape, generator=torch.Generator().manual_seed(9))
        if at is not None:
            self.images[at], self.labels[at] = float(value), 0

    def origin(self, index):
        return {"file": f"blob{index}.png"}


def jump(at, rate=30.0, steps=3, usual=0.01):
    return lambda step: rate if at <= step < at + steps else usual


def in_batch_negatives(model, batch):
    rows = model(batch[0])
    return Output({"loss": F.cross_entropy(rows @ model(batch[0].flip(-1)).T, torch.arange(len(rows)))})


class Norms:
    """What one forgot to log."""

    def after_step(self, run):
        run.log("head_norm", next(reversed(list(run.model.parameters()))).norm())

    def at_end(self, run):
        (run.directory / "ended").touch()


LINEAR = ["~model", "+model={_target_:runner.models.mlp.MLP,input_shape:[1,4,4],num_outputs:3,hidden:[16]}"]


def poisoned(size, at=None, value=40.0):
    node = f"{{_target_:{__name__}.Poisoned,size:{size},at:{'null' if at is None else at},value:{value}}}"
    steady = ["optimizer=sgd", "optimizer.lr=0.01", "lr_policy=constant", "trainer.epochs=1"]
    return [*LINEAR, "~data.train", f"+data.train={node}", *steady]


def jumping(at):
    return ["~lr_policy", f"+lr_policy={{_target_:{__name__}.jump,at:{at}}}"]
