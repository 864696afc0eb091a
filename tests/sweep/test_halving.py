import csv
import signal
import statistics
from pathlib import Path

import pytest

from runner.config.clock import Clock, Rung
from tests.support.processes import alive, wait_for
from tests.support.runs import TINY, assert_same_run, callback, record, rows

BASE = [*TINY, "trainer.epochs=9", "+model.dropout=0.2", "monitor.metric=val/loss"]
RATES = [0.0001, 0.003, 0.03, 0.1]
GRID = ["-m", *BASE, "sweep.prune=halving", f"optimizer.lr={','.join(map(str, RATES))}", "seed=0,1"]


def at(run, step):
    return next(row["val/loss"] for row in rows(run, "val/loss") if row["iter"] == step - 1)


def kill_when(command, condition):
    command.until(condition)
    family = [process.pid for process in command.family()]
    command.signal(signal.SIGKILL)
    wait_for(lambda: not alive(family))


def board(sweep):
    return [row[:4] for row in csv.reader(Path(sweep, "leaderboard.csv").read_text().splitlines())]


@pytest.mark.parametrize(
    ("clock", "every", "steps"),
    [
        ((900, 100), None, [100, 300]),
        ((30, 10), None, [10, 20]),
        ((20, 10), None, [10, 20]),
        ((1000, 7), 50, [100, 350]),
    ],
)
def test_rungs_are_validations_near_a_ninth_and_a_third(clock, every, steps):
    assert [Rung(number, 3).step(Clock(*clock), every) for number in range(2)] == steps


def test_the_best_settings_go_on_with_the_bits_of_runs_alone_whatever_the_kills(spawn, train, cli):
    alone = [train(f"optimizer.lr={lr}", f"seed={seed}", base=BASE) for lr in RATES for seed in (0, 1)]

    def best(settings, step, count):
        return sorted(settings, key=lambda n: statistics.fmean(at(run, step) for run in alone[2 * n : 2 * n + 2]))[
            :count
        ]

    second = best(range(4), 5, 2)
    (winner,) = best(second, 15, 1)
    expected = [45 if n // 2 == winner else 15 if n // 2 in second else 5 for n in range(8)]
    whole = spawn(*GRID, "hydra.sweep.dir=whole")
    whole.wait(0)
    assert f"6 of 8 jobs were pruned, so the sweep took {sum(expected)} of 360 steps" in whole.output
    killed = spawn(*GRID, "sweep.parallel=2", "hydra.sweep.dir=sweep")
    kill_when(killed, lambda: "after rung 1" in killed.output)
    spawn("resume", "sweep").wait(0)
    assert board("sweep") == board("whole")
    for sweep in ("whole", "sweep"):
        found = [(record(f"{sweep}/{n}")["status"], record(f"{sweep}/{n}")["step"]) for n in range(8)]
        assert found == [("finished" if step == 45 else "pruned", step) for step in expected]
        assert_same_run(f"{sweep}/{2 * winner}", alone[2 * winner])
    pruned = expected.index(5)
    cli("resume", f"whole/{pruned}")
    assert_same_run(f"whole/{pruned}", alone[pruned])


def test_a_killed_job_is_tried_again_and_one_that_diverges_is_out(spawn):
    trips = [callback("Trip", at=3), "callbacks.trip.action=spoil,SIGKILL"]
    spawn("-m", *BASE, "sweep.prune=halving", *trips, "hydra.sweep.dir=sweep").wait(1)
    assert [record(f"sweep/{n}")["status"] for n in range(2)] == ["diverged", "finished"]


def test_a_search_scores_each_trial_by_the_mean_of_its_repeats_and_is_pruned(spawn):
    from tests.sweep.test_search import study

    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optimizer.lr=tag(log,interval(0.001,0.3))"]
    spawn("-m", *BASE, *search, "seed=0,1", "sweep.prune=halving", "hydra.sweep.dir=sweep").wait(0)
    trials = study("sweep").trials
    for trial in trials:
        jobs = [f"sweep/{2 * trial.number + seed}" for seed in (0, 1)]
        found = [(record(job)["config"]["seed"], record(job)["config"]["optimizer"]["lr"]) for job in jobs]
        assert found == [(seed, trial.params["optimizer.lr"]) for seed in (0, 1)] and "seed" not in trial.params
        assert trial.value == statistics.fmean(at(job, 5) for job in jobs)
        is_best = trial.value == min(other.value for other in trials)
        assert {record(job)["status"] for job in jobs} == {"finished" if is_best else "pruned"}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["trainer.epochs=1"], "validates only after all of its 5 steps"),
        (["sweep.share=true"], "Choose one"),
        (["sweep.over=[sed]"], 'Did you mean "seed"'),
    ],
)
def test_what_cannot_be_pruned_is_refused_before_any_job(spawn, extra, words):
    command = spawn("-m", *BASE, "sweep.prune=halving", "optimizer.lr=0.1,0.2", *extra, "hydra.sweep.dir=sweep")
    command.wait(2)
    assert words in command.output and not Path("sweep").exists()
