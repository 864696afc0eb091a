from pathlib import Path

from runner.build.assembly import assemble
from runner.build.sharding.layers import lone_layers
from runner.deferred.tensor import is_deferred
from tests.support.corpora import CORPUS, write_corpus
from tests.support.pieces import LIMITS
from tests.support.runs import assert_close, assert_same_run, callback, record, weights

FSDP = ["trainer.parallel=fsdp", "launcher.nproc=2", "trainer.max_steps=4"]


def test_a_model_built_in_pieces_trains_as_one_built_whole_and_resumes_to_its_bits(spawn):
    write_corpus()
    pieces = [*CORPUS, *FSDP, "model._target_=tests.support.pieces.tiny_gpt"]
    commands = [
        spawn(*CORPUS, *FSDP, "trainer.parallel=ddp", "hydra.run.dir=ddp"),
        spawn(*pieces, "hydra.run.dir=fsdp"),
        spawn(*pieces, callback("Trip", at=1), "hydra.run.dir=resumed"),
    ]
    for command, code in zip(commands, (0, 0, 143), strict=True):
        command.wait(code)
    spawn("resume", "resumed").wait(0)
    assert "a block at a time" in Path("fsdp/train.log").read_text()
    assert record("fsdp")["facts"]["fsdp_layers"] == ["tokens", "positions", "head"]
    assert_close(weights("fsdp"), weights("ddp"))
    assert_same_run("resumed", "fsdp")


def test_a_layer_is_not_gathered_alone_if_the_model_reaches_past_its_call(cli, monkeypatch):
    for limit in LIMITS:
        monkeypatch.setattr(*limit)
    made = []
    monkeypatch.setattr("runner.build.plan.assemble", lambda *a: made.append(assemble(*a)) or made[0])
    write_corpus()
    cli("plan", *CORPUS, *FSDP, "model._target_=tests.support.pieces.Reads")
    assert lone_layers(made[0].experiment, made[0].probe) == ["positions"]
    assert is_deferred(made[0].experiment.model.head.weight)
