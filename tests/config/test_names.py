from pathlib import Path

import pytest

from runner.config.amend import amend, changes
from runner.config.ignored import ignored_settings
from runner.config.names import NAMES, OWN, builtin_value, with_defaults
from runner.config.resume import resume_spec
from runner.config.spec import RunSpec
from runner.config.tree import select
from runner.errors import ConfigError
from runner.store.run_dir import read_record
from runner.sweep.directory import freeze, thaw
from tests.support.runs import ROOT

GLOBAL = "# @package _global_\n"
NODE = {"_target_": "mine.Set", "split": "test"}
TYPED_NODE = "data.test={_target_:mine.Set,split:test}"


def released(**keys):
    record = read_record(ROOT / "tests/stored/format_1/run/run.json")
    return record | {"config": record["config"] | keys}


def test_the_table_has_the_defaults_of_conf(compose):
    config = compose().config
    assert {key: select(config, key) for key in NAMES} == {key: name.default for key, name in NAMES.items()}
    assert OWN not in config


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_our_form_is_taken_with_or_without_a_plus(compose, plus):
    spec = compose(f"{plus}trainer.val_batches=3", plus + TYPED_NODE, f"{plus}debug=smoke")
    assert (spec.settings.trainer.val_batches, spec.settings.debug.mode) == (3, "smoke")
    assert builtin_value(spec.config, "data.test") == NODE
    assert OWN not in spec.config and ignored_settings(spec, spec.overrides) == {}


def test_our_form_is_taken_from_a_file_and_through_an_interpolation(compose, write):
    write({"own/experiment/e.yaml": GLOBAL + "n: 4\ntrainer: {val_batches: '${n}'}\ndata: {test: '${data.val}'}"})
    spec = compose("experiment=e")
    assert spec.settings.trainer.val_batches == 4
    assert builtin_value(spec.config, "data.test") == spec.config["data"]["val"]


@pytest.mark.parametrize(
    ("recipe", "overrides", "key", "value"),
    [
        ("", "+debug=true", "debug", True),
        ("", "++debug=1", "debug", 1),
        ("", "+debug=verbose", "debug", "verbose"),
        ("", "+debug.level=2", "debug", {"level": 2}),
        ("", "+data.test=foo.csv", "data.test", "foo.csv"),
        ("", "+trainer.val_batches=0.5", "trainer.val_batches", 0.5),
        ("debug: false", "debug=true", "debug", True),
        ("debug: [a, b]", "", "debug", ["a", "b"]),
        ("data: {test: null}", "data.test=foo.csv", "data.test", "foo.csv"),
        ("data: {test: {path: a}}", "data.test.path=b", "data.test", {"path": "b"}),
        ("x: ${debug}", "+debug=smoke", "debug", "smoke"),
        ("x: ${data.test.split}", "+" + TYPED_NODE, "data.test", NODE),
        ("trainer: {val_batches: 7, log: '${.val_batches}'}", "", "trainer.val_batches", 7),
        ("", "+trainer.val_batches=7 +x=[${trainer.val_batches}]", "trainer.val_batches", 7),
    ],
)
def test_a_name_that_the_user_had_stays_theirs_and_inert(compose, write, recipe, overrides, key, value):
    write({"own/experiment/e.yaml": GLOBAL + recipe})
    spec = compose("experiment=e", *overrides.split())
    assert select(spec.config, key) == value
    assert spec.config[OWN] == [key]
    assert builtin_value(spec.config, key) == NAMES[key].default
    assert (spec.settings.debug.mode, spec.settings.trainer.val_batches) == (None, None)
    assert (key in ignored_settings(spec, spec.overrides)) == ("$" not in recipe + overrides)


def test_a_name_that_may_be_absent_stays_absent(compose):
    assert compose("+x=${oc.select:debug,off}").config["x"] == "off"


def test_our_options_leave_the_users_name_alone(compose):
    spec = compose("+trainer.val_batches=0.5", "debug=smoke")
    assert (spec.config["trainer"]["val_batches"], spec.settings.debug.mode) == (0.5, "smoke")


@pytest.mark.parametrize("override", ["+debug=default", "+debug=smoke", "experiment=e"])
def test_a_debug_folder_of_ones_own_works_as_it_did(compose, write, override):
    write({"own/debug/default.yaml": "level: 2", "own/debug/smoke.yaml": "level: 2"})
    write({"own/experiment/e.yaml": GLOBAL + "defaults: [{/debug: default}]"})
    spec = compose(override)
    assert (spec.config["debug"], spec.settings.debug.mode) == ({"level": 2}, None)
    assert spec.config["loader"]["num_workers"] == "auto"


def test_a_global_debug_option_of_ones_own_works_beside_ours(compose, write):
    write({"own/debug/default.yaml": GLOBAL + "trainer: {epochs: 1}"})
    settings = compose("+debug=default").settings
    assert (settings.trainer.epochs, settings.debug.mode) == (1, None)
    assert compose("debug=anomaly").settings.debug.mode == "anomaly"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.val_batches=0", "1 or more"),
        ("data.test=foo.csv", "_target_"),
        ("debug=true", "anomaly, overfit, smoke"),
        ("debug=smok", '"smoke"'),
        ("debug.mode=x", "debug.mode"),
        ("model=3", "must be a string"),
    ],
)
def test_a_bad_value_of_ours_is_refused(compose, override, words):
    with pytest.raises(ConfigError, match=words):
        compose(override)


def test_debug_wins_over_an_experiment_and_loses_to_overrides(compose, write):
    write({"own/experiment/e.yaml": GLOBAL + "trainer: {compile: true, max_steps: 9}\nloader: {num_workers: 4}"})
    write({"own/experiment/d.yaml": GLOBAL + "defaults: [{override /debug: smoke}]"})
    settings = compose("debug=overfit", "experiment=e", "trainer.val_batches=5").settings
    trainer = settings.trainer
    assert (trainer.compile, trainer.max_steps, trainer.val_batches, settings.loader.num_workers) == (False, 200, 5, 0)
    assert compose("experiment=d").settings.debug.mode == "smoke"
    assert compose("experiment=d", "debug=null").settings.debug.mode is None


def test_every_name_of_a_format_1_run_or_plan_is_the_users():
    record = released(debug={"mode": "smoke"})
    record["config"]["trainer"]["val_batches"] = 2
    planned = thaw(record | {"hydra_files": {}}, Path("job"))
    for spec in (RunSpec.from_record("run", record), planned, thaw(freeze(planned), Path("job"))):
        assert (spec.settings.debug.mode, spec.settings.trainer.val_batches) == (None, None)
        assert amend(spec, ["trainer.val_batches=3"]).settings.trainer.val_batches is None


def test_a_format_1_run_takes_new_keys_and_lacking_them_is_no_change():
    stored = RunSpec.from_record("run", released())
    assert changes(stored, amend(stored, ["trainer.val_batches=3"])) == {"trainer.val_batches": (None, 3)}
    assert builtin_value(amend(stored, [TYPED_NODE]).config, "data.test") == NODE
    assert changes(stored, amend(stored, ["trainer.val_batches=null", "debug.mode=null"])) == {}
    assert amend(stored, ["+data.test=foo.csv"]).config[OWN] == ["data.test"]


@pytest.mark.parametrize("override", ["debug=overfit", "+debug=overfit", "debug.mode=overfit", "debug=null", "~debug"])
def test_debug_cannot_change_on_resume(compose, override):
    record = compose("debug=smoke").new_record()
    assert resume_spec("run", record, ["debug=smoke"]).settings.debug.mode == "smoke"
    with pytest.raises(ConfigError, match="debug cannot change"):
        resume_spec("run", record, [override])


def test_configs_that_differ_by_lacking_a_default_compare_as_equal(compose):
    new, old = compose().config, compose("~debug", "+x=1").config
    del old["x"], old["debug"], old["data"]["test"], old["trainer"]["val_batches"]
    assert with_defaults(old, as_if_new=True) == with_defaults(new) == new
