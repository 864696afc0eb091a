"""FSDP tries the model after sharding, on the device."""

from tests.support.corpora import CORPUS, write_corpus
from tests.support.runs import assert_close, record, weights

TEXT = [*(o for o in CORPUS if o != "optimizer=adamw"), "model.dropout=0", "trainer.max_steps=2"]


def test_a_model_built_in_pieces_accumulates_to_the_weights_of_the_cpu(device, need_devices, spawn, train):
    need_devices(2)
    write_corpus()
    fsdp = [f"trainer.device={device}", "trainer.parallel=fsdp", "launcher.nproc=2", "trainer.accumulate=3"]
    command = spawn(*TEXT, *fsdp, "model._target_=tests.support.pieces.tiny_gpt", "hydra.run.dir=run")
    on_cpu = train(base=TEXT)
    command.wait(0)
    assert record("run")["facts"]["fsdp_layers"] == ["tokens", "positions", "head"]
    assert_close(weights("run"), weights(on_cpu), 1e-4)
