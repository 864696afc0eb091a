import json
import shutil
from pathlib import Path

import pytest
import torch

import runner
from tests.support.runs import EVERYTHING, ROOT, TINY, assert_same_run, callback, record, rows
from tests.support.troubles import TEARS, tear
from tests.sweep.test_search import SEARCH, study

STOP = callback("Trip", at=7)


def without_copies(run):
    for path in Path(run).glob("checkpoints/*.pt"):
        content = torch.load(path)
        del content["record"]
        torch.save(content, path)


@pytest.mark.parametrize("how", TEARS)
def test_a_torn_record_resumes_to_the_same_bits(train, cli, how):
    run = train(*EVERYTHING, STOP, code=143)
    (run / "run.json").write_text(json.dumps(record(run) | {"later": {"key": 1}}))
    cli("resume", run, "optimizer.lr=0.01", callback("Trip", "second", at=9), code=143)
    whole = shutil.copytree(run, "whole")
    torn = tear(run / "run.json", how)
    for command in ("eval", "compare", "status"):
        result = cli(command, run, code=2 * (command == "eval"))
        assert f"runner resume {run}" in result.out + result.err
    cli("report", run, whole, "-o", "page.html")
    assert "runner resume" in Path("page.html").read_text()
    assert "Lost:" in cli("resume", run).err
    cli("resume", whole)
    assert_same_run(run, whole)
    assert (run / "run.json.damaged").read_bytes() == torn
    assert all(record(run)[key] == record(whole)[key] for key in ("later", "config", "best", "metrics", "started"))


def test_a_finished_run_is_finished_again_from_python(train):
    run = train()
    whole = shutil.copytree(run, "whole")
    tear(run / "run.json")
    assert runner.resume(run).metrics == record(whole)["metrics"]
    assert_same_run(run, whole)


@pytest.mark.parametrize("saved", [True, False])
def test_without_a_copy_the_record_comes_from_hydras_files(train, cli, saved):
    run = train(*EVERYTHING, STOP, code=143)
    before = record(run)
    without_copies(run) if saved else shutil.rmtree(run / "checkpoints")
    tear(run / "run.json")
    assert "rebuilt from .hydra/" in cli("resume", run).err
    assert_same_run(run, train(*EVERYTHING))
    assert all(record(run)[key] == before[key] for key in ("config", "links", "choices", "overrides", "threads"))


def test_a_released_run_is_rebuilt(cli):
    torn, whole = (shutil.copytree(ROOT / "tests/stored/format_1/run", name) for name in ("torn", "whole"))
    tear("torn/run.json")
    cli("resume", torn)
    cli("resume", whole)
    assert_same_run(torn, whole)


@pytest.mark.parametrize("doubt", ["optimizer.lr=0.01", "train.log", "oc.env"])
def test_a_config_that_is_in_doubt_is_refused(train, cli, doubt):
    run = train(STOP, *(["+note=${oc.env:HOME,none}"] if doubt == "oc.env" else []), code=143)
    if doubt != "oc.env":
        cli("resume", run, "optimizer.lr=0.01")
    if doubt == "train.log":
        tear(run / "train.log", "empty")
    without_copies(run)
    torn = tear(run / "run.json")
    assert doubt in (error := cli("resume", run, code=2).err) and "init_from=" in error
    assert (run / "run.json").read_bytes() == torn


@pytest.mark.parametrize("how", TEARS)
def test_torn_metrics_come_back_from_the_log(train, cli, caplog, how):
    run = train("log.period=2")
    before = rows(run, "iter")
    torn = tear(run / "metrics.jsonl", how)
    assert f"runner resume {run}" in cli("report", run).err + caplog.text
    assert "was damaged" in cli("resume", run).err
    after = rows(run, "iter")
    assert (
        after == [row if "eta" in row else pytest.approx(row, rel=1e-5) for row in before] and after[-1] == before[-1]
    )
    assert (run / "metrics.jsonl.damaged").read_bytes() == torn
    assert cli("resume", run).err == ""


def test_a_sweep_repairs_its_jobs_and_goes_on_without_one_that_it_cannot(spawn):
    spawn("-m", *TINY, "seed=0,1,2", "hydra.sweep.dir=sweep").wait(0)
    shutil.copytree("sweep", "whole")
    without_copies("sweep/1")
    shutil.rmtree("sweep/2/checkpoints")
    for job in range(3):
        tear(f"sweep/{job}/run.json")
    tear("sweep/0/metrics.jsonl", "zeros")
    command = spawn("resume", "sweep")
    command.wait(1)
    assert "the sweep's plan" in command.output and "would write over model.safetensors" in command.output
    assert record("sweep/0")["metrics"] == record("whole/0")["metrics"]
    assert_same_run("sweep/1", "whole/1")


def test_a_torn_study_is_rebuilt_and_goes_on_to_the_same_trials(spawn):
    from runner.sweep.directory import SweepDir
    from runner.sweep.search import Search

    def trials(sweep):
        return [(trial.params, trial.value) for trial in study(sweep).trials]

    spawn(*SEARCH, "hydra.sweeper.n_trials=3", "loader.batch_size=range(8,17,4)", "hydra.sweep.dir=sweep").wait(0)
    for how in TEARS:
        tear(f"{shutil.copytree('sweep', how)}/study.log", how)
        Search(SweepDir(Path(how))).run(lambda jobs, *_: list(jobs))
        assert trials(how) == trials("sweep") and Path(how, "study.log.damaged").exists()
    tear("cut/1/run.json")
    for sweep in ("cut", "sweep"):
        spawn("resume", sweep, "hydra.sweeper.n_trials=4").wait(0)
    assert trials("cut") == trials("sweep") and len(trials("cut")) == 4
