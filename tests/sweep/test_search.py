import signal
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from tests.support.processes import alive, wait_for
from tests.support.runs import TINY, callback, record

SEARCH = ["-m", *TINY, "hydra/sweeper=optuna", "optimizer.lr=tag(log,interval(0.001,1))", "optimizer=choice(sgd,adam)"]


def study(sweep):
    return optuna.load_study(study_name="runner", storage=JournalStorage(JournalFileBackend(f"{sweep}/study.log")))


def test_a_search_passes_over_failed_trials_and_resumes_to_the_same_ones(spawn):
    search = [*SEARCH, "hydra.sweeper.n_trials=7", callback("Pace", seconds=0.01), callback("Trip", at=3)]
    search += ["callbacks.trip.action=choice(SIGCONT,spoil)", "loader.batch_size=range(8,17,4)"]
    whole = spawn(*search, "hydra.sweep.dir=whole")
    whole.wait(1)
    assert "a search does not retry them" in whole.output and "To continue" not in whole.output
    trials = study("whole").trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "FAIL"} and study(
        "whole"
    ).direction.name == "MAXIMIZE"
    for trial in trials:
        run = record(f"whole/{trial.number}")
        assert run["config"]["lr_policy"]["lr"] == run["config"]["optimizer"]["lr"] == trial.params["optimizer.lr"]
        assert run["config"]["optimizer"]["_target_"].lower().endswith(trial.params["optimizer"])
        assert trial.value == (run["metrics"]["val/accuracy"] if run["status"] == "finished" else None)

    killed = spawn(*search, "hydra.sweep.dir=sweep")
    killed.until(Path("sweep/3/run.json").exists)
    family = [process.pid for process in killed.family()]
    killed.signal(signal.SIGKILL)
    wait_for(lambda: not alive(family))
    spawn("resume", "sweep", "hydra.sweeper.n_trials=8").wait(1)
    resumed = study("sweep").trials
    assert len(resumed) == 8 and [(t.params, t.value) for t in resumed[:7]] == [(t.params, t.value) for t in trials]


def test_a_range_with_a_bad_end_is_refused(spawn):
    command = spawn(*SEARCH, "ema.decay=interval(0.5,2)")
    command.wait(2)
    assert "ema.decay" in command.output and list(Path().iterdir()) == []


def test_an_interval_in_a_grid_names_the_sweeper(cli):
    error = cli("--multirun", "optimizer.lr=interval(0.01,0.1)", code=2).err
    assert "optimizer.lr" in error and "hydra/sweeper=optuna" in error
