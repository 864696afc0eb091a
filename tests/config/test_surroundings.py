import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
from hydra import compose as plain_compose
from hydra import initialize_config_dir, version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from runner.config.checks import check_arguments
from runner.config.composition.hydra_state import hydra_state
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.stats.console import logging_to_console
from tests.support.runs import ROOT, TINY, record

WITNESS = ["model._target_=tests.config.witness.model", "trainer.epochs=1"]
ANNOUNCE = "+hydra.callbacks.a._target_=tests.config.witness.Announce"
CHDIR = "hydra.job.chdir=true"


def seen(directory, rank=""):
    return json.loads(Path(directory, f"seen{rank}.json").read_text())


def test_each_job_of_a_grid_sees_its_own_hydra_config(spawn):
    sweep = spawn("-m", *TINY, *WITNESS, ANNOUNCE, CHDIR, "seed=4,5", "hydra.sweep.dir=sweep")
    sweep.wait(0)
    for number in (0, 1):
        job = str(Path(f"sweep/{number}").absolute())
        assert [seen(job)[key] for key in ("dir", "cwd", "num", "home")] == [job, job, number, os.getcwd()]
        assert f"ended in {job}" in sweep.output


def test_each_trial_of_a_search_sees_its_own_hydra_config(spawn):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.01,0.1)"]
    spawn("-m", *TINY, *WITNESS, *search, "+note=${hydra:runtime.output_dir}", "hydra.sweep.dir=sweep").wait(0)
    for number in (0, 1):
        job = str(Path(f"sweep/{number}").absolute())
        assert (seen(job)["dir"], seen(job)["num"], record(job)["config"]["note"]) == (job, number, job)
        assert f"optimizer.lr={record(job)['config']['optimizer']['lr']}" in seen(job)["overrides"]


def test_spawned_ranks_see_the_hydra_config(train):
    run = train(*WITNESS, ANNOUNCE, CHDIR, "launcher.nproc=2")
    assert {seen(run, rank)[key] for rank in (0, 1) for key in ("dir", "cwd")} == {str(run)}
    assert f"ended in {run}" in train.result.out


def test_a_moved_run_resumes_and_is_scored_in_its_new_directory(train, cli):
    moved = train(*WITNESS, CHDIR, "hydra.output_subdir=null").rename(Path("moved").absolute())
    for command in (["resume", "moved", "trainer.epochs=2"], ["eval", "moved"]):
        (moved / "seen.json").unlink()
        cli(*command)
        assert (seen(moved)["dir"], seen(moved)["cwd"], seen(moved)["home"]) == (str(moved), str(moved), os.getcwd())


@pytest.mark.parametrize("has_file", [True, False])
def test_a_format_1_run_has_a_hydra_config_and_stays_where_it_began(has_file):
    run = Path(shutil.copytree(ROOT / "tests/stored/format_1/run", "old")).absolute()
    file = run / ".hydra/hydra.yaml"
    file.write_text(file.read_text().replace("chdir: null", "chdir: true"))
    if not has_file:
        file.unlink()
    with RunSpec.from_record(str(run), record(run)).surroundings():
        hydra = HydraConfig.get()
        assert (hydra.runtime.output_dir, hydra.run.dir, hydra.job.name) == (str(run), str(run), "runner")
        assert Path.cwd() != run


def test_the_callers_hydra_is_left_as_it_was(compose, write):
    write({"app/config.yaml": "x: 1"})
    with hydra_state(), initialize_config_dir(str(Path("app").absolute()), version_base="1.2", job_name="app"):
        HydraConfig.instance().set_config(plain_compose("config", return_hydra_config=True))
        main, config = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
        with compose().surroundings():
            assert HydraConfig.get().job.name == "runner"
        assert GlobalHydra.instance().hydra is main and HydraConfig.instance().cfg is config
        assert str(version.getbase()) == "1.2"
        assert plain_compose("config", return_hydra_config=True).hydra.job.name == "app"


def test_runners_own_paths_keep_their_meaning_under_chdir(train, cli, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("t.csv").write_text("a,y\n" + "".join(f"{n % 7},{n % 7 * 2}\n" for n in range(40)))
    table = ["experiment=table", "data.path=t.csv", "data.target=y", "trainer.epochs=1", "logger=none"]
    run = train(CHDIR, f"init_from={train(base=table).name}", base=table)
    cli("resume", run.name, "trainer.epochs=2")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    cli("resume", run.name, "trainer.epochs=3")
    assert "val/" in cli("eval", run.name).out


def test_mlflows_store_stays_in_the_working_directory_under_chdir(compose, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    home = os.getcwd()
    with compose(CHDIR, "logger=mlflow").surroundings():
        assert os.environ["MLFLOW_TRACKING_URI"] == f"sqlite:///{home}/mlflow.db"
    assert "MLFLOW_TRACKING_URI" not in os.environ
    for uri, expected in (("sqlite:///a.db", f"sqlite:///{home}/a.db"), ("postgresql://db/a", "postgresql://db/a")):
        assert (
            compose(CHDIR, "logger=mlflow", f"logger.tracking_uri={uri}").config["logger"]["tracking_uri"] == expected
        )


def test_a_plan_and_a_refused_run_leave_nothing_under_chdir(cli):
    cli("plan", *TINY, CHDIR)
    cli(*TINY, CHDIR, "monitor.metric=val/nothing", code=2)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("setting", "shown"),
    [("false", []), ("true", ["mine.deep", "other"]), ("mine", ["mine.deep"]), ("[other,x]", ["other"])],
)
def test_verbose_shows_the_debug_lines_of_the_loggers_that_it_names(train, setting, shown):
    run = train(*WITNESS, f"hydra.verbose={setting}")
    for text in (train.result.out, (run / "train.log").read_text()):
        assert [name for name in ("mine.deep", "other") if f"detail of {name}" in text] == shown
    assert logging.getLogger("mine").level == logging.NOTSET


def test_logging_is_put_back_as_it_was(monkeypatch):
    root, handlers = logging.getLogger(), [logging.StreamHandler(), logging.NullHandler()]
    monkeypatch.setattr(root, "handlers", list(handlers))
    monkeypatch.setattr(logging.getLogger("timm"), "level", logging.DEBUG)
    level = root.level
    with logging_to_console():
        assert logging.getLogger("timm").level == logging.WARNING
    assert (root.handlers, root.level, logging.getLogger("timm").level) == (handlers, level, logging.DEBUG)


def test_the_whole_hydra_config_resolves(compose):
    with compose("hydra.job.name=seed${seed}").surroundings():
        assert OmegaConf.to_container(HydraConfig.get().job, resolve=True)["name"] == "seed0"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_that_only_type_checkers_can_resolve_is_no_error():
    def target(size: Unimported): ...  # noqa: F821

    with pytest.raises(ConfigError, match="size is missing"):
        check_arguments("model", target, {})
