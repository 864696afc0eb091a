import json
import os
import pty
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from runner import SmoothedValue
from runner.cli import main
from runner.stats.smoothing import clock_time
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import PARTS, TINY, callback, record, rows


def test_smoothed_value_matches_numpy_in_bounded_memory():
    series, values = SmoothedValue(4), np.random.default_rng(0).random(50)
    for count, value in enumerate(values, 1):
        series.add(value)
        window = values[:count][-4:]
        assert [series.median, series.mean, series.global_mean] == pytest.approx(
            [np.median(window), window.mean(), values[:count].mean()]
        )
    assert len(series.state_dict()["values"]) == 4


def test_eta_has_no_days():
    assert [clock_time(s) for s in (0, 61.9, 100 * 3600)] == ["0:00:00", "0:01:01", "100:00:00"]


def test_json_stats_are_window_medians_of_a_plain_loop(train):
    run = train(*PLAIN, "log.period=4", "log.window=6")
    lines = [line for line in (run / "train.log").read_text().splitlines() if line.startswith("json_stats: ")]
    logged, losses = [json.loads(line.partition(" ")[2]) for line in lines], plain_loop()[1]
    assert logged == rows(run, "loss") and all(line in train.result.out for line in lines)
    assert " ".join(logged[0]) == "accuracy eta grad_norm iter loss loss_max lr mb_qsize mem run_seconds time"
    expected = {step: np.median(losses[: step + 1][-6:]) for step in (0, 4, 8, 12, 14)}
    assert {row["iter"]: row["loss"] for row in logged} == pytest.approx(expected, abs=1e-5)
    assert [row["iter"] for row in rows(run, "val/loss")] == [4, 9, 14]


def test_loss_is_the_total_of_the_named_losses(train):
    run = train("~task", f"+task._target_={PARTS}.two_losses", "log.window=1", "trainer.val_every_steps=7")
    assert all(row["loss"] == pytest.approx(row["fit"] + row["size"]) for row in rows(run, "loss"))
    assert [row["iter"] for row in rows(run, "val/fit")] == [6, 13, 14]
    assert record(run)["monitor"] == {"metric": "val/loss", "mode": "min"}


def test_tensorboard_has_each_step_once_after_a_resume(train, cli):
    trip = callback("Trip", at=11, action="raise")
    run = train(
        "logger=tensorboard", "lr_multiplier=backbone", "log.period=1", "checkpoint.every_steps=6", trip, code=1
    )
    cli("resume", run)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for tag, scale in (("lr/default", 1), ("lr/backbone", 0.1)):
        assert [point.value for point in board.Scalars(tag)] == pytest.approx(
            [scale * r["lr"] for r in rows(run, "lr")]
        )
    assert board.Graph().node and board.Images("inputs/0") and min(p.value for p in board.Scalars("grad_norm")) > 0
    events = [e for path in sorted((run / "tensorboard").iterdir()) for e in LegacyEventFileLoader(str(path)).Load()]
    assert [e.step for e in events for value in e.summary.value if value.tag == "loss"] == list(range(15))
    assert (run / "train.log").read_text().count("json_stats") == 15


def test_the_logged_gradient_norm_is_a_plain_loops(train):
    norms = []
    plain_loop(after=lambda model: norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm()))
    board = EventAccumulator(str(train(*PLAIN, "logger=tensorboard", "log.period=1") / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("grad_norm")] == pytest.approx(torch.stack(norms).tolist(), rel=1e-4)


def test_a_terminal_gets_a_bar_and_a_table(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert main([*TINY, "hydra.run.dir=run"]) == 0
        os.set_blocking(reader, False)
        screen = os.read(reader, 2**16).decode()
    os.close(reader)
    assert "15/15" in screen and "after 15 steps" in screen and "json_stats" not in screen
    assert "json_stats" in Path("run/train.log").read_text()


def test_a_failing_tracker_does_not_stop_training(train):
    run = train(f"logger._target_={PARTS}.BrokenLogger")
    assert record(run)["status"] == "finished" and train.result.err.count("The logger failed") == 1
    assert "ConnectionError('the service is away')" in train.result.err and "in scalars" in train.result.err


def test_mlflow_continues_one_run_across_a_resume(train, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    uri = f"sqlite:///{Path('store.db').absolute()}"
    run = train("logger=mlflow", f"logger.tracking_uri={uri}", "log.period=2", callback("Trip", at=7), code=143)
    cli("resume", run)
    client = mlflow.MlflowClient(uri)
    (entry,) = client.search_runs([client.get_experiment_by_name("runner").experiment_id])
    history = sorted((m.step, m.value) for m in client.get_metric_history(entry.info.run_id, "loss"))
    assert history == [(row["iter"], row["loss"]) for row in rows(run, "loss")]
    assert (entry.info.status, entry.data.params["optimizer.lr"]) == ("FINISHED", "0.1")


def test_wandb_offline_gets_the_metrics(train, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, os.getcwd())
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    import wandb

    run = train("logger=wandb", "logger.mode=offline")
    wandb.teardown()
    (stored,) = run.glob("wandb/offline-run-*/*.wandb")
    assert "logger failed" not in train.result.err
    assert repr(record(run)["metrics"]["val/loss"]).encode() in stored.read_bytes()
