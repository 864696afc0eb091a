import pytest
import torch
import torch._dynamo

import runner
from runner.engine.compiling.update_rules import initial_state, rule_for
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import PARTS, TINY, assert_close, assert_same_run, callback, rows, task, weights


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
    # Another job of a sweep finds the code on the disk.
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    train(*config, "trainer.compile=true", "optimizer.lr=0.03", "seed=1", "trainer.max_steps=1")
    found = torch._dynamo.utils.counters["inductor"]
    assert (found["fxgraph_cache_hit"], found["fxgraph_cache_miss"]) == (1, 0)


@pytest.fixture
def tracing_only(monkeypatch):
    """Leave out the slow code generation, where tracing decides the result."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: compile_(function, **rest | {"backend": "aot_eager"})
    )


def test_the_graph_follows_a_callback_that_changes_the_optimizer(train, tracing_only):
    changed = callback("SetMomentum", at=4, momentum=0.3)
    assert_close(weights(train(changed, "trainer.compile=true")), weights(train(changed)))


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        (f"model._target_={PARTS}.Replacing", "the buffer seen is replaced"),
        (f"model._target_={PARTS}.Hooked", "a hook on its gradient"),
        ("+model.unused=true", "no part in the loss"),
        (f"model._target_={PARTS}.Branching", "branching"),
    ],
)
def test_otherwise_the_model_alone_is_compiled_with_the_reason(train, tracing_only, obstacle, reason):
    compiled = train(obstacle, "trainer.compile=true")
    (line,) = [line for line in train.result.out.splitlines() if "model alone" in line]
    assert reason in line and torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1
    assert_close(weights(compiled), weights(train(obstacle)))


@pytest.mark.parametrize(
    "more",
    [
        ["trainer.accumulate=5", "trainer.clip_grad_norm=0.5", "ema.decay=0.9", "+model.dropout=0.2"],
        ["optimizer=rmsprop", "optimizer.lr=0.01", "guard.nonfinite=skip"],
        ["trainer.accumulate=2", "trainer.precision=fp16"],
        ["trainer.accumulate=6", "data.val=null", *task("masked")],
    ],
    ids=["accumulation", "rmsprop", "fp16", "counts"],
)
def test_the_graph_stays_with_other_features_and_matches_eager(train, tracing_only, more):
    compiled = train(*more, "log.period=1", "trainer.compile=true")
    assert "as one graph" in train.result.out and "alone" not in train.result.out
    eager, tolerance = train(*more, "log.period=1"), 1e-3 if "trainer.precision=fp16" in more else 1e-5
    assert_close(weights(compiled), weights(eager), tolerance)
    losses = ([row["loss"] for row in rows(run, "loss")] for run in (compiled, eager))
    assert next(losses) == pytest.approx(next(losses), abs=tolerance)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_batch_in_which_nothing_counts_gives_eagers_weights(train, tracing_only, passes):
    config = ["~task", "+task._target_=tests.support.on_device.ignoring", "data.val=null", "loader.shuffle=false"]
    config += [f"loader.batch_size={2 * passes}", f"trainer.accumulate={passes}", "trainer.max_steps=6"]
    compiled = train(*config, "trainer.compile=true")
    assert "as one graph" in train.result.out and "alone" not in train.result.out
    assert_close(weights(compiled), weights(train(*config)))


def test_two_ranks_keep_the_graph_and_give_a_plain_loops_weights(spawn):
    config = [*TINY, *PLAIN, "trainer.compile=true", "launcher.nproc=2", "trainer.clip_grad_norm=0.5"]
    command = spawn(*config, callback("TracingOnly"), "trainer.accumulate=2", "hydra.run.dir=run")
    command.wait(0)
    assert "as one graph" in command.output and "alone" not in command.output
    assert_close(weights("run"), plain_loop(clip=0.5)[0].state_dict())


def test_changing_lengths_stop_compiling_and_match_eager(tracing_only):
    def run(name, *more):
        torch.manual_seed(0)
        data = [torch.randint(5, (3 + number // 4,)) for number in range(24)]
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
        config = ["task=language_model", "loader.batch_size=4", "loader.shuffle=false", "trainer.epochs=1", *more]
        config += ["logger=none", "trainer.device=cpu"]
        return runner.train(*config, model=model, train=[(row[:-1], row[1:]) for row in data], directory=name)

    compiled = run("compiled", "trainer.compile=true")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4  # for three of the six, and then for any
    assert "alone" not in (compiled.directory / "train.log").read_text()
    assert_close(compiled.model.state_dict(), run("eager").model.state_dict())


def test_a_large_models_graph_leaves_the_update_out(train, tracing_only, monkeypatch):
    monkeypatch.setattr("runner.engine.compiling.step._SMALL", 10)
    compiled = train("trainer.compile=true")
    assert "pass as one graph" in train.result.out
    assert_close(weights(compiled), weights(train()))


def test_a_draw_from_pythons_random_gives_eagers_weights(train):
    config = [f"model._target_={PARTS}.Jittering", "trainer.max_steps=4"]
    compiled = train(*config, "trainer.compile=true")
    assert "leaves a graph eager" in train.result.err
    assert_close(weights(compiled), weights(train(*config)))
