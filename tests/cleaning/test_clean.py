import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from rich.filesize import decimal

from runner import Output
from runner.checkpoint.weights import run_weights
from runner.store.run_dir import RunDir
from tests.support.runs import ROOT, TINY, assert_close, assert_same_run, callback, record, said

# Checkpoints after 5, 10 and 15 steps. The loss falls, so the "best" is the first.
THREE = ["checkpoint.every_steps=5", "checkpoint.keep=3", "monitor.metric=val/loss", "monitor.mode=max"]


class Counting:
    """A task whose scores depend on how long it has trained."""

    calls = 0

    def __call__(self, model, batch):
        self.calls += model.training
        return Output({"loss": model(batch[0]).square().mean() + self.calls})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def names(run):
    return sorted(path.name for path in Path(run, "checkpoints").glob("*.pt*"))


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def size():
    files = (path.lstat() for path in Path().rglob("*") if path.is_file() and path.name != ".lock")
    return sum({status.st_ino: status.st_size for status in files}.values())


def assert_frees_what_it_says(cli, *arguments):
    before, files = size(), contents()
    listed = cli("clean", *arguments).out
    assert contents() == files
    done = cli("clean", *arguments, "--yes").out
    freed = decimal(before - size())
    assert f"would free {freed}." in listed and f"freed {freed}." in done
    assert all(files.get(path) == content for path, content in contents().items() if path.name != "cleaned.pt")


@contextmanager
def held(directory):
    code = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    command = [sys.executable, "-c", code, f"{directory}/.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.communicate(b"\n")


@pytest.mark.parametrize("sharded", ["false", "true"])
def test_a_cleaned_run_gives_what_it_gave(train, cli, sharded):
    run = train(*THREE, "~task", f"+task._target_={__name__}.Counting", f"checkpoint.sharded={sharded}")
    commands = [("eval", run), ("eval", run, "--best"), ("compare", run)]
    before = [said(cli(*command)) for command in commands]
    assert cli("eval", run).json()["val/loss"] > 15
    assert_frees_what_it_says(cli, run)
    assert names(run) == ["best.pt", "cleaned.pt"]
    assert len(list(run.glob("checkpoints/shards/*"))) == (sharded == "true")
    assert [said(cli(*command)) for command in commands] == before
    assert "Nothing to remove" in cli("clean", run, "--yes").out


def test_what_needs_checkpoints_works_or_says_that_the_run_was_cleaned(train, cli):
    run = train(*THREE)
    cli("clean", run, "--yes")
    files = contents(run)
    assert "damaged" not in said(cli("resume", run)) + said(cli("status", run))
    for command in (["resume", "trainer.epochs=4"], ["branch"], ["average", "--last=2", "-o", "mean"]):
        assert "was cleaned" in cli(command[0], run, *command[1:], code=2).err
    assert "Steps 0 to 4: the same bits" in cli("verify", run).out
    replayed = cli("replay", run, "--step=12", "--json").json()
    assert replayed["loss"] == replayed["recorded_loss"]
    cli("branch", run, "--step=5", "hydra.run.dir=again")
    assert_same_run("again", run)
    assert contents(run) == files
    whole = record(run)
    (run / "run.json").write_text('{"form')
    assert "restored from cleaned.pt" in said(cli("resume", run))
    assert record(run) == whole


def test_what_other_runs_were_made_from_stays(train, cli):
    run = train(*THREE, "checkpoint.every_steps=3", "checkpoint.keep=9")
    Path("latest").symlink_to(run / "checkpoints/model_iter_3.pt")
    train("init_from=latest", "trainer.epochs=1")
    cli("branch", run, "--step=6", "--no-start", "hydra.run.dir=outputs/day/branch")
    cli("average", run, "--last=2", "-o", "mean")
    assert "keeps model_iter_3.pt for run1" in cli("clean", run, "--yes").out
    assert names(run) == sorted(["best.pt", "cleaned.pt", *(f"model_iter_{step}.pt" for step in (3, 6, 12, 15))])
    cli("resume", run, "trainer.epochs=4")
    assert "cleaned.pt" not in names(run)


def test_hard_links_count_once_and_only_with_their_last_name(train, cli):
    run = train(*THREE)
    shutil.copytree(run, "twin", copy_function=os.link)
    os.link(run / "checkpoints/model_iter_10.pt", "mine.pt")
    assert_frees_what_it_says(cli, ".")


def test_what_is_unfinished_linked_or_not_ours_is_left_alone(train, cli):
    train(callback("Trip", at=8), *THREE, code=143)
    run = train(*THREE)
    for name in ("linked", "torn", "alive", "tagged"):
        shutil.copytree(run, name)
    Path("linked/checkpoints").rename("scratch")
    Path("linked/checkpoints").symlink_to("../scratch")
    os.truncate("torn/model.safetensors", 200)
    cli("tag", "tagged", "keep")
    cli("tag", run, "old", "--note", "[b]\x1b")
    (run / "checkpoints/notes_iter_7.pt").write_text("mine")
    (run / "checkpoints/model_iter_5.pt").rename("elsewhere.pt")
    (run / "checkpoints/model_iter_5.pt").symlink_to("../../elsewhere.pt")
    before = contents()
    with held("alive"):
        out = cli("clean", ".", "--where", "tag!=keep", "--yes").out
    assert {path.name for path in before.keys() - contents().keys()} == {"model_iter_10.pt", "model_iter_15.pt"}
    assert all(path.parts[0] == run.name for path in before.keys() ^ contents().keys())
    assert out.count("left alone") == 4 and "old   [b]\\x1b" in out


def test_a_damaged_last_checkpoint_stops_the_removal(train, cli):
    run = train(*THREE)
    os.truncate(run / "checkpoints/model_iter_15.pt", 2000)
    before = names(run)
    for flags in ([], ["--yes"]):
        assert "model_iter_15.pt is damaged" in cli("clean", run, *flags, code=1).out
    assert names(run) == before


@pytest.mark.parametrize("mode", [pytest.param("min", marks=pytest.mark.slow), "max"])
def test_a_pruned_run_keeps_its_last_weights_and_trains_again_to_the_same_bits(train, cli, mode):
    settings = [*THREE, f"monitor.mode={mode}", "ema.decay=0.9", "checkpoint.sharded=true"]
    run = train(*settings, "trainer.stop_at=10", code=75)
    RunDir(run).end("pruned")
    before = {name: value.clone() for name, value in run_weights(RunDir(run)).items()}
    scores = cli("eval", run).out
    assert_frees_what_it_says(cli, run)
    assert names(run) == ["best.pt", "cleaned.pt"] and cli("eval", run).out == scores
    assert_close({name: value.clone() for name, value in run_weights(RunDir(run)).items()}, before, 0)
    assert "trains again from step 0" in said(cli("resume", run, "trainer.stop_at=null"))
    assert_same_run(run, train(*settings))


def test_sweeps_of_earlier_formats_keep_what_they_still_need(cli):
    for name in ("format_1/sweep", "format_3/pruned"):
        shutil.copytree(ROOT / "tests/stored" / name / "run", name)
    pruned, weights = contents("format_3"), run_weights(RunDir("format_1/sweep/0"), best=True)
    with held("format_1/sweep"):
        assert "its sweep is running" in cli("clean", "format_1/sweep/0", "--yes").out
    assert "its sweep is unfinished" in cli("clean", ".", "--yes").out
    assert contents("format_3") == pruned
    assert names("format_1/sweep/0") == ["best.pt", "cleaned.pt"]
    assert names("format_1/sweep/1") == ["best.pt", "model_iter_5.pt"]
    assert_close(run_weights(RunDir("format_1/sweep/0"), best=True), weights, 0)
    assert json.loads(cli("status", "format_1/sweep/0", "--json").out)[0]["note"] == ""


@pytest.mark.slow
def test_a_cleaned_sweep_finishes_its_pruned_jobs(spawn, train, cli):
    base = [*TINY, "trainer.epochs=9", "monitor.metric=val/loss"]
    spawn("-m", *base, "sweep.prune=halving", "optimizer.lr=0.0001,0.1", "hydra.sweep.dir=sweep").wait(0)
    assert record("sweep/0")["status"] == "pruned" and "of 2 runs" in cli("clean", "sweep", "--yes").out
    spawn("resume", "sweep", "sweep.prune=null").wait(0)
    assert_same_run("sweep/0", train("optimizer.lr=0.0001", base=base))
