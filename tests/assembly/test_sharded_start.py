"""What FSDP does before the first step, and what a rank holds between the passes of one."""

import json
from pathlib import Path

import pytest

from tests.support.corpora import CORPUS, write_corpus
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, weights

FSDP = ["trainer.parallel=fsdp", "launcher.nproc=2"]
PIECES = "tests.support.pieces"
TEXT = [*(o for o in CORPUS if o != "optimizer=adamw"), "model.dropout=0", "trainer.max_steps=2"]
ACCUMULATING = ["trainer.accumulate=3", "trainer.max_steps=4"]
NOTING = [*TINY, *FSDP, *ACCUMULATING, f"model._target_={PIECES}.Accumulating"]


def test_the_host_makes_one_pass_with_one_sample(spawn, cli):
    write_corpus()
    spawn(*TEXT, *FSDP, f"model._target_={PIECES}.tiny_noting", "hydra.run.dir=run").wait(0)
    assert [Path(f"whole{rank}.txt").read_text() for rank in (0, 1)] == ["1\n", "1\n"]
    assert record("run")["facts"]["fsdp_layers"] == ["tokens", "positions", "head"]
    assert record("run")["metrics"]["val/low/loss"] > 0


def test_a_model_that_cannot_run_on_the_host_trains_and_has_its_summary(spawn, train):
    write_corpus()
    command = spawn(*TEXT, *FSDP, f"model._target_={PIECES}.tiny_needs_sharding", "hydra.run.dir=run")
    alone = train(base=TEXT)
    command.wait(0)
    assert "no kernel for this device" in command.output
    assert_close(weights("run"), weights(alone))
    assert record("run")["metrics"] == pytest.approx(record(alone)["metrics"], rel=1e-4)
    assert layer_rows("run") and layer_rows("run") == layer_rows(alone)


def layer_rows(run):
    return Path(run, "summary.txt").read_text().partition("Input size")[0]


def test_a_validation_batch_that_fails_ends_the_run_before_its_first_step(spawn):
    command = spawn(*TINY, *FSDP, "model._target_=tests.support.parts.TrainingOnly", "hydra.run.dir=run")
    command.wait(1)
    assert "AssertionError" in command.output and not Path("run/metrics.jsonl").exists()


def test_each_pass_leaves_only_a_share_of_its_gradient(spawn, train):
    command = spawn(*NOTING, "hydra.run.dir=run")
    alone = train(*ACCUMULATING)
    command.wait(0)
    assert Path("reduced1.txt").read_text() == "011" * 4
    assert_close(weights("run"), weights(alone))


@pytest.mark.parametrize("is_earlier", [False, True], ids=["new", "earlier release"])
def test_a_resume_keeps_the_order_of_summation(spawn, is_earlier):
    spawn(*NOTING, callback("Trip", at=1), "hydra.run.dir=run").wait(143)
    if is_earlier:
        content = record("run")
        del content["facts"]["fsdp_reduces_each_pass"]
        Path("run/run.json").write_text(json.dumps(content))
    Path("reduced1.txt").unlink()
    steps_left = 4 - record("run")["step"]
    spawn("resume", "run").wait(0)
    assert steps_left and Path("reduced1.txt").read_text() == ("000" if is_earlier else "011") * steps_left
    assert ("fsdp_reduces_each_pass" in record("run")["facts"]) != is_earlier
    if not is_earlier:
        spawn(*NOTING, "hydra.run.dir=whole").wait(0)
        assert_same_run("run", "whole")
