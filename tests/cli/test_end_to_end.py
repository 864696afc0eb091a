import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from runner.config.compose import CONF
from tests.support.runs import ROOT, TINY, record


def test_the_headline_command_reaches_97_percent(cli):
    cli("optimizer=sgd", "lr_policy=warmup_cosine")
    (run,) = Path("outputs").glob("*/*")
    assert record(run)["metrics"]["val/accuracy"] >= 0.97


def test_the_wheel_trains_the_example_from_its_own_directory(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("installed")
    shutil.copytree(ROOT / "examples/own_model", "project")
    # Without `site`, the editable install of this checkout is out of sight.
    path = os.pathsep.join([str(tmp_path / "installed"), *site.getsitepackages()])
    command = [
        sys.executable,
        "-S",
        "-m",
        "runner",
        "--config-dir",
        "conf",
        "model=mine",
        "data=mine",
        "hydra.run.dir=run",
    ]
    subprocess.run(command, cwd="project", env=os.environ | {"PYTHONPATH": path}, check=True)
    assert record("project/run")["metrics"]["val/accuracy"] > 0.95
    assert "installed/runner/conf" in Path("project/run/.hydra/hydra.yaml").read_text()


@pytest.mark.slow
def test_the_hugging_face_example_fine_tunes(train, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/huggingface")
    Path("a.txt").write_text("A run resumes to the same bits. " * 20)
    example = [
        f"--config-dir={ROOT}/examples/huggingface/conf",
        "experiment=causal_lm",
        "data.path=a.txt",
        "data.context=8",
    ]
    run = train("+model.n_layer=1", "trainer.max_steps=2", "logger=none", "monitor.metric=val/loss", base=example)
    assert record(run)["metrics"]["val/perplexity"] > 1 and (run / "model.safetensors").exists()
    shutil.rmtree(run)


def test_plan_shows_the_run_and_writes_nothing(cli):
    text = cli("plan", *TINY, "freezer=backbone", "lr_multiplier=backbone", "--names").out
    for words in (
        "15 steps: 3 epochs of 5",
        "Trainable params: 27",
        "peak 0.09891 at step 1",
        "backbone  ·····",
        "0-14",
    ):
        assert words in text
    assert list(Path().iterdir()) == []


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/reference/options.md").read_text()
    assert [path for path in CONF.glob("*/*.yaml") if f"`{path.parent.name}={path.stem}`" not in manual] == []


def test_a_terminal_without_unicode_gets_a_plan_and_every_name():
    command = [sys.executable, "-m", "runner", "plan", "freezer=backbone", "lr_multiplier=rules"]
    Path("own/experiment").mkdir(parents=True)
    recipe = "# @package _global_\nlr_multiplier: {rules: {tête: {regex: head, ratio: 2}}}"
    Path("own/experiment/mine.yaml").write_text(recipe, encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, "--config-dir=own", "experiment=mine"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"####" in done.stdout and rb"t\xeate" in done.stdout and rb"\u" not in done.stdout
