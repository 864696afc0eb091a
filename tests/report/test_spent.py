"""Samples, tokens, FLOPs and seconds of stored runs, against formulas."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.report.runs import find_runs
from runner.report.spent import NotKnown, meter, spent
from tests.support.language import GPT, QUICK, sums
from tests.support.runs import ROOT, callback, rows

THAW = ["freezer=dynamic", "+freezer.rules={early:{regex:backbone},late:{regex:backbone,frozen:false,step:6}}"]
FIRST, HEAD = 2 * 16 * 8, 2 * 8 * 3  # the forward FLOPs of the tiny model's layers


def stored(path):
    (run,) = find_runs([path])
    return run


def why_not(path, quantity):
    assert spent(stored(path), quantity, 1) is None
    with pytest.raises(NotKnown) as caught:
        meter(stored(path), quantity)(1)
    return str(caught.value)


def test_samples_and_flops_follow_short_batches_and_a_thaw_and_a_resume_counts_nothing(train, cli, monkeypatch):
    run = train(*THAW, callback("Trip", at=3), code=143)
    monkeypatch.setattr("runner.assembly.trials.flops._sample", None)
    cli("resume", run)
    assert [spent(stored(run), "samples", step) for step in (0, 4, 5, 6, 15)] == [0, 48, 50, 62, 150]
    assert spent(stored(run), "flops", 15) == 62 * (FIRST + 2 * HEAD) + 88 * (2 * FIRST + 3 * HEAD)
    assert "no fixed number of tokens" in why_not(run, "tokens")


def test_samples_follow_a_ramp_and_dropped_batches(train):
    run = train("loader.drop_last=true", "+loader.ramp={2:20}", "trainer.max_steps=6")
    assert [spent(stored(run), "samples", step) for step in (2, 3, 6)] == [24, 44, 104]


def test_a_samplers_own_batches_are_counted():
    data = TensorDataset(torch.zeros(10, 4), torch.arange(10) % 2)
    sampler = torch.utils.data.BatchSampler(range(10), 4, drop_last=False)
    settings = [*QUICK, "loader.batch_size=2", "trainer.epochs=2", "hydra.run.dir=run"]
    runner.train(*settings, model=nn.Linear(4, 2), train=data, sampler=sampler)
    assert [spent(stored("run"), "samples", step) for step in (1, 3, 6)] == [4, 10, 20]


@pytest.mark.parametrize("more", [[], ["task.chunked=true"], ["trainer.activation_checkpointing=blocks.0$"]])
def test_a_transformer_on_a_cpu_has_the_flops_of_the_usual_formula(train, more):
    Path("text.txt").write_text("the quick brown fox " * 40)
    data = ["data=text", "data.path=text.txt", "data.context=8", "loader.batch_size=4", "trainer.max_steps=3"]
    run = stored(train(*data, *more, base=GPT))
    width, context, vocabulary = 16, 8, run.record["facts"]["vocab_size"]
    weights = 12 * width**2 + width * vocabulary
    assert spent(run, "tokens", 3) == 3 * 4 * context
    assert spent(run, "flops", 3) == 3 * 4 * context * (6 * weights + 12 * width * context)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.lstm = nn.Conv1d(4, 4, 3, padding=1, groups=4), nn.LSTM(4, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(self.depthwise(x).transpose(1, 2))[0].sum(1)


def test_grouped_convolutions_and_lstms_are_counted():
    data = TensorDataset(torch.randn(4, 4, 5), torch.arange(4) % 2)
    runner.train(*QUICK, "loader.batch_size=4", "trainer.max_steps=1", "hydra.run.dir=run", model=Mixed(), train=data)
    convolution, from_input, from_state = 2 * 4 * 3 * 5, 2 * 4 * 8, 2 * 2 * 8
    # Neither the data nor the first state needs a gradient.
    assert spent(stored("run"), "flops", 1) == 4 * (2 * convolution + 15 * from_input + 14 * from_state)
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


def test_instructions_have_samples_but_no_one_count_of_tokens_or_flops(train):
    run = train(*sums(), "data.tokenizer=bytes", "loader.batch_size=4", "trainer.max_steps=2", base=GPT)
    assert spent(stored(run), "samples", 2) == 8
    assert "differ in shape" in why_not(run, "flops") and "no fixed number" in why_not(run, "tokens")


def test_seconds_go_on_after_a_resume_without_the_pause(train, cli, monkeypatch):
    class Time:
        now = 0.0

        @classmethod
        def perf_counter(cls):
            return cls.now

    def advance(self, step):
        Time.now += 2

    monkeypatch.setattr("runner.stats.smoothing.time", Time)
    monkeypatch.setattr("runner.stats.training.TrainingStats._time", lambda self, steps: None)
    monkeypatch.setattr("runner.stats.reporter.Reporter.advance", advance)
    run = train("log.period=4", "trainer.stop_at=7", code=75)
    assert [spent(stored(run), "seconds", step) for step in (3, 7, 8)] == [6, 14, None]
    Time.now += 1000
    cli("resume", run, "trainer.stop_at=null")
    assert [row["run_seconds"] for row in rows(run, "eta")] == [2, 10, 18, 26, 30]
    assert spent(stored(run), "seconds", 15) == 30


def test_runs_of_earlier_versions_say_what_their_records_allow():
    plain, corpus = (ROOT / "tests/stored" / name for name in ("format_1/run", "format_3/corpus/run"))
    record = json.loads((plain / "run.json").read_text())
    assert spent(stored(plain), "samples", record["steps_per_epoch"]) == record["facts"]["train_samples"]
    assert "earlier version" in why_not(plain, "flops") and "earlier version" in why_not(plain, "seconds")
    logged = rows(corpus, "tokens")
    assert logged and all(spent(stored(corpus), "tokens", row["iter"] + 1) == row["tokens"] for row in logged)
