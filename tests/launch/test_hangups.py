import os
import pty
import select
import signal
from pathlib import Path

import pytest

from tests.support.processes import _CONTEXT, wait_for
from tests.support.runs import TINY, assert_same_run, record
from tests.support.troubles import in_terminal

TROUBLES = "tests.support.troubles"
CHATTY = f"callbacks.chatty={{_target_:{TROUBLES}.Chatty}}"
ONE, TWO = [*TINY, "hydra.run.dir=run"], [*TINY, "hydra.run.dir=run", "launcher.nproc=2"]
SWEEP = ["-m", *TINY, "seed=0,1", "sweep.parallel=1", "hydra.sweep.dir=."]
PYTHON = ["python", "trainer.epochs=1", "logger=none", "hydra.run.dir=run"]


def close_terminal_under(arguments, controlling=True, nohup=False):
    """The exit code of a command whose terminal closes after two steps."""
    master, slave = pty.openpty()
    options = ([*arguments, CHATTY], os.getcwd(), os.ttyname(slave), controlling, nohup)
    process = _CONTEXT.Process(target=in_terminal, args=options)
    process.start()
    shown = []

    def waiting():
        while select.select([master], [], [], 0)[0]:
            shown.append(os.read(master, 2**16))
        return Path("waiting").exists() or not process.is_alive()

    try:
        wait_for(waiting)
        assert process.is_alive(), b"".join(shown).decode()
        os.close(master)
        if controlling:  # The kernel tells the session's leader, and a shell would then tell its job.
            os.killpg(process.pid, signal.SIGHUP)
        Path("closed").touch()
        process.join(60)
        return process.exitcode
    finally:
        os.close(slave)
        process.kill()


@pytest.mark.parametrize("arguments", [ONE, TWO, SWEEP, PYTHON], ids=["one", "two", "sweep", "python"])
def test_a_hangup_saves(arguments):
    assert close_terminal_under([*arguments, "loader.num_workers=1"]) == 129
    run = Path("0" if arguments is SWEEP else "run")
    assert record(run)["status"] == "interrupted"
    assert (run / f"checkpoints/model_iter_{record(run)['step']}.pt").exists()


@pytest.mark.parametrize(
    ("arguments", "nohup"),
    [(ONE, False), (TWO, True), (SWEEP, True), (PYTHON, False)],
    ids=["one", "two", "sweep", "python"],
)
def test_a_run_that_is_not_told_outlives_its_terminal(arguments, nohup):
    assert close_terminal_under(arguments, controlling=nohup, nohup=nohup) == 0
    assert record("1" if arguments is SWEEP else "run")["status"] == "finished"


def hanging(split, *more):
    return [f"data.{split}._target_={TROUBLES}.Hanging", f"+data.{split}.at=17", *more]


@pytest.mark.parametrize(("split", "workers"), [("train", 0), ("train", 2), ("val", 1)])
def test_a_hung_read_fails_the_run_and_names_the_sample(train, cli, split, workers):
    run = train(*hanging(split, f"loader.num_workers={workers}", "launcher.timeout_minutes=0.02"), code=1)
    assert record(run)["status"] == "failed"
    assert f"sample 17 of the {'training' if split == 'train' else 'validation'}" in record(run)["error"]
    assert workers or "time.sleep(300)" in record(run)["error"]
    stacks = (run / "train.log").read_text().partition("Rank 0 has been idle for")[2].partition("Error: ")[0]
    assert stacks.count("Process ") > workers and 'troubles.py", line' in stacks
    Path("mended").touch()
    cli("resume", run, "launcher.timeout_minutes=30")
    assert_same_run(run, train())


def test_time_in_a_debugger_is_no_hung_read(train):
    train(f"data.train._target_={TROUBLES}.Debugged", "+data.train.seconds=2", "launcher.timeout_minutes=0.02")
    assert Path("debugged").exists()


@pytest.mark.skipif("config.getoption('--spawn')")
def test_a_worker_that_deadlocks_in_its_fork_is_started_again(spawn, train):
    spawn(*ONE, "loader.num_workers=2", f"callbacks.a={{_target_:{TROUBLES}.FirstForkDeadlocks}}").wait(0, timeout=90)
    assert "A loader worker has not started" in Path("run/train.log").read_text()
    assert_same_run("run", train())


def test_a_slow_loader_that_keeps_going_is_left_alone(train):
    run = train("+data.train.delay=0.02", "trainer.epochs=2", "launcher.timeout_minutes=0.015")
    assert record(run)["status"] == "finished"


@pytest.mark.parametrize(
    "more",
    [
        ["launcher.nproc=2", "loader.num_workers=1", "launcher.timeout_minutes=0.1"],
        ["+data.train.deaf=true", "launcher.timeout_minutes=0.01"],
    ],
    ids=["on one of two ranks", "beyond the reach of signals"],
)
def test_a_hung_read_is_the_story_that_the_run_ends_with(spawn, more):
    spawn(*ONE, *hanging("train", *more)).wait(1, timeout=60)
    assert record("run")["status"] == "failed" and "sample 17 of the training" in record("run")["error"]
