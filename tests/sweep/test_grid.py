import csv
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from runner.sweep.slots import divide
from tests.support.processes import alive, pids_of, wait_for
from tests.support.runs import TINY, assert_same_run, callback, record

SWEEP = ["--multirun", *TINY]


def statuses(sweep, count):
    return [record(f"{sweep}/{n}")["status"] if Path(f"{sweep}/{n}/run.json").exists() else None for n in range(count)]


def test_a_killed_sweep_resumes_to_the_bits_of_an_unbroken_one(spawn, monkeypatch):
    # Job 5 raises. The config is a copy, which is gone by the time of the resume.
    shutil.copytree(TINY[0].partition("=")[2], "conf")
    stops = ",".join("3" if job == 5 else str(100 + job) for job in range(12))
    grid = ["-m", "--config-dir=conf", *TINY[1:], "+model.dropout=0.2", "sweep.parallel=2", "checkpoint.every_steps=2"]
    grid += [callback("Census"), callback("Pace", seconds=0.02), callback("Trip", at=0, action="raise", always=True)]
    grid += [f"callbacks.trip.at={stops}", "seed=${callbacks.trip.at}"]
    whole = spawn(*grid, "hydra.sweep.dir=whole")
    whole.wait(1)
    killed = spawn(*grid, "hydra.sweep.dir=sweep")
    killed.until(lambda: list(Path("sweep").glob("7/checkpoints/model_*")))
    family = [process.pid for process in killed.family()]
    killed.signal(signal.SIGKILL)
    wait_for(lambda: not alive(family))
    finished = [n for n, status in enumerate(statuses("sweep", 12)) if status == "finished"]
    assert 4 <= len(finished) < 11
    shutil.rmtree("conf")
    shutil.move("sweep", "moved")
    resumed = spawn("resume", "moved")
    resumed.wait(1)
    assert "5: failed: ValueError: tripped on purpose" in resumed.output
    for job in set(range(12)) - {5}:
        assert_same_run(f"moved/{job}", f"whole/{job}")
    assert [len(pids_of(f"moved/{job}")) for job in (*finished, 5)] == [1] * len(finished) + [2]
    assert len({pid for job in range(12) for pid in pids_of(f"whole/{job}")}) == 12


def test_jobs_on_two_ranks_give_the_bits_of_a_run_alone_and_a_leaderboard(spawn):
    spawn(*SWEEP, "optimizer=sgd,adamw", "launcher.nproc=2", "hydra.sweep.dir=sweep").wait(0)
    spawn(*TINY, "optimizer=adamw", "launcher.nproc=2", "hydra.run.dir=alone").wait(0)
    assert_same_run("sweep/1", "alone")
    board = list(csv.DictReader(Path("sweep/leaderboard.csv").read_text().splitlines()))
    expected = {name: record(f"sweep/{n}")["metrics"]["val/accuracy"] for n, name in enumerate(("sgd", "adamw"))}
    assert {row["optimizer"]: float(row["mean"]) for row in board} == expected
    assert list(board[0]) == ["optimizer", "mean", "std", "n", "runs", "failed"]


@pytest.mark.parametrize(
    ("ranks", "killed"), [(1, "The job was killed by SIGKILL"), (2, "rank 1 was killed by SIGKILL")]
)
def test_each_kind_of_failure_is_recorded_while_the_rest_go_on(spawn, ranks, killed):
    trip = [callback("Trip", at=3, rank=ranks - 1), "callbacks.trip.action=SIGKILL,spoil,SIGCONT"]
    command = spawn(*SWEEP, *trip, f"launcher.nproc={ranks}", "hydra.sweep.dir=sweep")
    command.wait(1)
    assert statuses("sweep", 3) == ["failed", "diverged", "finished"]
    assert killed in record("sweep/0")["error"] and killed in command.output


def test_fail_fast_stops_at_a_model_that_raises(spawn):
    command = spawn(*SWEEP, "+model.fail=true,false", "sweep.fail_fast=true", "hydra.sweep.dir=sweep")
    command.wait(1)
    assert statuses("sweep", 2) == ["failed", None] and "out of order" in command.output
    spawn("resume", "sweep", "sweep.fail_fast=false").wait(1)
    assert statuses("sweep", 2) == ["failed", "finished"]


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ("loader.batch_size=4,-1", "loader.batch_size"),
        ("optimizer=sgd,sdg", '"sgd"'),
        ("optimizer.lr=0.1,-1", "optimizer.lr"),
        ("launcher.nproc=1,13", "13 ranks"),
        ("monitor.metric=val/loss,val/los", '"val/loss"'),
        ("freezer=backbone freezer.rules.backbone.regex=head,layer9", "layer9"),
    ],
)
def test_every_config_is_checked_before_the_first_job(spawn, grid, words):
    command = spawn(*SWEEP, *grid.split())
    command.wait(2)
    assert words in command.output and "Traceback" not in command.output and list(Path().iterdir()) == []


def test_ctrl_c_saves_every_running_job(spawn, cli):
    slow = ["trainer.epochs=999", callback("Census"), callback("Pace", seconds=0.02)]
    command = spawn(*SWEEP, *slow, "seed=0,1,2", "sweep.parallel=2", "hydra.sweep.dir=sweep")
    command.until(lambda: pids_of("sweep/0") and pids_of("sweep/1"))
    assert "still running" in cli("resume", "sweep", code=2).err
    command.signal(signal.SIGINT, group=True)
    command.wait(130)
    assert statuses("sweep", 3) == ["interrupted", "interrupted", None] and "runner resume" in command.output
    assert all(list(Path(f"sweep/{job}/checkpoints").glob("model_*")) for job in (0, 1))
    assert "comparable" in cli("resume", "sweep", "optimizer.lr=1", code=2).err
    assert "already holds" in cli(*SWEEP, "seed=0,1", "hydra.sweep.dir=sweep", code=2).err


def test_jobs_get_their_own_gpus_and_cores():
    assert [(s.cores, s.gpus) for s in divide(16, list("45679"), 2, "auto")] == [(8, ["4", "5"]), (8, ["6", "7"])]
    assert [s.gpus for s in divide(16, list("0123"), 1, 2)] == [["0", "1"], ["2", "3"]]
    assert [(s.cores, s.gpus) for s in divide(8, [], 1, "auto")] == [(8, None)]
    assert [s.gpus for s in divide(16, list("01"), 1, 4)] == [["0"], ["1"], ["0"], ["1"]]


def test_submitit_requeues_from_a_checkpoint(spawn, train):
    trip = callback("Trip", at=7, action="SIGUSR2")
    command = spawn(
        *SWEEP, "hydra/launcher=submitit_local", "+hydra.launcher.max_num_timeout=2", trip, "hydra.sweep.dir=sweep"
    )
    command.wait(0, timeout=240)
    assert "Resuming after 7 steps" in Path("sweep/0/train.log").read_text() and Path("sweep/leaderboard.csv").exists()
    assert_same_run("sweep/0", train())


@pytest.mark.slow
def test_jobs_that_start_together_all_log_to_a_new_mlflow_store(spawn, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    uri = f"sqlite:///{Path('store.db').absolute()}"
    grid = ["logger=mlflow", f"logger.tracking_uri={uri}", "trainer.epochs=1", "seed=0,1,2,3", "sweep.parallel=4"]
    spawn(*(word for word in SWEEP if word != "logger=none"), *grid, "hydra.sweep.dir=sweep").wait(0)
    with closing(sqlite3.connect("store.db")) as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)] * 4
