"""Checkpoints and weights that no process holds whole."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

import runner
from runner.checkpoint.files import read_checkpoint, write_checkpoint
from runner.checkpoint.shards import lazy_tensor
from runner.checkpoint.shards.lazy_tensor import LazyTensor
from runner.checkpoint.shards.writing import write_shards
from runner.checkpoint.weight_sources import read_weights
from runner.checkpoint.weights import write_weights
from runner.parallel.group import Group
from tests.support.runs import EVERYTHING, TINY, assert_close, assert_same_run, callback, record, weights

SHARDED = "checkpoint.sharded=true"
ADAM = [*EVERYTHING, "optimizer=adamw"]


def folders(run):
    return sorted(int(path.name.partition("-")[0]) for path in Path(run, "checkpoints/shards").iterdir())


def mixed():
    types = (torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.complex64)
    tensors = {f'é"\n{9 - i}': (torch.rand(5, 3) * 3).to(dtype) for i, dtype in enumerate(types)}
    return tensors | {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "turned": torch.rand(3, 4).T}


def test_weights_written_a_tensor_at_a_time_have_the_bytes_that_safetensors_writes():
    tensors = mixed()
    write_weights(Path("own"), tensors)
    assert Path("own").read_bytes() == save({k: v.contiguous() for k, v in tensors.items()}, {"format": "pt"})


@pytest.mark.parametrize("write", [save_file, torch.save])
def test_a_large_file_is_read_only_when_used_and_also_after_it_is_replaced(monkeypatch, write):
    monkeypatch.setattr(lazy_tensor, "LARGE", 0)
    tensors = mixed() | {"view": torch.rand(6, 2)[2:]}
    write(tensors if write is torch.save else {k: v.contiguous() for k, v in tensors.items()}, "file")
    found = read_weights(Path("file"))
    Path("file").unlink()
    assert isinstance(found["view"], LazyTensor) and type(found["view"].float()) is torch.Tensor
    assert found["view"][1:3].tolist() == tensors["view"][1:3].tolist()
    assert_close({k: v.clone() for k, v in found.items()}, tensors, 0)
    found["view"].zero_()
    assert not found["view"].any()


@pytest.mark.parametrize("extra", [[], ["checkpoint.changes_only=true"], ["optimizer._target_=torch.optim.Adafactor"]])
def test_shards_resume_to_the_bits_of_whole_files(train, cli, extra):
    config = [*EVERYTHING, "~optimizer", "+optimizer={_target_:torch.optim.AdamW,lr:0.01}", *extra]
    whole, run = train(*config), train(*config, SHARDED, callback("Trip", at=8), code=143)
    assert not (whole / "checkpoints/shards").exists()
    cli("resume", run)
    assert_same_run(run, whole)
    found, expected = (read_checkpoint(each / "checkpoints/model_iter_15.pt") for each in (run, whole))
    assert (
        isinstance(found["model"]["head.weight"], LazyTensor)
        and found["model"]._metadata == expected["model"]._metadata
    )
    assert_close({k: v.clone() for k, v in found["model"].items()}, expected["model"], 0)


def test_a_large_whole_checkpoint_resumes_and_branches_from_its_file(train, cli, monkeypatch):
    whole, run = train(*ADAM), train(*ADAM, callback("Trip", at=8), code=143)
    monkeypatch.setattr(lazy_tensor, "LARGE", 0)
    state = read_checkpoint(run / "checkpoints/model_iter_8.pt")["state"]
    assert isinstance(state["optimizer"]["state"]["head.weight"]["exp_avg"], LazyTensor)
    cli("branch", run, "callbacks.trip=null", "hydra.run.dir=twig")
    cli("resume", run)
    for each in (run, "twig"):
        assert_same_run(each, whole)
    assert not (run / "checkpoints/shards").exists()


def test_every_reader_takes_shards_and_a_branch_outlasts_its_parent(train, cli):
    config = [*ADAM, "checkpoint.keep_every=4", "checkpoint.keep=1", "checkpoint.every_steps=1"]
    whole, run = train(*config), train(*config, SHARDED)
    beaten = (int(path.stem.removeprefix("best_")) for path in whole.glob("checkpoints/best_*.pt"))
    assert folders(run) == sorted({4, 8, 12, 15, record(whole)["best"]["step"], *beaten})
    assert cli("eval", run, "--best").json()["val/loss"] == cli("eval", whole, "--best").json()["val/loss"]
    started = [train(f"init_from={each}/checkpoints/model_iter_8.pt", "trainer.max_steps=1") for each in (run, whole)]
    assert_same_run(*started)
    cli("branch", run, "--step", 12, callback("Trip", at=13), "hydra.run.dir=twig", code=143)
    shutil.rmtree(run)
    Path("twig/run.json").write_text("{")
    cli("resume", "twig")
    assert_same_run("twig", whole)
    assert_close(*(runner.load(each, best=True).model.state_dict() for each in ("twig", whole)), 0)


@pytest.mark.parametrize("damage", ["flipped", "short", "missing", "index"])
def test_a_damaged_shard_is_passed_over_and_an_unfinished_folder_removed(train, cli, damage):
    config = ["data.val=null", "checkpoint.every_steps=4"]
    whole, run = train(*config), train(*config, SHARDED, callback("Trip", at=8), code=143)
    shard = next(run.glob("checkpoints/shards/8-*/*"))
    shutil.copytree(shard.parent, run / "checkpoints/shards/9-killed")
    content = shard.read_bytes()
    if damage == "missing":
        shard.unlink()
    elif damage == "index":
        (run / "checkpoints/model_iter_8.pt").write_bytes(b"PK")
    else:
        shard.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flipped" else b""))
    cli("resume", run)
    assert "Passing over" in (run / "train.log").read_text() and record(run)["resumes"][0]["step"] == 4
    assert_same_run(run, whole)
    assert folders(run) == [8, 8, 12, 15] and (run / "checkpoints/model_iter_8.pt.damaged").exists()


def test_a_full_disk_fails_the_run_and_leaves_the_earlier_shards(train, cli, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = train("data.val=null", SHARDED, callback("Trip", at=4), code=143)
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save", full)
        cli("resume", run, code=1)
    assert "Free some disk space" in record(run)["error"] and folders(run) == [4]
    cli("resume", run)


def test_the_shards_of_three_ranks_resume_on_one(train, cli, spawn):
    config = [*ADAM, "model.batch_norm=false", "model.dropout=0", "+model.classes=4"]  # The third rank has no rows.
    ranks = [SHARDED, "launcher.nproc=3", "trainer.parallel=fsdp", callback("Trip", at=8), "hydra.run.dir=run"]
    spawn(*TINY, *config, *ranks).wait(143)
    assert len(list(Path("run").glob("checkpoints/shards/9-*/*"))) == 3
    cli("resume", "run", "launcher.nproc=1")
    assert_close(weights("run"), weights(train(*config)))


def test_tied_and_strided_weights_go_into_shards():
    tied = torch.rand(4, 3)
    model = {"in": tied, "out": tied, "conv": torch.rand(2, 3, 2, 2).to(memory_format=torch.channels_last)}
    content = write_shards(Path(), {"format": 3, "step": 1, "model": model, "state": {}}, Group())
    write_checkpoint(Path("one.pt"), content)
    assert_close({k: v.clone() for k, v in read_weights(Path("one.pt")).items()}, model, 0)
