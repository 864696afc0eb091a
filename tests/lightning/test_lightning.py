"""A LightningModule trains as it does under Lightning's own Trainer, which is the reference throughout."""

import json
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler, default_collate, random_split

import runner
from runner.errors import ConfigError, RunError
from tests.support.lightning_modules import SCHEDULES, Classifier, Points, points
from tests.support.runs import assert_close, assert_same_run, record, rows, weights

MODULES = "tests.support.lightning_modules"
QUIET = ["trainer.epochs=4", "trainer.threads=1", "trainer.device=cpu", "logger=none", "log.period=1", "log.window=1"]
FROM_CONFIG = ["~model", f"+model._target_={MODULES}.Classifier", f"data.module={{_target_:{MODULES}.Points}}", *QUIET]


class History(pl.loggers.Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)

    def log_hyperparams(self, *arguments, **options):
        pass


def made(kind=Classifier, *arguments):
    torch.manual_seed(0)
    return kind(*arguments)


def fitted(module, data=None, trainer=pl.Trainer, **options):
    """Train with Lightning, and return all that it logs."""
    off = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_epochs": 4, "logger": History(), "log_every_n_steps": 1, "num_sanity_val_steps": 0} | options
    with warnings.catch_warnings(action="ignore"):
        lightning = trainer(accelerator="cpu", **off, **options)
        lightning.fit(module, datamodule=data)
        if isinstance(module, Classifier) and isinstance(data, Points) and type(data) is Points:
            lightning.test(module, datamodule=data, verbose=False)
    return options["logger"] and options["logger"].values


def trained(module, *overrides, directory="run", **objects):
    objects = objects or {"data": Points()}
    return runner.train(*QUIET, *overrides, model=module, directory=directory, **objects)


def logged(directory, name):
    return [row[name] for row in rows(directory, name)]


def assert_logs_as_lightning(directory, expected, **more):
    names = {"val/loss": "val_loss", "val/top": "val_top", "test/mean": "test_mean", "train/lr": "lr"}
    names |= {name: name for name in ("train_loss_step", "train_loss_epoch", "train_acc", "val/acc", "val/f1")}
    names["val/f1_best"] = "val/f1_best"
    for ours, theirs in (names | more).items():
        assert logged(directory, ours) == pytest.approx(expected[theirs], abs=1e-5), ours


class Small(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def small(**methods):
    return made(type("Mine", (Small,), methods))


def assert_trains_as_in_lightning(make, make_data=Points, *overrides, **options):
    expected = fitted(reference := make(), make_data(), **options)
    trained(make(), *overrides, data=make_data())
    assert_close(weights("run"), reference.state_dict(), 1e-6)
    return expected


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_module_gives_the_weights_and_the_logged_values_of_trainer_fit(schedule, recwarn):
    expected = assert_trains_as_in_lightning(lambda: made(Classifier, schedule))
    assert_logs_as_lightning("run", expected, samples="samples")
    assert len(set(expected["lr"])) > 1 or schedule == "none"
    assert record("run")["monitor"] == {"metric": "val/loss", "mode": "min"}
    assert "Warning" not in Path("run/train.log").read_text()
    assert not [str(warning.message) for warning in recwarn if warning.category is UserWarning]


def test_the_older_package_name_works_too():
    import pytorch_lightning

    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def training_step(self, batch):
            self.log("size", float(len(batch[0])))
            return self.layer(batch[0]).square().mean()

        def configure_optimizers(self):
            return [torch.optim.Adam(self.parameters(), lr=0.1)]

    def data():
        return pytorch_lightning.LightningDataModule.from_datasets(points(12, 0), batch_size=12)

    assert_trains_as_in_lightning(lambda: made(Older), data, trainer=pytorch_lightning.Trainer, logger=False)
    assert logged("run", "size") == [12] * 4


def test_hooks_come_in_lightnings_order_with_its_counters():
    hooks = "fit_start train_start train_epoch_start train_batch_start before_zero_grad before_backward after_backward"
    hooks += " before_optimizer_step train_batch_end validation_start validation_epoch_start validation_batch_start"
    hooks += " validation_batch_end validation_epoch_end validation_end train_epoch_end"

    def watched(calls):
        def hook(name):
            def method(self, *arguments, **options):
                if not self.trainer.sanity_checking:
                    numbers = [argument for argument in arguments if isinstance(argument, int)]
                    calls.append((name, self.current_epoch, self.global_step, self.trainer.validating, numbers))

            return method

        methods = {f"on_{name}": hook(name) for name in hooks.split()}
        return small(**methods, validation_step=lambda self, batch: self.log("val_loss", 1.0))

    fitted(watched(expected := []), Points(), max_epochs=2, val_check_interval=5)
    trained(watched(found := []), "trainer.epochs=2")
    assert found == expected
    assert {call[0] for call in found} == set(hooks.split())


def test_modes_flags_and_gradients_that_a_module_sets_hold_as_in_lightning():
    class Tuned(Small):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 3))

        def on_fit_start(self):
            self.layer[0].requires_grad_(False)

        def on_train_epoch_end(self):
            self.layer[0].requires_grad_(self.current_epoch >= 1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 2, batch[1]

        def on_before_optimizer_step(self, optimizer):
            if (gradient := self.layer[2].weight.grad) is not None:
                gradient.clamp_(-0.05, 0.05)

        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else super().training_step(batch, batch_idx)

        def validation_step(self, batch):
            return {"loss": F.cross_entropy(self(batch[0]), batch[1])}

    assert_trains_as_in_lightning(lambda: made(Tuned), Points, "trainer.clip_grad_norm=0.5", gradient_clip_val=0.5)
    assert len(logged("run", "val/loss")) == 4


def test_a_scheduler_of_another_library_is_stepped_by_the_module():
    class ByEpoch:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch):
            self.optimizer.param_groups[0]["lr"] = 0.1 / (2 + epoch)

        state_dict, load_state_dict = dict, dict

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": ByEpoch(optimizer), "frequency": 2}}]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(self.current_epoch)

    methods = {"configure_optimizers": configure_optimizers, "lr_scheduler_step": lr_scheduler_step}
    fitted(reference := small(**methods), Points())
    settings, data = ["loader.batch_size=12", "loader.shuffle=false"], {"train": points(49, 0), "val": points(9, 1)}
    trained(small(**methods), *settings, "trainer.epochs=3", **data)
    result = runner.resume("run", "trainer.epochs=4", model=small(**methods), **data)
    assert_close(weights("run"), reference.state_dict(), 1e-6)
    assert result.metrics == pytest.approx({"val/loss": reference.training_step(data["val"][:], 0).item()})


def test_accumulation_gives_the_weights_and_means_of_whole_batches():
    expected = assert_trains_as_in_lightning(made, Points, "trainer.accumulate=3")
    assert_logs_as_lightning("run", expected, samples="samples")


class Failing:
    def __init__(self, step):
        self.step = step

    def after_step(self, run):
        if run.step == self.step:
            raise OSError("stop here")


@pytest.mark.parametrize(("schedule", "step"), [("one_cycle", 7), ("plateau", 13), ("cosine", 10)])
def test_a_run_resumes_exactly_from_any_step(schedule, step):
    def objects(step=None):
        return {"data": Points(shuffle=True), "callbacks": [Failing(step)]}

    trained(made(Classifier, schedule, 0.05, 0.3), directory="whole", **objects())
    with pytest.raises(RunError, match="stop here"):
        trained(made(Classifier, schedule, 0.05, 0.3), **objects(step))
    runner.resume("run", model=Classifier(schedule, 0.05, 0.3), **objects())
    assert_same_run("run", "whole")
    assert "Warning" not in Path("run/train.log").read_text()


def test_a_longer_run_stretches_a_schedule_that_reads_the_length():
    trained(made(), "trainer.epochs=2")
    runner.resume("run", "trainer.epochs=4", model=Classifier(), data=Points())
    assert logged("run", "train/lr")[10:] == pytest.approx(fitted(made(), Points())["lr"][10:])


def test_the_command_line_trains_plans_scores_predicts_and_exports_a_module(train, cli):
    expected = fitted(reference := made(), Points())
    run = train(base=FROM_CONFIG)
    assert_close(weights(run), reference.state_dict(), 1e-6)
    assert record(run)["config"]["loader"]["batch_size"] == 12
    assert cli("plan", *FROM_CONFIG, "--json").json()["lr"] == pytest.approx(logged(run, "lr"))
    result = runner.load(run)
    assert result.evaluate()["val/f1"] == pytest.approx(expected["val/f1"][-1])
    assert result.evaluate(split="test") == pytest.approx({"test/mean": expected["test_mean"][0]}, abs=1e-6)
    inputs = torch.ones(2, 4)
    found = [row["prediction"] for row in result.predict(inputs)]
    torch.testing.assert_close(torch.tensor(found), reference(inputs))
    assert isinstance(result.model, Classifier)
    cli("export", run, "-o", "out")
    assert_close(load_file("out/model.safetensors"), reference.state_dict(), 1e-6)
    assert json.loads(cli("find-lr", *FROM_CONFIG, "--json", "--steps", 25).out)["loss"]


@pytest.mark.preload("lightning.pytorch", "torchmetrics")
def test_two_ranks_give_the_weights_and_the_metrics_of_one_and_resume_exactly(spawn):
    expected = fitted(reference := made(Classifier, "plateau"), Points())
    options = [*FROM_CONFIG, "+model.schedule=plateau", "launcher.nproc=2", "checkpoint.keep_every=7"]
    spawn(*options, "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), reference.state_dict(), 1e-5)
    assert_logs_as_lightning("run", expected)
    assert logged("run", "samples") == [49 / 2] * 4  # Each rank has counted its own.
    spawn("branch", "run", "--step", "7", "hydra.run.dir=again").wait(0)
    assert Path("again/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    for name in ("train_acc", "train_loss_epoch", "samples"):
        assert logged("again", name)[-3:] == logged("run", name)[-3:]


@pytest.mark.parametrize(
    ("names", "overrides", "monitor"),
    [
        (["val/acc"], [], {"metric": "val/acc", "mode": "max"}),
        (["val_acc", "valid_recon_loss"], [], {"metric": "val/recon_loss", "mode": "min"}),
        (["val_acc", "val_loss"], ["monitor.metric=val_acc"], {"metric": "val/acc", "mode": "max"}),
        (["agreement"], [], {"metric": "val/agreement", "mode": "max"}),
        ([], [], {"metric": "val/loss", "mode": "min"}),
    ],
)
def test_the_monitor_takes_a_loss_or_else_a_metric_whose_direction_is_known(names, overrides, monitor):
    def validation_step(self, batch):
        self.kappa.update(self(batch[0]), batch[1])
        self.log_dict({name: self.kappa if name == "agreement" else 0.5 for name in names})

    module = small(validation_step=validation_step)
    module.kappa = torchmetrics.CohenKappa("multiclass", num_classes=3)
    trained(module, "trainer.epochs=1", *overrides)
    assert record("run")["monitor"] == monitor


def test_a_module_gives_its_own_loaders_with_their_samplers_and_collate_functions():
    class WithData(Small):
        def prepare_data(self):
            self.seen = []

        def setup(self, stage):
            self.parts = random_split(points(40, 0), [30, 10])

        def train_dataloader(self):
            sampler = WeightedRandomSampler([1] * 5 + [0] * 25, 20)
            return DataLoader(self.parts[0], 8, sampler=sampler, drop_last=True, collate_fn=lambda s: ("train", s))

        def val_dataloader(self):
            some = DataLoader(self.parts[1], 4, sampler=SubsetRandomSampler([1, 2, 3]))
            return [DataLoader(self.parts[1], 4), some]

        def training_step(self, batch, batch_idx):
            assert batch[0] == "train"
            self.seen.append(inputs := default_collate(batch[1])[0])
            return self(inputs).square().mean()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", float(len(batch[1]) * 10**dataloader_idx), reduce_fx="sum")

    result = runner.train(*QUIET, model=(module := made(WithData)), directory="run")
    assert result.metrics == {"val/0/loss": 10, "val/1/loss": 30}
    assert record("run")["steps_per_epoch"] == 2
    runner.train(*QUIET, model=(again := made(WithData)), directory="again", callbacks=[kept := Keeping()])
    assert [len(inputs) for inputs in kept.seen] == [8] * 8
    assert torch.cat(kept.seen).unique(dim=0).tolist() == again.parts[0][list(range(5))][0].unique(dim=0).tolist()
    assert module.parts[0].indices == again.parts[0].indices


class Keeping:
    def at_end(self, run):
        self.seen = list(run.model.seen)


def test_what_the_config_chooses_takes_the_place_of_the_modules():
    trained(made(), "lr_policy=constant", "loader.batch_size=25", "data.val=null", directory="policy")
    assert logged("policy", "train/lr") == pytest.approx([0.07] * 8)
    assert (record("policy")["steps_per_epoch"], record("policy")["monitor"]) == (2, None)

    def plain_sgd(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)

    fitted(reference := small(configure_optimizers=plain_sgd), Points())
    trained(small(), "optimizer=sgd", "optimizer.lr=0.02", "lr_policy=constant")
    assert_close(weights("run"), reference.state_dict(), 1e-6)


def test_another_task_gets_one_warning_and_keeps_its_task_on_resume():
    trained(made(), "task=classification", "trainer.epochs=1")
    warned = [line for line in Path("run/train.log").read_text().splitlines() if "never" in line or "not call" in line]
    assert len(warned) == 1 and "task=lightning" in warned[0]
    runner.resume("run", "trainer.epochs=2", model=Classifier(), data=Points())
    assert len(logged("run", "val/accuracy")) == 2


def _two_optimizers(self):
    return [torch.optim.SGD([parameter], lr=0.1) for parameter in self.parameters()]


def _no_monitor(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
    return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)]


_PROFILES = {"validation_step": lambda self, batch: None, "on_validation_end": lambda self: self.trainer.profiler}


@pytest.mark.parametrize(
    ("methods", "overrides", "words"),
    [
        ({"automatic_optimization": False}, [], "manual optimization"),
        ({"configure_optimizers": _two_optimizers}, [], "returns 2 optimizers"),
        ({"configure_optimizers": _no_monitor}, [], 'needs a "monitor"'),
        ({"optimizer_step": lambda self: None}, [], r"Mine.optimizer_step would never be called(.|\n)*task.ignore"),
        ({"training_step": lambda self, dataloader_iter: None}, [], "takes dataloader_iter"),
        (_PROFILES, [], "self.trainer.profiler is a part of Lightning's Trainer"),
        ({}, ["optimizer.lr=0.1"], "the module has its own"),
        ({}, ["lr_multiplier=layerwise"], "Choose a policy too"),
        ({}, ["trainer.accumulate=auto"], "count it twice"),
        ({}, ["trainer.slices=2"], "trainer.slices"),
        ({}, ["data=mnist"], "both give the training set"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(methods, overrides, words):
    with pytest.raises(ConfigError, match=words):
        trained(small(**methods), *overrides)


def test_a_module_may_go_without_a_hook_log_pictures_and_stop_the_run():
    def on_train_epoch_end(self):
        self.logger.experiment.add_image("weights", self.layer.weight.detach(), self.global_step, dataformats="HW")
        self.logger.log_metrics({"points": len(self.trainer.datamodule.train_set)})
        self.trainer.should_stop = self.current_epoch == 1

    module = small(on_save_checkpoint=lambda self, checkpoint: 1 / 0, on_train_epoch_end=on_train_epoch_end)
    trained(module, "task=lightning", "task.ignore=[on_save_checkpoint]", "logger=tensorboard")
    assert (record("run")["step"], logged("run", "points")) == (10, [49, 49])
    assert module._trainer is None
