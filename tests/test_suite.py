"""Every test runs in `make test` or in `make test-slow`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT

PYTEST = "-m pytest -n 2 --dist worksteal"
LIGHTNINGS_METHODS = ("test_step", "test_dataloader")


def test_pytest_collects_every_test_function():
    written = {
        (str(path.relative_to(ROOT)), node.name)
        for path in ROOT.glob("tests/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test_")
        if node.name not in LIGHTNINGS_METHODS
    }
    listing = subprocess.check_output([sys.executable, "-m", "pytest", "--collect-only", "-q"], cwd=ROOT, text=True)
    assert written == set(re.findall(r"^(tests/\S+\.py)::(?:\w+::)*(test_\w+)", listing, re.MULTILINE))


@pytest.mark.parametrize("failing", ["nothing", "--ignore", "--device"])
@pytest.mark.parametrize(("target", "marks"), [("test", "not slow"), ("test-slow", "slow")])
def test_the_targets_share_out_all_that_is_collected_and_fail_if_a_part_does(monkeypatch, target, marks, failing):
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    Path("python").write_text(f'#!/bin/sh\necho "$*"\ncase "$*" in *{failing}*) exit 1;; esac\n')
    Path("python").chmod(0o755)
    command = ["make", "--silent", "--old-file=.venv/test.stamp", f"BIN={Path.cwd()}", "ARGS=", target]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert [line for line in result.stdout.splitlines() if line.startswith("-m pytest")] == [
        f"{PYTEST} -m {marks} --ignore=tests/device",
        f"{PYTEST} -m {marks} --device=stand-in tests/device",
    ]
    assert (result.returncode == 0) == (failing == "nothing")
