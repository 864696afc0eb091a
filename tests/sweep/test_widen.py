import json
import shutil
from pathlib import Path

import pytest

from runner.config.grid import grid, read_columns
from runner.errors import ConfigError
from runner.sweep import directory
from runner.sweep.directory import SweepDir
from tests.support.runs import ROOT, TINY, assert_same_run, record, said

CONF = TINY[0].partition("=")[2]
SHORT = [*TINY[1:], "trainer.epochs=1"]
SWEEP = ["-m", "--config-dir=conf", *SHORT]
ZIP = "sweep.zip=[optimizer,optimizer.lr]"


@pytest.fixture(autouse=True)
def own_config():
    shutil.copytree(CONF, "conf")


@pytest.fixture
def planned(cli, monkeypatch):
    """Run a command on `sweep` that plans jobs and trains none, and return their specs."""
    monkeypatch.setattr("runner.sweep.pool.run_jobs", lambda *_: None)

    def run(*arguments):
        cli(*arguments, *(["hydra.sweep.dir=sweep"] if "-m" in arguments else []), code=1)
        return SweepDir(Path("sweep")).jobs()

    return run


def files(*folders):
    found = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def test_zipped_keys_are_paired_and_crossed_with_the_others():
    jobs = grid(read_columns(["a=1,2", "seed=0,1", "+b=[1,2],[3]", "c=x"]), ["b", "a"])
    assert [" ".join(job) for job in jobs] == [
        "a=1 seed=0 +b=[1,2] c=x",
        "a=1 seed=1 +b=[1,2] c=x",
        "a=2 seed=0 +b=[3] c=x",
        "a=2 seed=1 +b=[3] c=x",
    ]
    with pytest.raises(ConfigError, match="a has 2, b has 3"):
        grid(read_columns(["a=1,2", "b=range(3)"]), ["a", "b"])
    with pytest.raises(ConfigError, match=r'no values for "sed".*"seed"'):
        grid(read_columns(["a=1,2", "seed=0,1"]), ["a", "sed"])


@pytest.mark.slow
def test_a_widened_zipped_sweep_runs_only_its_new_jobs_and_gives_the_table_of_one_run_at_once(spawn, cli):
    Path("mine.py").write_text("from torch.optim import SGD\n\nclass Mine(SGD):\n    pass\n")
    Path("conf/optimizer").mkdir(exist_ok=True)
    Path("conf/optimizer/mine.yaml").write_text("_target_: mine.Mine\nlr: 1\nmomentum: 0.5\n")
    four = ["optimizer=sgd,adamw,mine,mine", "optimizer.lr=0.1,0.01,0.03,0.003", "seed=0,1,2"]
    three = ["optimizer=sgd,adamw,mine", "optimizer.lr=0.1,0.01,0.03", "seed=0,1"]
    spawn(*SWEEP, ZIP, *four, "hydra.sweep.dir=whole").wait(0)
    spawn(*SWEEP, ZIP, *three, "hydra.sweep.dir=sweep").wait(0)
    old = [f"sweep/{number}" for number in range(6)]
    before = files(*old)
    Path("mine.py").write_text("raise RuntimeError('not the stored code')\n")
    Path("conf/optimizer/mine.yaml").write_text("_target_: mine.Mine\nlr: 1\nmomentum: 0.9\n")
    spawn("resume", "sweep", *four).wait(0)
    assert files(*old) == before and len(SweepDir(Path("sweep")).jobs()) == 12
    for number, twin in enumerate([0, 1, 3, 4, 6, 7, 2, 5, 8, 9, 10, 11]):
        assert_same_run(f"sweep/{number}", f"whole/{twin}")

    def table(sweep):
        rows = cli("compare", sweep, "--json", "--metric=val/loss").json()
        return [(row["rank"], row["config"], row["mean"], row["std"], row["n"]) for row in rows]

    assert table("sweep") == table("whole") and [row[-1] for row in table("sweep")] == [3] * 4


@pytest.mark.slow
def test_a_grid_takes_further_values_in_steps_and_refuses_what_is_no_widening(planned, cli, monkeypatch):
    monkeypatch.setenv("SITE", "first")
    planned(*SWEEP, ZIP, "optimizer=sgd,adamw", "optimizer.lr=0.1,0.01", "+site=${oc.env:SITE}", "+password=hunter22")
    monkeypatch.setenv("SITE", "second")
    shutil.rmtree("conf")
    before = files("sweep/.jobs")
    for values, words in [
        ("seed=1", "as in seed=0,1"),
        ("optimizer.lr=0.3", "values for optimizer too"),
        ("optimizer=sgd optimizer.lr=0.3,0.4", "the same number"),
        ("optimizer=sdg optimizer.lr=0.3", "--current-code"),
        ("optimizer=sgd optimizer.lr=-1", "No job was started"),
        ("sed=0,1", '"seed"'),
        ("sweep.zip=[]", "cannot change once"),
        ("hydra/launcher=basic", "comparable"),
    ]:
        assert words in cli("resume", "sweep", *values.split(), code=2).err
    assert files("sweep/.jobs") == before
    planned("resume", "sweep", ZIP, "seed=0,1")
    assert len(planned("resume", "sweep", "seed=1", "optimizer=sgd", "optimizer.lr=1e-1")) == 4
    jobs = planned("resume", "sweep", "optimizer=sgd", "optimizer.lr=0.3")
    assert [(job.choices["optimizer"], job.config["optimizer"]["lr"], job.config["seed"]) for job in jobs] == [
        *[("sgd", 0.1, 0), ("adamw", 0.01, 0), ("sgd", 0.1, 1), ("adamw", 0.01, 1), ("sgd", 0.3, 0), ("sgd", 0.3, 1)]
    ]
    assert {(job.config["site"], job.config["password"]) for job in jobs} == {("first", "hunter22")}


@pytest.mark.slow
def test_a_project_is_widened_from_its_stored_files_unless_todays_are_asked_for(planned, cli):
    Path("conf/runner.yaml").write_text("optimizer:\n  momentum: 0.5\n")
    planned("-m", *SHORT, "seed=0,1")
    Path("conf/runner.yaml").write_text("optimizer:\n  momentum: 0.7\n")
    assert [job.config["optimizer"]["momentum"] for job in planned("resume", "sweep", "seed=2")] == [0.5] * 3
    assert "differ in optimizer.momentum" in cli("resume", "sweep", "seed=3", "--current-code", code=2).err
    Path("conf/runner.yaml").write_text("optimizer:\n  momentum: 0.5\n")
    shutil.copy("conf/model/net.yaml", "conf/model/later.yaml")
    jobs = planned("resume", "sweep", "model=net,later", "--current-code")
    assert [job.choices["model"] for job in jobs] == ["net"] * 3 + ["later"] * 3


@pytest.mark.slow
def test_later_resumes_say_that_they_run_the_code_of_an_earlier_current_code(planned, cli):
    def warns(seed):
        return "sweep's first code in idle.py" in said(cli("resume", "sweep", f"seed={seed}", code=1))

    Path("idle.py").write_text("class Idle:\n    def after_step(self, run):\n        pass\n")
    planned(*SWEEP, "seed=0,1", "callbacks.idle={_target_:idle.Idle}")
    Path("idle.py").write_text("class Idle:\n    def after_step(self, run):\n        return\n")
    planned("resume", "sweep", "seed=2", "--current-code")
    assert warns(3)
    shutil.rmtree("sweep/code.2")
    assert not warns(4)


def test_a_widening_that_dies_halfway_adds_nothing_and_can_be_repeated(planned, monkeypatch):
    planned(*SWEEP, "seed=0,1")
    write = directory.write_json

    def dying(path, content):
        if path.name == "3.json":
            raise SystemExit(137)
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(directory, "write_json", dying)
        planned("resume", "sweep", "seed=2,3")
    assert Path("sweep/.jobs/2.json").exists() and len(planned("resume", "sweep")) == 2
    assert [job.config["seed"] for job in planned("resume", "sweep", "seed=3,4")] == [0, 1, 3, 4]


@pytest.mark.slow
def test_a_pruned_sweep_repeats_its_survivors_and_ranks_new_settings_among_themselves(spawn):
    prune = ["sweep.prune=halving", "trainer.max_steps=9", "trainer.val_every_steps=1", "monitor.metric=val/loss"]
    pairs = ["sweep.zip=[optimizer.lr,optimizer.momentum]", "optimizer.lr=0,0.05", "optimizer.momentum=0.1,0.2"]
    spawn(*SWEEP, *prune, *pairs, "hydra.sweep.dir=sweep").wait(0)
    spawn("resume", "sweep", "seed=0,1", "optimizer.lr=0,0.04", "optimizer.momentum=0.3,0.4").wait(0)
    jobs = SweepDir(Path("sweep")).jobs()
    found = [(job.config["optimizer"]["lr"], job.config["seed"], record(job.directory)["status"]) for job in jobs]
    assert found == [
        *[(0, 0, "pruned"), (0.05, 0, "finished"), (0.05, 1, "finished")],
        *[(0, 0, "pruned"), (0, 1, "pruned"), (0.04, 0, "finished"), (0.04, 1, "finished")],
    ]


@pytest.mark.slow
def test_new_jobs_share_steps_with_each_other_and_branches_are_zipped(spawn, cli):
    pairs = ["sweep.zip=[trainer.max_steps,checkpoint.keep]", "trainer.max_steps=4,8", "checkpoint.keep=3,3"]
    spawn(*SWEEP, "lr_policy=constant", "sweep.share=true", *pairs, "hydra.sweep.dir=sweep").wait(0)
    spawn("resume", "sweep", "seed=0,1").wait(0)
    assert [record(f"sweep/{n}").get("shared", {}).get("job") for n in range(4)] == ["../1", None, "../3", None]
    pairs = ["sweep.zip=[trainer.max_steps,seed]", "trainer.max_steps=5,6", "seed=3,4"]
    spawn("branch", "sweep/0", "-m", *pairs, "hydra.sweep.dir=twigs").wait(0)
    assert [(job.config["seed"], record(job.directory)["step"]) for job in SweepDir(Path("twigs")).jobs()] == [
        (3, 5),
        (4, 6),
    ]
    assert "branches" in cli("resume", "twigs", "optimizer.lr=0.1,0.2", code=2).err


@pytest.mark.slow
def test_submitit_runs_a_zipped_sweep_which_a_resume_widens(spawn):
    pairs = [ZIP, "optimizer=sgd,adamw", "optimizer.lr=0.1,0.01"]
    spawn(*SWEEP, *pairs, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep").wait(0)
    spawn("resume", "sweep", "optimizer=sgd", "optimizer.lr=0.3").wait(0)
    assert [record(f"sweep/{n}")["config"]["optimizer"]["lr"] for n in range(3)] == [0.1, 0.01, 0.3]


def test_plan_shows_a_zipped_grid_that_a_file_gives(cli):
    Path("conf/runner.yaml").write_text(
        "sweep: {zip: [optimizer, optimizer.lr]}\n"
        "hydra: {sweeper: {params: {optimizer: 'sgd,adamw', optimizer.lr: '0.1,0.01'}}}\n"
    )
    jobs = json.loads(cli("plan", "-m", *SHORT, "--json").out)["jobs"]
    assert [job["overrides"] for job in jobs] == ["optimizer=sgd optimizer.lr=0.1", "optimizer=adamw optimizer.lr=0.01"]


def test_what_cannot_be_zipped_or_widened_is_refused(cli):
    assert "the same number" in cli(*SWEEP, ZIP, "optimizer=sgd,adamw", "optimizer.lr=0.1", code=2).err
    pairs = [ZIP, "optimizer=sgd,adamw", "optimizer.lr=0.1,0.01"]
    assert "draws each key by itself" in cli(*SWEEP, *pairs, "hydra/sweeper=optuna", code=2).err
    assert not Path("outputs").exists()
    shutil.copytree(ROOT / "tests/stored/format_3/shared/run", "old")
    assert "earlier release" in cli("resume", "old", "seed=0,1", code=2).err
