import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runner.launch.watchdog import Watchdog
from tests.support.processes import wait_for
from tests.support.runs import TINY, callback, rows


def stored(name, host, age, status="running", lines=""):
    Path(name).mkdir(parents=True)
    Path(name, "run.json").write_text(json.dumps({"format": 2, "status": status, "step": 5, "total_steps": 100}))
    Path(name, "metrics.jsonl").write_text('{"iter": 39, "loss": 0.25, "time": 2.0, "eta": "0:02:00"}\n' + lines)
    Path(name, ".lock").write_text(host)
    for path in Path(name).iterdir():
        os.utime(path, (time.time() - age,) * 2)


def test_runs_of_this_host_and_of_others(cli):
    stored("outputs/1", "node7", 600, lines='{"iter": 40, "mine": 1}\n' * 1000 + '{"iter": 4')
    stored("outputs/2", "node7", 1900)
    stored("outputs/10", socket.gethostname(), 0)
    found = [(s["status"], s["step"], s["loss"], s["seconds_left"]) for s in cli("status", "--json").json()]
    assert found == [("running", 40, 0.25, 120), ("stalled", 40, 0.25, None), ("killed", 40, 0.25, None)]
    assert "0:02:00  on node7; no sign of work for 0:10:0" in cli("status").out


def test_no_runs_and_no_directory(cli):
    assert cli("status").out == "No runs in outputs.\n" and cli("status", "--json").json() == []
    assert "nowhere is not a directory" in cli("status", "nowhere", code=2).err


def test_a_huge_file_is_read_from_its_end_and_without_torch():
    stored("run", "node7", 0)
    with open("run/metrics.jsonl", "r+b") as file:
        file.seek(2**36)  # a hole, which takes no space
        file.write(b'\n{"iter": 89, "loss": 0.5, "time": 1, "eta": ""}\n')
    code = "import sys; from runner.cli import main; main(['status', 'run']); assert 'torch' not in sys.modules"
    assert "90/100  0.5" in subprocess.check_output([sys.executable, "-c", code], text=True, timeout=30)
    os.unlink("run/metrics.jsonl")


def test_a_live_sweep_stalls_and_is_killed(spawn, cli):
    def statuses():
        return [state["status"] for state in cli("status", "sweep", "--json").json()]

    hang = [callback("Trip", at=3, action="hang"), "launcher.timeout_minutes=0.03", "sweep.parallel=1"]
    command = spawn("-m", *TINY, *hang, "seed=0,1", "hydra.sweep.dir=sweep")
    command.until(Path("sweep/0/tripped-3-0").exists)
    assert statuses() == ["running", "waiting"]
    command.until(lambda: statuses() == ["stalled", "waiting"])
    command.signal(signal.SIGKILL, group=True)
    command.wait()
    wait_for(lambda: statuses() == ["killed", "not started"], timeout=10)


def test_a_finished_run(train, cli):
    run = train()
    (state,) = cli("status", run, "--json").json()
    assert (state["status"], state["step"], state["loss"]) == ("finished", 15, rows(run, "loss")[-1]["loss"])


@pytest.mark.parametrize("pause", [0, 0.01])
def test_work_that_logs_nothing_is_a_sign_of_life(pause):
    signs = []
    with Watchdog(0.02, 1, lambda: signs.append(1), print):
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            time.sleep(pause)
    assert len(signs) >= 3
