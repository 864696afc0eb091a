import pytest

from tests.support.runs import TINY, callback, record

LIMIT = "trainer.max_minutes=1e-9"
SWEEP = ["-m", *TINY, "sweep.parallel=1", "hydra.sweep.dir=sweep"]


@pytest.mark.parametrize("jobs", [["seed=0,1"], ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "seed=0,1"]])
def test_jobs_out_of_time_are_interrupted_and_the_sweep_exits_75(spawn, jobs):
    spawn(*SWEEP, *jobs, LIMIT, "trainer.max_steps=2", "sweep.fail_fast=true").wait(75)
    assert [record(f"sweep/{job}")["status"] for job in (0, 1)] == ["interrupted"] * 2
    spawn("resume", "sweep").wait(0)


def test_a_job_that_a_signal_stopped_is_not_out_of_time(spawn):
    spawn(*SWEEP, LIMIT, callback("Trip", at=1), "callbacks.trip.at=1,99").wait(1)
    assert [record(f"sweep/{job}")["status"] for job in (0, 1)] == ["interrupted"] * 2
