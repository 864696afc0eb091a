"""`checkpoint.mirror` as users meet it."""

import random
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import runner
from runner.mirror.remote import Remote
from tests.support.processes import alive, wait_for
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, callback, record, said, weights
from tests.support.s3 import SECRET

S3 = "tests.support.s3"
URL = "s3://bucket/run"
MIRROR = f"checkpoint.mirror={URL}"
SHARDED = ["checkpoint.sharded=true", "checkpoint.every_steps=2", "checkpoint.keep=2"]


def files(directory):
    found = (path for path in Path(directory).rglob("*") if path.is_file())
    own = ("mirror.json", ".mirror.json.draft", ".mirror", ".mirror.lock", ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in found if path.name not in own}


def test_a_stopped_run_resumes_from_s3_alone_and_the_mirror_keeps_what_it_keeps(s3, train, cli):
    whole = train(*EVERYTHING, *SHARDED)
    stopped = train(*EVERYTHING, *SHARDED, MIRROR, "trainer.stop_at=7", "loader.num_workers=1", code=75)
    shutil.rmtree(stopped)
    assert "Resuming after 7" in said(cli("resume", URL, "hydra.run.dir=elsewhere"))
    assert_same_run("elsewhere", whole)
    there, here = files(s3.bucket / "run"), files("elsewhere")
    assert here.pop("train.log").startswith(there.pop("train.log")) and there == here
    assert not any(SECRET.encode() in content for content in there.values())


@pytest.mark.slow
def test_a_mirror_is_not_written_by_another_run_a_branch_or_a_replay(train, cli):
    first = train("checkpoint.mirror=file://mirror", "checkpoint.keep_every=5")
    before = files("mirror"), Path("mirror/mirror.json").read_bytes()
    assert not train("checkpoint.mirror=mirror", code=2).exists() and "holds another run" in train.result.err
    for step in (0, 5):
        assert "does not share" in said(cli("branch", first, "--step", step, f"hydra.run.dir=branch{step}"))
        assert record(f"branch{step}")["config"]["checkpoint"]["mirror"] is None
    cli("verify", first)
    for path in first.glob("[!.]*"):  # as `rm -r DIR/*` does
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "holds another run" in cli(*TINY, "checkpoint.mirror=mirror", f"hydra.run.dir={first}", code=2).err
    assert (files("mirror"), Path("mirror/mirror.json").read_bytes()) == before


@pytest.mark.parametrize("key", ["checkpoint.mirror", "init_from"])
@pytest.mark.parametrize("url", ["s3://name:hun/ter2@bucket/run", "s3://hunter2@bucket/run", "s3://bucket/run?hunter2"])
def test_a_credential_in_a_url_is_refused_and_neither_shown_nor_stored(train, key, url, monkeypatch):
    monkeypatch.delattr("runner.mirror.client._Worker")
    assert not train(f"{key}='{url}'", code=2).exists()
    assert f"{key}: the URL has a password" in train.result.err and "ter2" not in said(train.result)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["checkpoint.mirror=data"], "holds other files"),
        (["checkpoint.mirror=data/file/run"], "Cannot write to"),
        (["checkpoint.mirror=run0/copy"], "inside the other"),
        (["checkpoint.mirror=mirror", "+hydra.job.env_set.MY_PASSWORD=hunter2"], "would upload the secret"),
    ],
)
def test_a_mirror_that_cannot_be_kept_is_refused_and_leaves_nothing(train, overrides, reason):
    Path("data").mkdir()
    Path("data/file").touch()
    assert not train(*overrides, code=2).exists() and reason in train.result.err


@pytest.mark.slow
def test_a_refused_run_leaves_its_url_free_and_a_finished_one_can_be_mirrored_later(train, cli):
    train("checkpoint.mirror=mirror", "model._target_=absent.Model", code=2)
    run = train()
    cli("tag", run, "baseline")
    cli("resume", run, "checkpoint.mirror=mirror")
    assert files("mirror") == files(run) and "tags.json" in files(run)
    assert "Add hydra.run.dir=DIR" in cli("resume", "mirror", code=2).err
    assert "already holds a run" in cli("resume", "mirror", f"hydra.run.dir={train()}", code=2).err
    assert "holds no run" in cli("resume", "file://absent", "hydra.run.dir=new", code=2).err
    assert not Path("new").exists()


@pytest.mark.slow
def test_a_run_resumes_from_python_on_a_machine_without_its_code(train, monkeypatch, tmp_path):
    Path("project").mkdir()
    Path("machine").mkdir()
    monkeypatch.chdir("project")
    Path("only_here.py").write_text("class Idle:\n    def after_step(self, run):\n        pass\n")
    own = "callbacks.idle={_target_:only_here.Idle}"
    train(own, f"checkpoint.mirror={tmp_path}/mirror", "trainer.stop_at=7", code=75)
    monkeypatch.chdir(tmp_path / "machine")
    shutil.rmtree(tmp_path / "project")
    sys.modules.pop("only_here", None)
    runner.resume(f"file://{tmp_path}/mirror", "hydra.run.dir=run")
    assert_same_run("run", train())
    sys.modules.pop("only_here", None)
    runner.resume("run", "trainer.epochs=4")
    assert record("run")["step"] == 20


@pytest.mark.slow
def test_init_from_takes_a_run_a_checkpoint_or_a_file_at_a_url(s3, train, cli):
    first = train(*SHARDED, MIRROR)
    for inside in ("", "/checkpoints/model_iter_15.pt", "/model.safetensors"):
        run = train(f"init_from={URL}{inside}", "optimizer.lr=0", "trainer.max_steps=1", "hydra.job.chdir=true")
        assert_close(weights(run), weights(first), 0)
    tuned = train(f"init_from={URL}", "checkpoint.changes_only=true", "freezer=backbone")
    shutil.rmtree("cache")
    assert cli("eval", tuned).json()
    train(f"init_from={URL}/checkpoints/model_iter_1.pt", code=2)
    assert "model_iter_15.pt" in train.result.err


@pytest.mark.slow
def test_a_server_that_is_down_refuses_a_start_and_only_delays_a_run(s3, train, spawn):
    s3.stop()
    assert not train(MIRROR, code=2).exists() and f"Cannot write to {URL}" in train.result.err
    s3.start()
    long = ["trainer.epochs=10000", "checkpoint.every_steps=5", callback("Pace", seconds=0.05)]
    command = spawn(*TINY, *long, MIRROR, "hydra.run.dir=run", env=s3.env)
    command.until(Path("run/metrics.jsonl").exists)
    s3.stop()
    command.until(lambda: "It will catch up" in command.output)
    s3.start()
    command.until(lambda: "has caught up" in command.output)
    command.signal(signal.SIGTERM, group=True)
    command.wait(128 + signal.SIGTERM)
    assert command.output.count("It will catch up") == 1
    assert record(s3.bucket / "run") == record("run") and record("run")["status"] == "interrupted"


@pytest.mark.slow
def test_a_pruned_sweep_resumes_from_s3_alone(s3, spawn):
    sweep = ["-m", *TINY, "optimizer.lr=0.1,0.01", "sweep.prune=halving", "sweep.prune_factor=2", "sweep.parallel=1"]
    spawn(*sweep, "hydra.sweep.dir=whole").wait(0)
    spawn(*sweep, MIRROR, "trainer.stop_at=3", "hydra.sweep.dir=stopped", env=s3.env).wait(75)
    shutil.rmtree("stopped")
    spawn("resume", URL, "hydra.run.dir=elsewhere", env=s3.env).wait(0)
    statuses = [record(f"whole/{job}")["status"] for job in range(2)]
    assert [record(s3.bucket / f"run/{job}")["status"] for job in range(2)] == statuses and "pruned" in statuses
    winner = statuses.index("finished")
    assert_same_run(s3.bucket / f"run/{winner}", f"whole/{winner}")
    assert record(f"elsewhere/{winner}")["resumes"][0]["step"] == 3
    assert (s3.bucket / "run/leaderboard.csv").exists()


@pytest.mark.slow
def test_looking_at_a_sweep_takes_nothing_from_the_directory_that_trains_it(spawn):
    sweep = ["-m", *TINY, "seed=0,1", "trainer.stop_at=7", "checkpoint.mirror=mirror", "hydra.sweep.dir=first"]
    spawn(*sweep).wait(75)
    spawn("resume", "mirror", "hydra.run.dir=old", "sweep.paralel=2").wait(2)
    spawn("resume", "first/0").wait(0)  # This leaves the sweep's own files as they are.
    before = files("mirror")
    (refused := spawn("resume", "mirror", "hydra.run.dir=old")).wait(2)
    assert "continued elsewhere" in refused.output and files("mirror") == before
    spawn("resume", "first").wait(0)
    spawn("resume", "mirror", "hydra.run.dir=laptop").wait(0)
    spawn("tag", "first/1", "kept").wait(0)
    (last := spawn("resume", "first")).wait(0)
    assert "mirror is up to date" in last.output and Path("mirror/1/tags.json").exists()


@pytest.mark.slow
def test_a_sweep_of_branches_is_mirrored_and_can_go_on_without_its_mirror(train, spawn):
    parent = train("checkpoint.keep_every=5")
    overrides = ["optimizer.lr=0.1,0.01", "trainer.stop_at=7", "checkpoint.mirror=mirror", "hydra.sweep.dir=sweep"]
    spawn("branch", parent, "-m", "--step", 5, *overrides).wait(75)
    assert [record(f"mirror/{job}")["step"] for job in range(2)] == [7, 7]
    before = files("mirror")
    spawn("resume", "sweep", "checkpoint.mirror=null").wait(0)
    assert files("mirror") == before


@pytest.mark.slow
def test_two_ranks_are_killed_and_lose_their_disk_twenty_times_and_reach_the_same_bits(s3, spawn):
    """One run takes all the kills, so a single wrong resume shows at the end."""
    rng, remote, folder = random.Random(0), Remote(URL), s3.bucket / "run"
    config = [*TINY, *EVERYTHING, "launcher.nproc=2", "trainer.parallel=fsdp", "trainer.epochs=17"]
    unbroken = spawn(*config, "hydra.run.dir=whole")

    def mirrored():
        for _ in range(100):
            with suppress(Exception):  # rclone can serve an object that it is in the middle of replacing.
                return (remote.read() or {"files": {}})["files"]
            time.sleep(0.01)
        return remote.read()["files"]

    def newest(names):
        return max((int(name.split("_")[-1][:-3]) for name in names if "_iter_" in name), default=0)

    def is_uploading():
        named = {entry["object"] for entry in mirrored().values()}
        on_server = (str(path.relative_to(folder)) for path in folder.glob("checkpoints/*_iter_*.pt"))
        return newest(on_server) > newest(named)

    step, in_upload = 0, 0
    for kill in range(20):
        directory = Path(f"disk{kill}")
        start = (
            ["resume", URL] if kill else [*config, *SHARDED, MIRROR, f"callbacks.hold={{_target_:{S3}.Hold,steps:5}}"]
        )
        command = spawn(*start, f"hydra.run.dir={directory}", env=s3.env)

        command.until(lambda: not kill or "Resuming after" in command.output)  # noqa: B023
        command.until(lambda: newest(mirrored()) > step or bool(kill % 2 and is_uploading()))  # noqa: B023
        time.sleep(rng.uniform(0, 0.02 if kill % 2 else 0.5))
        family = command.family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda family=family: not alive([process.pid for process in family]))
        assert not kill or f"Resuming after {step} " in command.output
        assert "damaged" not in command.output and "does not repeat" not in command.output
        in_upload, step = in_upload + is_uploading(), newest(mirrored())
        shutil.rmtree(directory)
    print(f"{in_upload} of 20 kills came during an upload; the last left step {step}")
    assert in_upload
    spawn("resume", URL, "callbacks.hold.steps=100", "hydra.run.dir=last", env=s3.env).wait(0, timeout=300)
    unbroken.wait(0)
    assert_same_run("last", "whole")
    assert_same_run(s3.bucket / "run", "whole")
