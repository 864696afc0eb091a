"""Elastic runs on loopback, whose nodes are lost in every way. Each must end with the weights of one rank."""

import os
import signal
import subprocess
import sys

import pytest

from tests.launch.test_nodes import free_port
from tests.support.elastic import CONFIG, SLOW, assert_ends_like_one_rank, meeting, the_run, trains_on
from tests.support.runs import callback, record

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("lost", ["second", "store"])
def test_a_node_is_killed_and_comes_back(spawn, train, lost):
    command = [*CONFIG, SLOW, *meeting("1:4")]
    nodes = [spawn(*command)]
    trains_on(1)
    nodes.append(spawn(*command))
    trains_on(2, steps=6)
    nodes.pop(lost == "second").end()
    trains_on(1)
    nodes.append(spawn("resume", the_run()))
    trains_on(2)
    assert_ends_like_one_rank(train, *nodes)


def test_a_silent_node_is_given_up_and_joins_when_it_wakes(spawn, train):
    command = [*CONFIG, SLOW, *meeting("1:2"), "launcher.nproc=2"]
    first = spawn(*command)
    trains_on(2)
    second = spawn(*command)
    trains_on(4)
    second.signal(signal.SIGSTOP, group=True)
    trains_on(2)
    second.signal(signal.SIGCONT, group=True)
    trains_on(4)
    assert_ends_like_one_rank(train, first, second)


def test_a_failure_ends_every_node(spawn):
    command = [*CONFIG, *meeting("2:2"), callback("Trip", at=3, action="raise", rank=1)]
    for node in [spawn(*command) for _ in range(2)]:
        node.wait(1)
        assert "tripped on purpose" in node.output
    assert record(the_run())["status"] == "failed"


def test_stopping_every_node_interrupts_the_run(spawn):
    command = [*CONFIG, SLOW, *meeting("2:2")]
    nodes = [spawn(*command) for _ in range(2)]
    trains_on(2)
    for node in nodes:
        node.signal(signal.SIGTERM)
    for node in nodes:
        node.wait(143)
    assert record(the_run())["status"] == "interrupted"


def test_an_outside_torchrun_loses_a_node_and_gets_it_back(train):
    agent = ["--nnodes=1:4", "--max-restarts=9", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    agent += ["--local-addr=127.0.0.1", "--rdzv-conf=last_call_timeout=3"]
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    nodes = []

    def start():
        command = [sys.executable, "-m", "torch.distributed.run", *agent, "-m", "runner", *CONFIG, SLOW]
        nodes.append(subprocess.Popen(command, env=env, stderr=subprocess.STDOUT))

    try:
        start()
        trains_on(1)
        start()
        trains_on(2, steps=6)
        nodes[1].kill()
        trains_on(1)
        start()
        trains_on(2)
        assert_ends_like_one_rank(train, nodes[0], nodes[2])
    finally:
        for node in nodes:
            if node.poll() is None:
                node.kill()
