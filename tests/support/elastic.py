"""An elastic run on loopback, and waiting for its rounds."""

import time
from pathlib import Path

from tests.launch.test_nodes import free_port
from tests.support.processes import wait_for
from tests.support.runs import EVERYTHING, TINY, assert_same_run, record

CONFIG = [
    *TINY,
    *EVERYTHING,
    "trainer.accumulate=1",
    "trainer.slices=4",
    "checkpoint.every_steps=4",
    "trainer.epochs=60",
]
SLOW = "callbacks.slow={_target_:tests.support.elastic.Slow}"


class Slow:
    """Keeps a run from finishing until the test has made a file named "hurry"."""

    def after_step(self, run):
        if not Path("hurry").exists():
            time.sleep(0.3)


def meeting(nodes):
    return [f"launcher.nnodes={nodes}", f"launcher.rdzv_endpoint=127.0.0.1:{free_port()}"]


def the_run():
    (run,) = Path("outputs").glob("*/*")
    return run


def trains_on(ranks, steps=1):
    """Wait until the run has begun a round with that many ranks, and made some steps in it."""

    def now():
        found = [record(file.parent) for file in Path("outputs").glob("*/*/run.json")]
        return found[0] if found and found[0].get("world_size") == ranks and found[0]["status"] == "running" else None

    wait_for(now)
    first = now()["step"]
    wait_for(lambda: now() and now()["step"] >= first + steps)


def assert_ends_like_one_rank(train, *nodes, config=CONFIG):
    Path("hurry").touch()
    for node in nodes:
        assert node.wait() == 0, getattr(node, "output", "")
    assert_same_run(the_run(), train(*config, SLOW))
