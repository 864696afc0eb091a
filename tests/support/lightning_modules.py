"""Modules and data modules as Lightning's users write them."""

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tests.support.parts import Net


def points(size, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 4, generator=generator)
    return TensorDataset(inputs, (inputs[:, :3] + torch.randn(size, 3, generator=generator)).argmax(1))


class Points(pl.LightningDataModule):
    """49 samples in batches of 12: five steps an epoch. The last has one sample, so a second rank gets none."""

    def __init__(self, batch_size=12, shuffle=False):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        if stage == "fit":
            self.train_set, self.val_set = points(49, 0), points(25, 1)
        else:
            self.test_set = points(17, 2)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return DataLoader(self.val_set, 8)

    def test_dataloader(self):
        return DataLoader(self.test_set, 8)


class Classifier(pl.LightningModule):
    """It has a loss, parameter groups, metrics and hooks of its own, and any of the `SCHEDULES`."""

    def __init__(self, schedule="one_cycle", lr=0.05, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(8, 3)
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
        scores = {"acc": torchmetrics.Accuracy("multiclass", num_classes=3)}
        scores["f1"] = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.val_scores = torchmetrics.MetricCollection(scores, prefix="val/")
        self.best_f1 = torchmetrics.MaxMetric()
        self.labels_seen, self.sharpness = [], 1.0

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def on_train_start(self):
        self.best_f1.reset()
        self.sharpness = 1.0

    def on_train_epoch_start(self):
        self.sharpness *= 1.25

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        logits = self(inputs) * self.sharpness
        penalty = 0.01 * (1 + self.current_epoch + batch_idx + 0.1 * self.global_step) * logits.square().mean()
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1) + penalty
        self.train_acc(logits, labels)
        self.labels_seen.append(labels)
        self.log("train_loss", loss, on_epoch=True)
        self.log("train_acc", self.train_acc, on_step=False, on_epoch=True)
        self.log("lr", self.optimizers().param_groups[1]["lr"] if self.trainer.optimizers else 0.0)
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log("samples", float(len(torch.cat(self.labels_seen))))
        self.labels_seen.clear()

    def validation_step(self, batch, batch_idx):
        inputs, labels = batch
        logits = self(inputs)
        self.val_scores.update(logits, labels)
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_top", logits.max(), reduce_fx="max")
        self.log_dict(self.val_scores)

    def on_validation_epoch_end(self):
        self.best_f1(self.val_scores.compute()["val/f1"])
        self.log("val/f1_best", self.best_f1.compute(), sync_dist=True)

    def test_step(self, batch):
        self.log("test_mean", self(batch[0]).mean())

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters(), "lr": self.hparams.lr / 5}, {"params": self.head.parameters()}]
        return SCHEDULES[self.hparams.schedule](self, torch.optim.AdamW(groups, self.hparams.lr, weight_decay=0.1))


def _one_cycle(module, optimizer):
    steps = module.trainer.estimated_stepping_batches
    scheduler = lr_scheduler.OneCycleLR(optimizer, [0.02, 0.07], total_steps=steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _warm_up_and_decay(module, optimizer):
    warm_up = lr_scheduler.LambdaLR(optimizer, [lambda tick: min(tick / 3, 1), lambda tick: tick / (tick + 1)])
    return [optimizer], [{"scheduler": warm_up, "interval": "step", "frequency": 2}]


def _plateau(module, optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5, min_lr=0.004)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


SCHEDULES = {
    "none": lambda module, optimizer: optimizer,
    "one_cycle": _one_cycle,
    "cosine": lambda module, optimizer: (
        [optimizer],
        [lr_scheduler.CosineAnnealingLR(optimizer, module.trainer.max_epochs, eta_min=0.005)],
    ),
    "warm_up": _warm_up_and_decay,
    "plateau": _plateau,
}


class LitNet(Net, pl.LightningModule):
    """The net of the other tests, with steps of its own."""

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1]) * (1 + 0.1 * self.current_epoch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
