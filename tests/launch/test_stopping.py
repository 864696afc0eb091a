import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import kills
from tests.support.processes import alive, pids_of, wait_for
from tests.support.runs import EVERYTHING, TINY, assert_same_run, callback, record

SLOW = [*TINY, "trainer.epochs=8", callback("Census"), callback("Pace", seconds=0.03), "hydra.run.dir=run"]


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments_changes_no_bit(spawn, ranks):
    config = kills.config(ranks, epochs=12)
    spawn(*config, "hydra.run.dir=whole").wait(0)
    assert kills.run_with_kills(config, "run", ranks, random.Random(ranks), most=3) >= 1
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("number", "ranks", "group"),
    [(signal.SIGINT, 1, True), (signal.SIGTERM, 2, True), (signal.SIGUSR1, 2, False), (signal.SIGINT, 2, True)],
)
def test_a_signal_saves_on_all_ranks_and_prints_how_to_resume(spawn, number, ranks, group):
    command = spawn(*SLOW, "trainer.epochs=999", "loader.num_workers=1", f"launcher.nproc={ranks}")
    command.until(lambda: "json_stats" in command.output)
    family = [process.pid for process in command.family()]
    command.signal(number, group)
    command.wait(128 + number)
    step = record("run")["step"]
    assert record("run")["status"] == "interrupted" and Path(f"run/checkpoints/model_iter_{step}.pt").exists()
    assert f"python -m runner resume {Path('run').absolute()}" in command.output and "Traceback" not in command.output
    assert alive(family) == []


def test_a_signal_to_one_rank_stops_all_after_the_next_step(spawn):
    trip = callback("Trip", at=4, action="SIGUSR1", rank=2)
    spawn(*TINY, trip, "launcher.nproc=3", "hydra.run.dir=run").wait(128 + signal.SIGUSR1)
    assert (record("run")["status"], record("run")["step"]) == ("interrupted", 5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_exits_at_once_and_a_live_run_is_not_resumed(spawn, cli, ranks):
    command = spawn(*SLOW, callback("Trip", at=2, action="hang"), f"launcher.nproc={ranks}")
    command.until(Path("run/tripped-2-0").exists)
    assert "still running" in cli("resume", "run", code=2).err
    command.signal(signal.SIGINT, group=True)
    command.until(lambda: "Ctrl-C again" in command.output)
    command.signal(signal.SIGINT, group=True)
    command.wait(130, timeout=20)
    wait_for(lambda: not alive(pids_of("run")))


@pytest.mark.parametrize(
    ("action", "words"), [("raise", "ValueError: tripped on purpose"), ("SIGKILL", "rank 1 was killed by SIGKILL")]
)
def test_a_failing_rank_ends_the_run_with_its_own_story(spawn, action, words):
    # Rank 0 is stuck, as it would be in a collective on a GPU. The agent alone would wait 30 s for it.
    trips = [callback("Trip", at=4, action=action, rank=1), callback("Trip", "stuck", at=4, action="hang")]
    command = spawn(*SLOW, *trips, "launcher.nproc=3")
    command.until(Path("run/tripped-4-1").exists)
    command.wait(1, timeout=25)
    assert (
        record("run")["status"] == "failed" and words in record("run")["error"] and "rank 1" in record("run")["error"]
    )
    assert words in command.output and words in Path("run/train.log").read_text() and "gloo" not in command.output
    assert len(pids_of("run")) == 3 and alive(pids_of("run")) == []


def test_resume_waits_for_the_lock_of_a_process_that_is_ending(train, cli):
    run = train(callback("Trip", at=2), code=143)
    hold = "import fcntl, sys, time; fcntl.lockf(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(); time.sleep(0.5)"
    with subprocess.Popen([sys.executable, "-uc", hold, run / ".lock"], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        cli("resume", run)
    assert record(run)["status"] == "finished"


def test_no_process_outlives_a_killed_launcher(spawn):
    command = spawn(*SLOW, "trainer.epochs=999", "launcher.nproc=2", "loader.num_workers=1")
    command.until(lambda: "val: iter" in command.output)
    family = [process.pid for process in command.family()]
    assert len(family) == 7
    command.signal(signal.SIGKILL)
    wait_for(lambda: not alive(family), timeout=10)


def test_a_killed_rank_is_restarted_and_the_bits_are_the_same(spawn):
    config = [*TINY, *EVERYTHING, "launcher.nproc=2", "checkpoint.every_steps=4"]
    spawn(*config, "hydra.run.dir=whole").wait(0)
    command = spawn(*config, "launcher.max_restarts=1", callback("Trip", at=11, action="SIGKILL", rank=1))
    command.wait(0)
    (run,) = Path("outputs").glob("*/*")
    assert "Resuming after" in command.output
    assert_same_run(run, "whole")
