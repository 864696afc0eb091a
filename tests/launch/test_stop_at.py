"""`trainer.stop_at`."""

import pytest

import runner
from tests.support.plain import PLAIN
from tests.support.runs import EVERYTHING, TINY, assert_same_run, callback, record


def test_it_stops_with_a_checkpoint_and_a_resume_ends_as_an_unbroken_run(train, cli):
    run = train(*EVERYTHING, "trainer.stop_at=7", code=75)
    assert "Interrupted by trainer.stop_at after 7 steps" in train.result.out
    assert [record(run)[key] for key in ("status", "step", "total_steps")] == ["interrupted", 7, 15]
    assert (run / "checkpoints/model_iter_7.pt").exists() and "trainer.stop_at=7" in cli("status", run).out
    assert "give a number above 7" in cli("resume", run, "trainer.stop_at=3", code=2).err
    cli("resume", run, "trainer.stop_at=10", code=75)
    cli("resume", run, "trainer.stop_at=10")  # as a batch script repeats it
    assert_same_run(run, whole := train(*EVERYTHING))
    assert record(run)["stop_reason"] is None
    assert all(row["config"].keys() <= {"run of its seed"} for row in cli("compare", run, whole, "--json").json())


def test_replay_verify_and_a_branch_go_past_it(train, cli):
    run = train("trainer.stop_at=7", "checkpoint.every_steps=4", "checkpoint.keep=9", code=75)
    cli("resume", run)
    for step in (4, 0):
        cli("branch", run, "--step", step, f"hydra.run.dir=from{step}")
        assert_same_run(f"from{step}", run)
    assert "above 8" in cli("branch", run, "--step", 8, "trainer.stop_at=5", code=2).err
    for path in (run / "checkpoints").glob("*.pt"):
        if path.name != "model_iter_15.pt":
            path.unlink()
    assert runner.replay(run, step=12).repeats and "Steps 0 to 14: the same bits" in cli("verify", run).out


def test_a_failure_in_that_very_step_does_not_carry_the_run_past_it(train, cli):
    run = train("trainer.stop_at=7", callback("Trip", at=7, action="raise"), code=1)
    cli("resume", run, code=75)
    assert record(run)["step"] == 7


def test_at_the_end_it_stops_nothing_and_says_so(train):
    assert record(train("trainer.stop_at=15"))["status"] == "finished"
    assert "will not stop the run" in train.result.out + train.result.err


def test_python_gets_a_result_with_the_steps_so_far():
    result = runner.train("trainer.stop_at=7", "logger=none", directory="run")
    assert result.status == "interrupted"
    assert [(*row, row["iter"]) for row in result.steps()] == [("iter", "loss", step) for step in range(7)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["optimizer.lr=0.1,0.01 sweep.prune=halving sweep.prune_factor=3", "trainer.epochs=2,3 sweep.share=true"]
)
def test_a_sweep_stops_there_and_resumes_also_where_it_would_pause(spawn, kind):
    rest = [each for each in TINY if each.partition("=")[0] not in kind]
    words = kind.split()
    spawn("-m", *rest, *PLAIN, *words, "trainer.stop_at=5", "sweep.parallel=1", "hydra.sweep.dir=sweep").wait(75)
    assert record("sweep/1")["step"] == 5
    spawn("resume", "sweep").wait(0)
    assert {record(f"sweep/{job}")["status"] for job in (0, 1)} <= {"finished", "pruned"}
