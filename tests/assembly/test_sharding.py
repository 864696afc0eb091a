from pathlib import Path

import pytest

from runner.assembly.assemble import assemble
from runner.assembly.sharding.layers import lone_layers
from runner.tensors.deferred.tensor import is_deferred
from tests.support.corpora import CORPUS, write_corpus
from tests.support.pieces import LIMITS
from tests.support.runs import PARTS, TINY, assert_close, record, task, weights

FSDP = ["trainer.parallel=fsdp", "launcher.nproc=2", "trainer.max_steps=4"]


def test_a_model_built_in_pieces_trains_as_one_built_whole(spawn, train):
    write_corpus()
    config = [*(o for o in CORPUS if o != "optimizer=adamw"), "model.dropout=0", "trainer.max_steps=4"]
    command = spawn(*config, *FSDP[:2], "model._target_=tests.support.pieces.tiny_gpt", "hydra.run.dir=fsdp")
    whole = train(base=config)
    command.wait(0)
    assert "a block at a time" in Path("fsdp/train.log").read_text()
    assert record("fsdp")["facts"]["fsdp_layers"] == ["tokens", "positions", "head"]
    assert_close(weights("fsdp"), weights(whole))


def test_a_layer_is_not_gathered_alone_if_the_model_reaches_past_its_call(cli, monkeypatch):
    for limit in LIMITS:
        monkeypatch.setattr(*limit)
    made = []
    monkeypatch.setattr("runner.assembly.plan.assemble", lambda *a: made.append(assemble(*a)) or made[0])
    write_corpus()
    cli("plan", *CORPUS, *FSDP, "model._target_=tests.support.pieces.Reads")
    assert lone_layers(made[0].experiment, made[0].probe) == ["positions"]
    assert is_deferred(made[0].experiment.model.head.weight)


@pytest.mark.parametrize("skips", ["false", "true"])
def test_ranks_that_call_different_blocks_are_stopped(spawn, skips):
    command = spawn(*TINY, *FSDP, f"model._target_={PARTS}.ByRank", f"+model.skips={skips}", "hydra.run.dir=run")
    command.wait(1)
    assert "the ranks call different blocks" in command.output


def test_a_task_may_penalise_a_blocks_whole_weight(spawn, train):
    config = [*task("penalised"), "trainer.max_steps=4", "loader.batch_size=7"]
    command = spawn(*TINY, *config, *FSDP[:2], "hydra.run.dir=fsdp")
    alone = train(*config)
    command.wait(0)
    assert_close(weights("fsdp"), weights(alone))
