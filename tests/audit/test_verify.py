import pytest
import torch

from tests.support import hidden
from tests.support.runs import EVERYTHING, TINY, callback

SAVING = ["checkpoint.every_steps=5", "trainer.val_every_steps=15"]


def test_a_sound_run_repeats_across_a_failure_and_a_resume(train, cli):
    own = f"callbacks.own={{_target_:{hidden.__name__}.Callback}}"
    run = train(*EVERYTHING, *SAVING, own, "checkpoint.keep=9", callback("Trip", at=7, action="raise"), code=1)
    cli("resume", run, "trainer.epochs=4")
    assert cli("verify", run, "--all").out.count("the same bits") == 5
    assert cli("verify", run).out.splitlines() == ["Steps 15 to 19: the same bits."]


@pytest.mark.parametrize("step", [10, 15])
@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_one_flipped_bit_is_caught(train, cli, step, part):
    run = train(*SAVING, "optimizer=adamw")
    content = torch.load(path := run / f"checkpoints/model_iter_{step}.pt", weights_only=True)
    moments = content["state"]["optimizer"]["state"]["head.weight"]["exp_avg"]
    (content["model"]["head.weight"] if part == "model" else moments).view(torch.int32)[0, 0] ^= 1 << (15 - step) * 2
    torch.save(content, path)
    text = cli("verify", run, code=1).out
    assert "model_iter_15.pt differs in" in text and (
        step == 10 or ("head.weight" in text and "1 of 24 values" in text)
    )


def test_a_bit_that_flipped_on_the_disk_is_caught(train, cli):
    path = train(*SAVING) / "checkpoints/model_iter_15.pt"
    raw = bytearray(path.read_bytes())
    raw[raw.index(torch.load(path, weights_only=True)["model"]["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(raw)
    assert "wrong checksum" in cli("verify", path.parents[1], code=1).out


@pytest.mark.slow
@pytest.mark.parametrize("more", ["trainer.parallel=fsdp checkpoint.sharded=true", " ".join(hidden.overrides())])
def test_two_ranks_repeat(spawn, cli, more):
    spawn(*TINY, *SAVING, "launcher.nproc=2", *more.split(), "hydra.run.dir=run").wait(0)
    assert "the same bits" in cli("verify", "run").out
