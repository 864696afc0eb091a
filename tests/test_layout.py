import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.utils import get_object

from runner.store.moved import MODULES, NAMES, current_path
from tests.support.runs import ROOT, assert_close, record, weights


def test_imports_point_down():
    linter = Path(sys.executable).with_name("lint-imports")
    result = subprocess.run([linter, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_fronts_and_readers_of_directories_import_no_torch():
    modules = "runner, runner.cli.train, runner.cli.compare, runner.cli.resume, runner.cli.multirun, runner.report.page"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("old", sorted({*MODULES, *NAMES}))
def test_moved_names_are_found_at_their_old_paths(old):
    module, found = importlib.import_module(f"runner.{old}"), {}
    exec(f"from runner.{old} import *", found)
    for name in {*NAMES.get(old, ()), *found} - {"__builtins__"}:
        assert getattr(module, name) is get_object(current_path(f"runner.{old}.{name}"))
    assert not hasattr(module, "never_there")


def test_only_config_imports_hydras_internals():
    users = [path for path in (ROOT / "runner").rglob("*.py") if "hydra._internal" in path.read_text()]
    assert users and all(path.is_relative_to(ROOT / "runner/config") for path in users)


def test_only_the_public_face_is_outside_a_folder():
    assert {path.stem for path in (ROOT / "runner").glob("*.py")} == {"__init__", "__main__", "errors", "protocols"}


def test_an_old_target_means_what_its_new_path_does(train):
    old = train("data=digits", "model=mlp", "trainer.max_steps=2", "data.train._target_=runner.data.digits.Digits")
    assert record(old)["config"]["data"]["train"]["_target_"] == "runner.data.images.digits.Digits"


def test_superseded_functions_still_build_and_load(train):
    from runner.build.experiment import build_experiment
    from runner.build.preflight import check_components
    from runner.launch.inference import loaded

    run = train()
    check_components(record(run)["config"])
    experiment = build_experiment(record(run)["config"])
    assert (experiment.clock.total_steps, len(experiment.val)) == (15, 21)
    with loaded(str(run), [], False, True) as (subject, _):
        assert_close(subject.model.state_dict(), weights(run), 0)


@pytest.mark.slow
def test_the_released_surface_has_no_break():
    from tests.support.runs import shared

    result = subprocess.run([sys.executable, shared("release/surface.py")], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_released_loop_and_step_still_train(train):
    from runner.build.experiment import build_experiment
    from runner.build.probe import make_monitor
    from runner.build.trainer import build_parallel, build_trainer, place
    from runner.distributed import Group
    from runner.engine.control import Control
    from runner.run_dir import RunDir

    from runner.engine.step import TrainStep
    from runner.stats.reporter import Reporter, Tracker

    run, group = train(), Group()
    experiment = build_experiment(record(run)["config"])
    monitor = make_monitor(subject=experiment, policy=experiment.policy, probe=place(subject=experiment, group=group))
    parallel = build_parallel(experiment, group)
    trainer = build_trainer(experiment, parallel, monitor, group, RunDir(train("trainer.max_steps=1")))
    trainer.train_step = TrainStep(parallel, trainer.run.optimizer, group, seed=0)
    assert trainer.train(Reporter(None, Tracker()), Control(group, lambda: 0, None)) == 0
    trainer.close()
    assert parallel.unit.model is experiment.model
    assert_close(trainer.final_weights(), weights(run), 0)
