import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from runner.checkpoint.init_from import initialise
from runner.errors import ConfigError
from tests.checkpoint.test_weights import STILL
from tests.support.parts import Blobs, Net
from tests.support.runs import assert_close, shared, weights


def loaded(path, model=None, **rules):
    model = model or Net()
    initialise(model, str(path), {name: {"regex": a, "replacement": b} for name, (a, b) in rules.items()})
    return model.state_dict()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["arguments", "namespace", "omegaconf"])
def test_lightnings_checkpoints_load_with_their_hyper_parameters(kind):
    import lightning
    from omegaconf import OmegaConf

    class Module(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters(*([] if kind == "arguments" else [options]))
            self.net = Net(batch_norm=True)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    values = {"root": Path("data"), "lr": np.float32(0.1), "mean": np.ones(3), "act": nn.GELU(), "loss": nn.MSELoss}
    module = Module(
        {
            "arguments": values | {"more": lightning.fabric.utilities.AttributeDict(a=1)},
            "namespace": argparse.Namespace(**values),
            "omegaconf": OmegaConf.create({"sizes": [1, 2], "optim": {"lr": 0.1}}),
        }[kind]
    )
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(Blobs(6), 6))
    path = trainer.checkpoint_callback.best_model_path
    assert torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert_close(loaded(path, Net(batch_norm=True)), module.net.state_dict(), 0)


def test_timms_checkpoints_load_with_their_arguments():
    from timm.utils import CheckpointSaver, ModelEmaV3

    model, arguments = Net(), argparse.Namespace(model="net", lr=0.1)
    saver = CheckpointSaver(
        model, torch.optim.SGD(model.parameters()), arguments, ModelEmaV3(Net()), checkpoint_dir="."
    )
    saver.save_checkpoint(0, metric=1.0)
    allowed = torch.serialization.get_safe_globals()
    assert_close(loaded("last.pth.tar"), model.state_dict(), 0)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def touch():
    Path("ran").touch()


class Touches:
    def __reduce__(self):
        return touch, ()


def test_objects_beside_the_weights_are_never_run():
    state = Net().state_dict()
    torch.save({"state_dict": state, "hyper_parameters": Touches()}, "file.pt")
    assert_close(loaded("file.pt"), state, 0)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("fault", "arguments", "words"),
    [
        ("lightning-prefix", "model.hidden=[8] init_from=last.ckpt", "loaded 4 of the model's 4"),
        ("timm-args", "model.hidden=[8] init_from=last.pth.tar", "loaded 4 of the model's 4"),
        ("old-weight-norm", "--config-dir=conf model=wn init_from=old.pt", "loaded 3 of the model's 3"),
    ],
)
def test_the_reported_files_load_whole(train, fault, arguments, words):
    shutil.copytree(shared(f"faults/init-from-{fault}"), "copy", copy_function=shutil.copyfile)
    with pytest.MonkeyPatch.context() as patch:
        Path("copy").chmod(0o755)
        patch.chdir("copy")
        train("trainer.max_steps=1", "logger=none", base=arguments.split())
    assert words in train.result.out and "unused" not in train.result.out


@pytest.mark.filterwarnings("ignore")
def test_old_weight_norm_loads_behind_a_prefix_and_under_a_new_head():
    old = nn.Sequential(*(nn.utils.weight_norm(nn.Linear(4, n)) for n in (4, 9)))
    new = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(4, n)) for n in (4, 2)))
    torch.save(old.state_dict(prefix="model.net."), "old.pt")
    assert [name[0] for name in initialise(new, "old.pt")] == ["1"] * 3
    torch.testing.assert_close(new[0](torch.eye(4)), old[0](torch.eye(4)))


def test_a_hook_may_change_a_shape_and_sees_the_files_version():
    def widen(layer, given, prefix, metadata, *_):
        given["bias"] = given["bias"].repeat(2) * metadata["version"]

    old, new = nn.Sequential(nn.Linear(1, 2)).state_dict(), nn.Linear(1, 4)
    old._metadata["0"]["version"] = 3
    torch.save(old, "old.pt")
    new.register_load_state_dict_pre_hook(widen)
    assert torch.equal(loaded("old.pt", new)["bias"], old["0.bias"].repeat(2) * 3)


def test_rules_rename_and_drop_in_their_order(train):
    state = Net().state_dict()
    torch.save({n.replace("backbone", "enc"): v for n, v in state.items()} | {"old.1.bias": torch.ones(8)}, "a.pt")
    rules = (
        r"""+init_rename={a:{regex:'^old',replacement:null},b:{regex:'^(enc|old)\.(\d)',replacement:'backbone.\2'}}"""
    )
    assert_close(weights(train(*STILL, "init_from=a.pt", rules)), state, 0)
    run = train(*STILL, "init_from=a.pt", '+init_rename.a={regex:"^enc",replacement:backbone}')
    assert_close(weights(run), state, 0)
    train(*STILL, rules)
    assert "init_rename is ignored" in train.result.out + train.result.err


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (("^x", ""), "matches none"),
        (("(", ""), "not a valid"),
        (("head", r"\1"), "a.replacement"),
        ((".+", "x"), "both"),
    ],
)
def test_a_bad_rule_is_refused(rule, words):
    torch.save(Net().state_dict(), "a.pt")
    with pytest.raises(ConfigError, match=words):
        loaded("a.pt", a=rule)


@pytest.mark.parametrize(("frozen", "warns"), [("backbone", True), ("head", False)])
def test_frozen_parameters_without_weights_are_named(train, frozen, warns):
    torch.save(Net().head.state_dict(prefix="head."), "head.pt")
    train(*STILL, "init_from=head.pt", "freezer=dynamic", f"+freezer.rules={{a:{{regex:{frozen}}}}}")
    assert ("2 frozen parameters got no weights" in train.result.out + train.result.err) == warns
