"""Each key is declared once, and the list of keys has them all."""

import json
import subprocess
import sys

from omegaconf import OmegaConf

from runner.config.options import CONF, is_newer
from runner.config.reference import Entry, list_keys
from runner.config.tree import flatten, under
from runner.store.run_dir import FORMAT
from tests.config.write_defaults import files
from tests.support.runs import ROOT

FIRST_OPTIONS = {
    "data": "cifar10 coco csv digits fashion_mnist image_folder mnist text voc",
    "experiment": "bccd fashion_mnist fashion_mnist_best finetune table text",
    "freezer": "backbone dynamic none siamfcpp",
    "launcher": "torchrun",
    "loader": "default in_memory multi_epoch",
    "logger": "mlflow none tensorboard wandb",
    "lr_multiplier": "backbone none rules siamfcpp",
    "lr_policy": "constant exponential linear multistep phases plateau siamfcpp step steps_with_lrs warmup_cosine",
    "model": "cnn faster_rcnn gpt mlp timm torchvision",
    "optimizer": "adam adamw rmsprop sgd",
    "task": "classification detection language_model regression",
}


def test_every_key_has_a_sentence_of_help_a_type_and_a_format():
    entries = list_keys()
    assert [entry for entry in entries if not entry.help.endswith(".")] == []
    assert [entry for entry in entries if entry.type == "null"] == []  # A default of null needs a type in brackets.
    assert [entry for entry in entries if not 1 <= entry.since <= FORMAT] == []


def test_the_list_has_every_key_of_every_option_with_its_default():
    listed = {(entry.option, entry.key): entry.default for entry in list_keys()}
    for file in CONF.glob("*/*.yaml"):
        group, is_global = file.parent.name, file.read_text().startswith("# @package")
        assert (f"{group}={file.stem}",) * 2 in listed
        if group not in ("experiment", "debug", "launcher"):
            written = flatten(OmegaConf.to_container(OmegaConf.load(file)), "" if is_global else group)
            assert {key: listed[f"{group}={file.stem}", key] for key in written} == written


def test_an_entry_has_what_its_declaration_says():
    found = {(entry.option, entry.key): entry for entry in list_keys()}
    steps = "The length of the warm-up in steps."
    assert found["lr_policy=wsd", "lr_policy.warmup_steps"] == Entry(
        "lr_policy.warmup_steps", "a whole number, or null", None, 2, steps, "lr_policy=wsd"
    )
    slices = found[None, "trainer.slices"]
    assert (slices.type, slices.default, slices.since) == ("a whole number of 1 or more, or null", None, 3)


def test_conf_has_the_declared_defaults():
    for path, text in files():
        assert path.read_text() == text, "Run `python -m tests.config.write_defaults`."


def test_the_plain_keys_of_format_1_are_those_that_a_run_of_it_has():
    stored = flatten(json.loads((ROOT / "tests/stored/format_1/run/run.json").read_text())["config"])
    for entry in (entry for entry in list_keys() if entry.option is None):
        assert any(under(key, entry.key) for key in stored) == (entry.since == 1), entry.key


def test_only_the_first_releases_options_win_over_a_users():
    options = {f"{file.parent.name}/{file.stem}" for file in CONF.glob("*/*.yaml")}
    first = {f"{group}/{name}" for group, names in FIRST_OPTIONS.items() for name in names.split()}
    assert {option for option in options if not is_newer(option)} == first


def test_listing_the_keys_imports_no_torch():
    script = "import sys; from runner.config.reference import list_keys; list_keys(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
