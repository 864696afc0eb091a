import shutil
from pathlib import Path

import pytest
import yaml
from hydra import compose as plain_compose
from hydra import initialize_config_dir
from omegaconf import OmegaConf

from runner.config.amend import amend
from runner.config.compose import CONF
from runner.config.ignored import ignored_settings
from runner.errors import ConfigError
from tests.support.runs import TINY, record

GLOBAL = "# @package _global_\n"
PROJECT = """
defaults:
  - model: mine
  - override optimizer: adamw
  - extra: a
model: {width: 8}
optimizer: {lr: 0.5, amsgrad: true}
loader: {batch_size: 7, num_workers: 3}
trainer: {epochs: 2}
extra: {size: 1}
"""


@pytest.fixture
def project(write):
    write({"conf/runner.yaml": PROJECT, "conf/model/mine.yaml": "{_target_: mine.Net, width: 4, depth: 2}"})
    write({"conf/extra/a.yaml": "{name: a, size: 0}", "conf/extra/b.yaml": "{name: b, size: 5}"})


def built_in(option):
    return OmegaConf.to_container(OmegaConf.load(CONF / f"{option}.yaml"))


def test_runner_yaml_is_laid_over_the_defaults_and_under_overrides(project, compose):
    spec = compose("trainer.epochs=9")
    assert spec.config["model"] == {"_target_": "mine.Net", "width": 8, "depth": 2}
    assert spec.config["optimizer"] == built_in("optimizer/adamw") | {
        "lr": 0.5,
        "amsgrad": True,
        "no_decay": False,
        "closure": False,
    }
    assert spec.config["extra"] == {"name": "a", "size": 1}
    assert (spec.settings.trainer.epochs, spec.settings.log.period, spec.choices["model"]) == (9, 20, "mine")


def test_an_option_of_the_command_line_drops_the_projects_keys_for_its_group(project, compose):
    config = compose("optimizer=sgd", "extra=b", "loader=in_memory").config
    assert config["optimizer"] == built_in("optimizer/sgd") | {"no_decay": False, "closure": False}
    assert config["extra"] == {"name": "b", "size": 5}
    assert (config["model"]["width"], config["loader"]["batch_size"]) == (8, 7)


def test_an_experiment_of_the_command_line_wins_with_its_options(project, compose, write):
    write({"conf/experiment/e.yaml": GLOBAL + "defaults: [{override /model: cnn}]\ntrainer: {epochs: 5}"})
    config = compose("experiment=e").config
    assert (config["model"], config["trainer"]["epochs"], config["optimizer"]["lr"]) == (built_in("model/cnn"), 5, 0.5)


def test_the_project_wins_over_an_experiment_that_it_chose(compose, write):
    write({"conf/runner.yaml": "defaults: [{experiment: table}, {optimizer: adam}]\ntrainer: {epochs: 2}"})
    spec = compose("data=digits")
    assert (spec.choices["task"], spec.choices["optimizer"], spec.settings.trainer.epochs) == ("regression", "adam", 2)
    assert spec.config["model"]["hidden"] == [64, 64]
    assert compose("data=digits", "model=cnn").config["model"] == built_in("model/cnn")


@pytest.mark.parametrize("entry", ["debug: smoke", "override debug: smoke"])
def test_debug_wins_over_the_project(compose, write, entry):
    write({"conf/runner.yaml": f"defaults: [{entry}]\nloader: {{num_workers: 3}}"})
    for overrides, mode, workers in (([], "smoke", 0), (["debug=anomaly"], "anomaly", 0), (["debug=null"], None, 3)):
        settings = compose(*overrides).settings
        assert (settings.debug.mode, settings.loader.num_workers) == (mode, workers)


def test_a_target_written_in_the_project_gets_nothing_of_the_default_option(compose, write):
    write({"conf/runner.yaml": "model: {_target_: mine.Net}\ndata: {train: {_target_: mine.Set}}"})
    config = compose().config
    assert (config["model"], config["data"]["train"]) == ({"_target_": "mine.Net"}, {"_target_": "mine.Set"})
    assert config["data"]["val"] is None
    assert compose("model=cnn").config["model"] == built_in("model/cnn")


def test_a_copy_of_the_built_in_config_is_a_project_that_changes_nothing(compose, write):
    expected = [compose().config, compose("debug=smoke", "optimizer=adam").config]
    write({"conf/runner.yaml": (CONF / "config.yaml").read_text()})
    assert [compose().config, compose("debug=smoke", "optimizer=adam").config] == expected


def test_the_project_may_set_hydras_own_keys(compose, write):
    write({"conf/runner.yaml": "defaults: [override hydra/launcher: basic]\nhydra: {searchpath: ['file://more']}"})
    write({"more/model/far.yaml": "_target_: far.Net"})
    spec = compose("model=far")
    assert spec.config["model"] == {"_target_": "far.Net"}
    assert spec.hydra["runtime"]["choices"]["hydra/launcher"] == "basic"


def test_the_projects_options_win_over_built_in_ones_also_on_resume(project, compose, write, monkeypatch):
    write({"conf/optimizer/sgd.yaml": "{_target_: torch.optim.SGD, lr: 7}", "elsewhere/x": ""})
    spec, before = compose("optimizer=sgd"), compose()
    assert spec.config["optimizer"]["lr"] == 7
    assert list(ignored_settings(spec, [])) == ["extra"]
    monkeypatch.chdir("elsewhere")
    assert amend(before, ["optimizer=sgd"]).config["optimizer"] == spec.config["optimizer"]


def test_every_command_sees_the_project(cli, write):
    write({"conf/runner.yaml": "optimizer: {lr: 0.125}\nlog: {window: 77}"})
    assert "window: 77" in cli("--cfg", "job").out
    assert "window: 77" in cli("--help").out
    assert max(cli("plan", "--json", *TINY, "lr_policy=constant").json()["lr"]) == 0.125
    cli("-m", *TINY, "seed=1", "trainer.epochs=1", "hydra.sweep.dir=sweep")
    assert record("sweep/0")["config"]["log"]["window"] == 77


@pytest.mark.parametrize(
    ("text", "words"), [("- a", "holds a list"), ("a: [", "runner.yaml"), ("defaults: [model: mpl]", '"mlp"')]
)
def test_a_fault_in_runner_yaml_is_named(compose, write, text, words):
    write({"conf/runner.yaml": text})
    with pytest.raises(ConfigError, match=words):
        compose()


@pytest.mark.parametrize(("folder", "others"), [("conf", {}), ("own", {}), ("conf", {"conf/runner.yaml": ""})])
def test_a_config_yaml_that_is_not_read_gets_a_warning(compose, write, cli, folder, others):
    write({f"{folder}/config.yaml": "seed: 5"} | others)
    spec, file = compose(), str(Path(folder, "config.yaml").absolute())
    assert spec.settings.seed == 0
    assert "conf/runner.yaml" in ignored_settings(spec, [])[file]
    assert f"{file} is ignored" in cli("--cfg", "job", "--config-dir", folder).err
    spec = compose(path=folder)
    assert (spec.settings.seed, ignored_settings(spec, [])) == (5, {})


def test_a_config_path_is_laid_over_the_project(project, compose, write):
    write({"other/small.yaml": "defaults: [optimizer: sgd]\ntrainer: {epochs: 1}"})
    config = compose(path="other", name="small").config
    assert (config["trainer"]["epochs"], config["model"]["width"]) == (1, 8)
    assert config["optimizer"] == built_in("optimizer/sgd") | {"no_decay": False, "closure": False}


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_whole_config_gives_what_hydra_alone_makes_of_it(compose, is_flat):
    shutil.copytree(CONF, "copy", ignore=shutil.ignore_patterns("debug"))
    config = compose("model=cnn").config if is_flat else yaml.safe_load((CONF / "config.yaml").read_text())
    del config["debug"], config["data"]["test"], config["trainer"]["val_batches"], config["trainer"]["profile"]
    if not is_flat:
        config["defaults"].remove({"debug": None})
    Path("copy/config.yaml").write_text(yaml.safe_dump(config))
    with initialize_config_dir(str(Path("copy").absolute()), version_base="1.3"):
        expected = OmegaConf.to_container(plain_compose("config"), resolve=True)
    assert compose(path="copy").config == expected
    settings = compose("debug=smoke", "trainer.val_batches=4", path="copy").settings
    assert (settings.debug.mode, settings.trainer.val_batches) == ("smoke", 4)
