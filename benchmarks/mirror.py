"""What uploads to a slow S3 server cost a run, which saves faster than the server can take its checkpoints.

A shared machine's speed drifts, so the uploads are switched on and off within one run, in turns of a few steps. In a
turn without them, the uploading process and the server are both stopped. A step that waited for either would hang.
"""

import os
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.workload import Workload, now
from runner.cli import main
from runner.config.secrets import environment
from tests.support.s3 import Server

TURN = 50  # steps
_SAVE_EVERY = 7 * TURN  # An odd number of turns, so that both kinds have as many saves.
_SECONDS = 10  # for each of `repeats`


class Switch:
    def __init__(self, server: int, seconds: float) -> None:
        self.server, self.seconds = server, seconds

    def at_start(self, run: Any) -> None:
        (worker,) = (each for each in psutil.Process().children() if "runner.mirror.worker" in each.cmdline())
        self.processes, self.turns = (worker, psutil.Process(self.server)), []
        self.first = self.began = now()

    def after_step(self, run: Any) -> None:
        if run.step % TURN:
            return
        self.turns.append(now() - self.began)
        is_uploading = len(self.turns) % 2 == 0
        for process in self.processes:
            process.resume() if is_uploading else process.suspend()
        if len(self.turns) % 14 == 0 and now() - self.first > self.seconds:
            np.save(run.directory / "turns.npy", np.reshape(self.turns[2:], (-1, 2)))  # The first pair warms up.
            run.stop("measured")
        self.began = now()


def mirror(repeats: int) -> None:
    if not shutil.which("rclone"):
        print("This needs rclone 1.65 or later, as its S3 server.")
        return
    work = Workload("mlp", 10**7, 0, made_up=True)
    overrides = [each for each in work.overrides() if not each.startswith(("callbacks", "model.hidden"))]
    overrides += ["model.hidden=[256,256]", f"checkpoint.every_steps={_SAVE_EVERY}", "checkpoint.attributes=false"]
    with tempfile.TemporaryDirectory() as scratch:
        server, run = Server(scratch, "--bwlimit", "1M"), Path(scratch, "run")
        switch = f"_target_:{__name__}.Switch,server:{server.process.pid},seconds:{_SECONDS * repeats}"
        overrides += [f"callbacks.switch={{{switch}}}", "checkpoint.mirror=s3://bucket/run", f"hydra.run.dir={run}"]
        try:
            with environment(server.env), open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                code = main(overrides)
        finally:
            server.stop()
        if code:
            raise RuntimeError(f"runner exited with {code}")
        pairs, log = np.load(run / "turns.npy"), (run / "train.log").read_text()
        size = max(path.stat().st_size for path in run.glob("checkpoints/*.pt"))
        waited = (server.bucket / "run/mirror.json").stat().st_mtime - (run / "turns.npy").stat().st_mtime
    if "checkpoint.mirror: " in log:
        raise RuntimeError("The uploads failed, so there was nothing to measure.")
    drawn = np.random.default_rng(0).choice(pairs, (2000, len(pairs))).sum(1)
    low, high = np.percentile(1 - drawn[:, 1] / drawn[:, 0], [2.5, 97.5])
    on, off = TURN / pairs.mean(0)
    print("| steps/s, no uploads | steps/s, uploading | cost | 95% interval |\n|---|---|---|---|")
    print(f"| {off:.0f} | {on:.0f} | {1 - on / off:.1%} | {low:.1%} to {high:.1%} |\n")
    print(
        f"{len(pairs)} pairs of turns. The run saved {size * on / _SAVE_EVERY / 2**20:.1f} MiB/s, the server took "
        f"1 MiB/s, and the last upload ended {waited:.0f} s after the last step."
    )
