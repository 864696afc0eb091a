import pytest
import torch
import torch._dynamo

from runner.engine.update_rules import initial_state, rule_for
from tests.support.runs import PARTS, assert_close, assert_same_run, callback, weights


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (torch.optim.Adam, {"weight_decay": 0.1}),
        (torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
def test_update_rules_match_torch(kind, options):
    theirs = torch.randn(20)
    ours = theirs.clone()
    reference, optimizer = kind([theirs], lr=0.05, **options), kind([ours], lr=0.05, fused=True, **options)
    state = initial_state(optimizer, ours) or {"momentum_buffer": torch.zeros(20)}
    for _ in range(10):
        theirs.grad = torch.randn(20)
        rule_for(optimizer)(ours, theirs.grad, state, torch.tensor(0.05), optimizer.param_groups[0])
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_one_graph_matches_eager_at_changing_rates_and_resumes_exactly(train, cli):
    config = [
        "+model.dropout=0.2",
        "+model.batch_norm=true",
        "trainer.clip_grad_norm=0.5",
        "lr_multiplier=backbone",
        "data.size=54",
    ]
    compiled = train(*config, "trainer.compile=true")
    assert "whole step as one graph" in train.result.out and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert_close(weights(compiled), weights(train(*config)))
    stopped = train(*config, "trainer.compile=true", callback("Trip", at=7), code=143)
    cli("resume", stopped)
    assert_same_run(stopped, compiled)


@pytest.fixture
def tracing_only(monkeypatch):
    """Leave out the slow code generation, where tracing decides the result."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: compile_(function, backend="aot_eager", **rest)
    )


def test_the_graph_follows_a_callback_that_changes_the_optimizer(train, tracing_only):
    changed = callback("SetMomentum", at=4, momentum=0.3)
    assert_close(weights(train(changed, "trainer.compile=true")), weights(train(changed)))


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("trainer.accumulate=2", "trainer.accumulate"),
        ("+model.unused=true", "no part in the loss"),
        (f"model._target_={PARTS}.Branching", "branching"),
    ],
)
def test_otherwise_the_model_alone_is_compiled_with_the_reason(train, tracing_only, obstacle, reason):
    compiled = train(obstacle, "trainer.compile=true")
    (line,) = [line for line in train.result.out.splitlines() if "model alone" in line]
    assert reason in line and torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1
    assert_close(weights(compiled), weights(train(obstacle)))
