import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from runner.moved import MOVED
from tests.support.runs import ROOT


def test_imports_point_down():
    linter = Path(sys.executable).with_name("lint-imports")
    result = subprocess.run([linter, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_fronts_and_readers_of_directories_import_no_torch():
    modules = "runner, runner.cli.train, runner.cli.compare, runner.cli.resume, runner.cli.multirun, runner.report.page"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("old", MOVED)
def test_moved_names_are_found_at_their_old_paths(old):
    module = importlib.import_module(old)
    for name, home in MOVED[old].items():
        path, _, renamed = home.partition(":")
        assert getattr(module, name) is getattr(importlib.import_module(path), renamed or name)
    assert not hasattr(module, "never_there")


def test_superseded_functions_still_build_and_load(train):
    from runner.launch.inference import loaded

    from runner.build.experiment import build_experiment
    from runner.build.preflight import check_components
    from tests.support.runs import assert_close, record, weights

    run = train()
    check_components(record(run)["config"])
    experiment = build_experiment(record(run)["config"])
    assert (experiment.clock.total_steps, len(experiment.val)) == (15, 21)
    with loaded(str(run), [], False, True) as (subject, _):
        assert_close(subject.model.state_dict(), weights(run), 0)


def test_the_released_surface_has_no_break():
    from tests.support.runs import shared

    result = subprocess.run([sys.executable, shared("release/surface.py")], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
