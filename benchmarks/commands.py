"""Whole commands, timed from outside."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SMALL = ["model.hidden=[16]", "trainer.threads=1", "trainer.device=cpu"]


def sweep(_: int) -> None:
    """Sixteen jobs of one epoch on digits, one at a time; then `compare` on a thousand copies of them."""
    job = [*_SMALL, "trainer.epochs=1"]
    with tempfile.TemporaryDirectory() as scratch:
        together = _timed("--multirun", *job, "seed=range(16)", f"hydra.sweep.dir={scratch}/sweep")
        apart = sum(_timed(*job, f"seed={seed}", f"hydra.run.dir={scratch}/{seed}") for seed in range(16))
        print(f"16 jobs: {together:.1f} s as a sweep, {apart:.1f} s as commands: {apart / together:.1f}x")
        record = json.loads(Path(scratch, "0/run.json").read_text())
        for number in range(1000):
            record["config"]["optimizer"]["lr"] = number // 4 / 1000
            Path(scratch, f"many/{number}").mkdir(parents=True)
            Path(scratch, f"many/{number}/run.json").write_text(json.dumps(record, indent=1))
        print(f"compare on 1,000 runs: {_timed('compare', f'{scratch}/many'):.2f} s")
    print(f"--help: {_timed('--help'):.2f} s")


def checking(_: int) -> None:
    """From the command to the start of the first job, less that of a sweep of two."""

    def wait(jobs: int) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            rates = ",".join(str(number / 1000) for number in range(1, jobs // 2 + 1))
            grid = [*_SMALL, "seed=0,1", f"optimizer.lr={rates}", f"hydra.sweep.dir={scratch}/sweep"]
            began = time.perf_counter()
            with subprocess.Popen([sys.executable, "-m", "runner", "-m", *grid], stdout=subprocess.DEVNULL) as process:
                while not Path(scratch, "sweep/0").exists():
                    if process.poll() is not None:
                        raise subprocess.CalledProcessError(process.returncode, process.args)
                    time.sleep(0.02)
                seconds = time.perf_counter() - began
                process.terminate()
        return seconds

    print(f"Checking 300 jobs: {(wait(300) - wait(2)) / 298:.3f} s each")


def length(_: int) -> None:
    """Peak memory, and the time that a resume takes to do one more step, as a run grows longer."""
    with tempfile.TemporaryDirectory() as scratch:
        for steps in (100, 10_000, 100_000):
            run = Path(scratch, str(steps))
            _timed(*_SMALL, f"trainer.max_steps={steps}", "trainer.val_every_steps=1000", f"hydra.run.dir={run}")
            memory = max(json.loads(line).get("mem", 0) for line in (run / "metrics.jsonl").read_text().splitlines())
            copies = (shutil.copytree(run, f"{run}-{copy}") for copy in range(3))
            resume = min(_timed("resume", copy, f"trainer.max_steps={steps + 1}") for copy in copies)
            print(f"{steps:,} steps: peak {memory:.0f} MiB, resume {resume:.1f} s")


def _timed(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "runner", *arguments], check=True, capture_output=True)
    return time.perf_counter() - began
