import gc
import json
import os
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import torch

from runner.cli import main
from tests.support import stand_in
from tests.support.processes import Command, preload
from tests.support.runs import ROOT, TINY
from tests.support.spawning import child_without_fork


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="start workers, ranks and jobs as macOS does, with no fork")
    parser.addoption("--quick", action="store_true", help="only the first two tests of each file that start no command")
    parser.addoption("--device", help="the accelerator for tests/device: stand-in, or a real one such as cuda")


def pytest_configure(config):
    wanted, path = config.getoption("--device"), [ROOT]
    if wanted == "stand-in":
        if stand_in.FILE.exists():
            stand_in.load()
            path.append(stand_in.SITE)
            sys.path.append(str(stand_in.SITE))  # multiprocessing gives its children this, not PYTHONPATH.
    elif wanted and wanted != getattr(torch.accelerator.current_accelerator(check_available=True), "type", None):
        raise pytest.UsageError(f"--device: torch finds no {wanted} device here. --device=stand-in needs no hardware.")
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it would look for a newer release
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, path))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        by_file = {}
        for item in items:
            if "spawn" not in item.fixturenames:
                by_file.setdefault(item.path, {}).setdefault(item.originalname, item)  # its first parameters
        kept = [item for tests in by_file.values() for item in list(tests.values())[:2]]
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


def pytest_collection_finish(session):
    preload({name for item in session.items for mark in item.iter_markers("preload") for name in mark.args})
    gc.freeze()  # or each full collection would walk all that the tests import
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_fork(monkeypatch):
    monkeypatch.setattr("runner.loader.multi_epoch.START_METHOD", "spawn")
    monkeypatch.setattr("tests.support.processes._child", child_without_fork)


@pytest.fixture(autouse=True)
def start_method(request):
    if request.config.getoption("--spawn"):
        request.getfixturevalue("no_fork")


@dataclass
class Result:
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and check its exit code."""

    def run(*arguments, code=0):
        capsys.readouterr()
        found = main(list(map(str, arguments)))
        result = Result(*capsys.readouterr())
        assert found == code, result.out + result.err
        assert code != 2 or "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def train(cli):
    """Train the tiny config in this process, and return the run's directory."""
    numbers = count()

    def run(*overrides, code=0, base=TINY):
        directory = Path(f"run{next(numbers)}").absolute()
        run.result = cli(*base, *overrides, f"hydra.run.dir={directory}", code=code)
        return directory

    return run


@pytest.fixture
def spawn():
    """Start a command as a process, which does not outlive the test."""
    commands = []

    def start(*arguments, **options):
        commands.append(Command(*arguments, **options))
        return commands[-1]

    yield start
    for command in commands:
        command.end()
