import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import EVERYTHING, TINY, assert_same_run, callback

CONFIG = [*TINY, *EVERYTHING, "checkpoint.every_steps=4"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(*commands):
    agents = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    try:
        outputs = [agent.communicate(timeout=180)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.kill()
    assert [agent.returncode for agent in agents] == [0] * len(agents), "\n".join(outputs)


def assert_one_run_like_two_local_ranks(spawn):
    spawn(*CONFIG, "launcher.nproc=2", "hydra.run.dir=local").wait(0)
    (run,) = Path("outputs").glob("*/*")
    assert_same_run(run, "local")
    return run


def test_two_outside_agents_make_one_run(spawn):
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun(*([*meeting, f"--node-rank={node}", "-m", "runner", *CONFIG] for node in (0, 1)))
    assert_one_run_like_two_local_ranks(spawn)


@pytest.mark.slow
def test_an_outside_torchrun_restarts_into_the_same_directory(spawn):
    agent = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun([*agent, "-m", "runner", *CONFIG, callback("Trip", at=11, action="raise", rank=1)])
    assert "tripped on purpose" in (assert_one_run_like_two_local_ranks(spawn) / "train.log").read_text()


def test_our_launcher_joins_two_nodes(spawn):
    meeting = ["launcher.nnodes=2", f"launcher.rdzv_endpoint=127.0.0.1:{free_port()}"]
    for node in [spawn(*CONFIG, *meeting) for _ in range(2)]:
        node.wait(0)
    assert_one_run_like_two_local_ranks(spawn)
