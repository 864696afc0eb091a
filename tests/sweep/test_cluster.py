"""Signals under submitit and in the docs' batch script, with a mock `scontrol`. See also test_slurm.py."""

import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit
from hydra.core.utils import JobStatus
from submitit.core.submission import process_job
from submitit.core.utils import DelayedSubmission, JobPaths, pickle_load

import runner
from runner.cli import main
from runner.launch.signals import StopSignals
from runner.sweep.cluster import awaiting_all_jobs
from runner.sweep.launcher import Delegating
from tests.support.parts import Blobs, Net, Trip
from tests.support.processes import wait_for
from tests.support.runs import TINY, assert_same_run, callback, record
from tests.support.slurm import batch_script

PREEMPTED = "PreemptTime=2030-01-01T00:00:00"


@pytest.fixture
def program(monkeypatch):
    """Put a mock command on the PATH, which writes down how it was called."""
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")

    def make(name, then=""):
        calls = Path(f"{name}.calls").absolute()
        calls.write_text("")
        Path("bin", name).write_text(f'#!/bin/sh\necho "$@" >> {calls}\n{then}\n')
        Path("bin", name).chmod(0o755)
        return lambda: calls.read_text().splitlines()

    return make


@pytest.fixture
def handlers():
    before = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR1, signal.SIGUSR2)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def submitted(monkeypatch, handlers):
    """The files of a sweep's one job, which `process_job` runs in this process as SLURM's job 7."""
    paths = JobPaths("submitted", "7", 0)

    def keep(self, function, *columns):
        job = DelayedSubmission(function, *(column[0] for column in columns))
        job.set_timeout(5, 4)
        paths.folder.mkdir()
        job.dump(paths.submitted_pickle)
        return []

    monkeypatch.setattr(submitit.AutoExecutor, "map_array", keep)
    monkeypatch.setattr(Delegating, "check", lambda *_: None)  # It would start an interpreter.
    sweep = ["hydra/launcher=submitit_local", "hydra.sweep.dir=sweep", "hydra.job.chdir=false"]
    assert main(["-m", *TINY, callback("Trip", at=0), *sweep]) == 1
    for name, value in {"SUBMITIT_EXECUTOR": "slurm", "SUBMITIT_FOLDER": "", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    for name in ("utils.configure_log", "singleton.Singleton.set_state"):  # These would outlast the test.
        monkeypatch.setattr(f"hydra.core.{name}", lambda *_: None)
    return paths


def send(names):
    for name in names:
        signal.raise_signal(signal.Signals[name])


def test_a_stopped_job_saves_and_gives_no_result_until_it_has_finished(submitted, program, train, monkeypatch, caplog):
    whole, plan = train(), {}
    monkeypatch.setattr(Trip, "after_step", lambda _, run: send(plan.pop(run.step, [])))
    stops = [  # What arrives, submitit's notice, what scontrol does, the job's exit code, and whether it requeues.
        (["SIGTERM"], "USR2", f"echo JobState=COMPLETING {PREEMPTED}", 143, False),
        (["SIGTERM"], "USR2", "echo JobState=RUNNING PreemptTime=None", 143, False),
        (["SIGTERM"], "USR2", f"echo JobState=RUNNING {PREEMPTED}", 143, True),
        (["SIGUSR2"], "USR2", "", -1, True),
        (["SIGTERM", "SIGUSR2"], "USR2", "", -1, True),
        (["SIGUSR2", "SIGTERM"], "USR2", "exit 1", 140, True),
        (["SIGUSR1"], "USR1", "", -1, True),
    ]
    for step, (signals, notice, scontrol, code, requeues) in enumerate(stops, 1):
        plan[step], calls = signals, program("scontrol", scontrol)
        monkeypatch.setattr(submitit.JobEnvironment, "USR_SIG", notice)
        with pytest.raises(SystemExit) as stop:
            process_job(submitted.folder)
        assert stop.value.code == code and not submitted.result_pickle.exists()
        assert calls().count("requeue 7") == requeues
        assert (record("sweep/0")["status"], record("sweep/0")["step"]) == ("interrupted", step)

    plan[9], calls = ["SIGUSR1"], program("scontrol")  # One more than `max_num_timeout`.
    process_job(submitted.folder)
    assert not calls() and record("sweep/0")["step"] == 9
    Delegating(SimpleNamespace(launch=lambda *_, **__: [pickle_load(submitted.result_pickle)[1]]))._launch([], 3)
    assert "job 3: Job not requeued because: timed-out too many times" in caplog.text

    process_job(submitted.folder)
    assert pickle_load(submitted.result_pickle)[1].status is JobStatus.COMPLETED
    assert_same_run("sweep/0", whole)


def test_a_job_without_a_result_does_not_end_the_wait_for_the_others():
    with awaiting_all_jobs():
        executor = submitit.AutoExecutor("submitted", cluster="local")
        jobs = executor.map_array(exec, ["raise SystemExit(143)", "import time; time.sleep(1)"])
    assert [job.paths.result_pickle.exists() for job in jobs] == [False, True]


def test_ranks_and_workers_save_when_all_of_them_get_sigusr2(spawn):
    slow = [callback("Pace", seconds=0.05), "trainer.epochs=1000", "log.period=1"]
    command = spawn(*TINY, *slow, "launcher.nproc=2", "loader.num_workers=1", "hydra.run.dir=run")
    wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
    command.signal(signal.SIGUSR2, group=True)
    command.wait(128 + signal.SIGUSR2)
    assert record("run")["status"] == "interrupted" and list(Path("run/checkpoints").glob("*_iter_*.pt"))


def test_a_signal_before_the_run_has_its_handlers_is_not_lost():
    with StopSignals():
        send(["SIGTERM"])
        with StopSignals() as inner:
            assert inner.number == signal.SIGTERM


def test_a_script_keeps_its_own_handler_of_sigusr2(handlers):
    heard = []
    signal.signal(signal.SIGUSR2, lambda number, _: heard.append(number))
    options = {"model": Net(), "train": Blobs(8), "callbacks": [Trip(1, "SIGUSR2")], "directory": "run"}
    assert runner.train("trainer.epochs=2", "loader.batch_size=4", "logger=none", **options).status == "finished"
    assert heard == [signal.SIGUSR2]


@pytest.mark.parametrize(
    ("code", "shown", "requeued"),
    [
        (138, "", True),
        (75, "", True),
        (143, PREEMPTED, True),
        (143, "PreemptTime=None", False),
        (0, PREEMPTED, False),
        (1, "", False),
    ],
)
@pytest.mark.parametrize("begun", [False, True])
def test_the_batch_script_requeues_only_a_run_that_is_out_of_time_or_preempted(
    program, tmp_path, code, shown, requeued, begun
):
    scontrol, srun = program("scontrol", f"echo node0; echo {shown}"), program("srun", f"exit {code}")
    if begun:
        Path("runs/finetune").mkdir(parents=True)
        Path("runs/finetune/run.json").touch()
    job = {"HOME": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_NNODES": "2"}
    assert subprocess.run(["bash", "-c", batch_script()], env=os.environ | job).returncode == code
    assert ("requeue 7" in scontrol()) == requeued
    assert ("runner resume" in srun()[0]) == begun and "launcher.rdzv_endpoint=node0:29400" in srun()[0]
