"""Small configs, and reading what a run leaves."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from runner.store.losses import read_losses

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
PARTS = "tests.support.parts"
HOOKS = "tests.support.hooks"
# 50 samples in batches of 12: five steps an epoch, the last of two samples.
TINY = [
    f"--config-dir={Path(__file__).parent / 'conf'}",
    "model=net",
    "data=blobs",
    "loader.batch_size=12",
    "trainer.epochs=3",
    "trainer.threads=1",
    "trainer.device=cpu",
    "logger=none",
]
# All that a resume could get wrong.
EVERYTHING = [
    "+model.dropout=0.2",
    "+model.batch_norm=true",
    "data.noise=0.1",
    "data.augment.flip=true",
    "data.augment.shift=1",
    "trainer.accumulate=2",
    "ema.decay=0.9",
    "log.period=2",
    "freezer=dynamic",
    "+freezer.rules={early:{regex:backbone},late:{regex:backbone,frozen:false,step:6}}",
]


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative


def said(result):
    """All that a command printed."""
    return result.out + result.err


def callback(kind, name=None, **arguments):
    fields = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"callbacks.{name or kind.lower()}={{_target_:{PARTS}.{kind}{fields}}}"


def task(name, **arguments):
    return ["~task", f"+task._target_={HOOKS}.{name}", *(f"+task.{k}={v}" for k, v in arguments.items())]


def hook(kind, **arguments):
    return callback(kind, **arguments).replace(PARTS, HOOKS)


def record(directory):
    return json.loads(Path(directory, "run.json").read_text())


def rows(directory, key):
    lines = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
    return [row for row in lines if key in row]


def weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(found), dict(expected), atol=tolerance, rtol=0)


def assert_same_run(found, expected):
    """The same bits and losses, and the same rows but for time and memory."""

    def history(directory):
        volatile = ("time", "eta", "mem", "mb_qsize", "tokens_per_s", "samples_per_s", "mfu", "run_seconds")
        return [{k: v for k, v in row.items() if k not in volatile} for row in rows(directory, "iter")]

    def losses(directory):
        return repr(read_losses(Path(directory, "losses.bin")))  # NaN equals NaN here.

    assert record(found)["status"] == "finished"
    assert Path(found, "model.safetensors").read_bytes() == Path(expected, "model.safetensors").read_bytes()
    assert history(found) == history(expected)
    assert losses(found) == losses(expected)
