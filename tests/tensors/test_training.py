from pathlib import Path

import pytest

from tests.assembly.test_sharding import FSDP
from tests.support.corpora import CORPUS, write_corpus
from tests.support.runs import assert_close, assert_same_run, callback, record, weights


@pytest.mark.slow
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
