import errno
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from runner.loader.order import Order
from tests.support.kernels import assert_released_weights
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import EVERYTHING, PARTS, ROOT, assert_close, assert_same_run, callback, record, rows, weights


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize("seed", range(8))
def test_random_configs_resume_to_the_same_bits_from_random_stops(train, cli, seed):
    rng = random.Random(seed)
    config = [
        *EVERYTHING,
        f"seed={seed}",
        f"optimizer={['sgd', 'adam', 'adamw', 'rmsprop'][seed % 4]}",
        f"trainer.precision={['fp32', 'fp16', 'bf16'][seed % 3]}",
        f"trainer.accumulate={rng.randint(1, 3)}",
        f"data.size={rng.randint(40, 60)}",
        f"loader.num_workers={rng.choice([0, 0, 1])}",
        f"loader.drop_last={rng.random() < 0.3}",
        f"checkpoint.every_steps={rng.randint(1, 6)}",
        "trainer.max_steps=16",
        callback("Census"),
        *rng.choice([["lr_policy=phases"], ["lr_policy=plateau", "lr_policy.patience=0", "lr_policy.threshold=0.5"]]),
        *rng.choice([[], ["~task", f"+task._target_={PARTS}.two_losses"]]),
    ]
    actions = dict(zip(sorted(rng.sample(range(1, 16), 2)), rng.sample(["raise", "SIGTERM"], 2), strict=True))
    first, second = (1 if action == "raise" else 143 for action in actions.values())
    run = train(
        *config, *(callback("Trip", f"t{at}", at=at, action=action) for at, action in actions.items()), code=first
    )
    cli("resume", run, code=second)
    cli("resume", run)
    whole = train(*config)
    assert_same_run(run, whole)
    assert (run / "census").read_text() == (whole / "census").read_text()
    assert record(run)["best"] == record(whole)["best"]


def test_newest_are_kept_beside_the_best(train):
    run = train(
        "checkpoint.every_steps=4",
        "checkpoint.keep=2",
        "checkpoint.prefix=net",
        "checkpoint.infix=a",
        "monitor.metric=val/loss",
        "monitor.mode=max",
    )
    assert names(run) == ["best.pt", "net_a_iter_12.pt", "net_a_iter_15.pt"]
    last, best = (torch.load(run / "checkpoints" / name, weights_only=True) for name in ("net_a_iter_15.pt", "best.pt"))
    assert (last["format"], last["step"]) == (5, 15)
    assert best["step"] == max(rows(run, "val/loss"), key=lambda row: row["val/loss"])["iter"] + 1 < 15
    assert_close(last["model"], weights(run), 0)


def test_checkpoints_are_also_saved_by_time(train):
    assert len(names(train("checkpoint.every_minutes=1e-9", "checkpoint.keep=99"))) == 16


def test_non_finite_weights_are_never_saved(train):
    run = train("checkpoint.every_steps=2", "data.val=null", callback("Trip", at=4, action="spoil"), code=1)
    assert names(run) == ["model_iter_2.pt"] and record(run)["status"] == "diverged"


@pytest.mark.parametrize("damage", ["cut", "flipped", "all"])
def test_damaged_checkpoints_are_passed_over(train, cli, damage):
    run = train("checkpoint.every_steps=4", callback("Trip", at=9), code=143)
    for path in run.glob("checkpoints/model_*" if damage == "all" else "checkpoints/*_9.pt"):
        data = path.read_bytes()
        weight = torch.load(path)["model"]["head.weight"].numpy().tobytes()
        path.write_bytes(data.replace(weight, weight[::-1]) if damage == "flipped" else data[:500])
    result = cli("resume", run)
    assert "model_iter_9.pt" in result.err and ("step 0" if damage == "all" else "after 8 steps") in result.out
    assert_same_run(run, train())


def test_resume_reads_no_skipped_sample(train, cli):
    run = train("+data.train.journal=read.txt", callback("Trip", at=12), code=143)
    Path("read.txt").unlink()
    cli("resume", run)
    fingerprinted = [0, 7, 14, 21, 28, 35, 42, 49] * 2  # the same few, however many steps are done
    assert list(map(int, Path("read.txt").read_text().split())) == fingerprinted + Order(50, 12).epoch(2)[24:].tolist()


def test_a_moved_run_resumes_from_elsewhere_with_the_users_modules(spawn, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples/own_model", "project", ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir("project")
    own = ["--config-dir", "conf", "model=mine", "data=mine", "trainer.epochs=1", "logger=none"]
    spawn(*own, "hydra.run.dir=whole").wait(0)
    spawn(*own, callback("Trip", at=5), "hydra.run.dir=run").wait(143)
    shutil.move("run", tmp_path / "moved run")
    shutil.rmtree("conf")
    monkeypatch.chdir(tmp_path)
    spawn("resume", "moved run").wait(0)
    assert_same_run("moved run", "project/whole")


def test_a_new_rate_and_momentum_take_effect_and_are_recorded(train, cli):
    run = train(*PLAIN, callback("Trip", at=6), callback("Trip", "again", at=9), code=143)
    cli("resume", run, "optimizer.lr=0.02", "optimizer.momentum=0.5", code=143)
    cli("resume", run)

    def before(step, model, optimizer):
        optimizer.param_groups[0].update({"lr": 0.02, "momentum": 0.5} if step >= 6 else {})

    assert_close(weights(run), plain_loop(before=before)[0].state_dict())
    assert [(r["step"], r["overrides"]) for r in record(run)["resumes"]] == [
        (6, ["optimizer.lr=0.02", "optimizer.momentum=0.5"]),
        (9, []),
    ]


def test_overrides_that_cannot_take_effect_are_refused_and_change_nothing(train, cli):
    run = train("lr_policy=siamfcpp", callback("Trip", at=7), code=143)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for override, reason in {
        "seed=1": "which samples",
        "loader.batch_size=8": "which samples",
        "optimizer=adam": "optimizer state",
        "+model.dropout=0.5": "this model",
        "optimizer.lr=0.3": "its own learning rates",
        "trainer.epoch=9": '"trainer.epochs"',
        "+sed=1": "nothing reads it",
        "trainer.epochs=1": "has done 7 steps",
        "data.size=49": "was 50 and is now 49",
        "hydra.run.dir=x": "new run",
    }.items():
        assert reason in cli("resume", run, override, code=2).err
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_finished_run_is_left_alone_unless_extended(train, cli):
    run = train(*PLAIN)
    before = record(run)
    assert "is finished" in cli("resume", run).out
    assert "no effect" in cli("resume", run, "optimizer.lr=0.5", code=2).err
    assert record(run) == before
    assert "from 15 to 25" in cli("resume", run, "trainer.epochs=5").err
    assert_close(weights(run), plain_loop(steps=25)[0].state_dict())


def test_early_stopping_survives_a_resume(train, cli):
    config = ["optimizer.lr=0", "early_stop.patience=3", "trainer.epochs=9"]
    run = train(*config, callback("Trip", at=12), code=143)
    cli("resume", run)
    assert record(run)["step"] == 20
    assert_same_run(run, train(*config))
    assert "early_stop.patience" in cli("resume", run, "trainer.epochs=20", code=2).err


def test_eta_is_right_at_once(train, cli):
    run = train(callback("Pace", seconds=0.02), "log.period=1", callback("Trip", at=10), code=143)
    cli("resume", run)
    times = {row["iter"]: row["time"] for row in rows(run, "time")}
    assert times[10] == pytest.approx(times[9]) and times[9] > 0.01


def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(train, cli, monkeypatch):
    save = torch.save

    def fill_up(content, file):
        if content["step"] == 8:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_up)
        run = train("checkpoint.every_steps=4", "checkpoint.keep=1", "data.val=null", code=1)
    assert "No space left" in train.result.err and "Traceback" not in train.result.err
    assert names(run) == ["model_iter_4.pt"]
    cli("resume", run)
    assert_same_run(run, train("data.val=null"))


def test_a_write_that_the_system_refuses_is_a_clear_error(spawn):
    command = spawn("trainer.max_steps=2", "logger=none", "hydra.run.dir=run", file_limit=100_000)
    command.wait(1)
    assert "Cannot write" in command.output and "Traceback" not in command.output
    assert record("run")["status"] == "failed" and names(Path("run")) == []


@pytest.mark.parametrize("file", ["run.json", "checkpoints/model_iter_7.pt"])
def test_a_newer_format_is_refused(train, cli, file):
    path = train(callback("Trip", at=7), code=143) / file
    if file == "run.json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    else:
        torch.save({"format": 99}, path)
    assert "upgrade" in cli("resume", "run0", code=2).err and path.exists()


def test_the_stored_run_of_format_1_resumes(cli):
    stored = ROOT / "tests/stored/format_1"
    shutil.copytree(stored / "run", "run")
    assert "after 7 steps" in cli("resume", "run").out
    assert_close(weights("run"), weights(stored))
    assert_released_weights("run", stored / "resumed")
    assert [row["iter"] for row in rows("run", "loss")] == [0, 5, 10, 11]
    assert cli("eval", "run").json() == pytest.approx(
        record("run")["metrics"] | {"samples": record("run")["samples"]["val"]}
    )


def test_a_run_has_the_documented_files(train):
    run = train("logger=tensorboard")
    files = {
        ".hydra",
        ".lock",
        "run.json",
        "train.log",
        "metrics.jsonl",
        "losses.bin",
        "summary.txt",
        "checkpoints",
        "model.safetensors",
        "tensorboard",
        "code",
    }
    assert {path.name for path in run.iterdir()} == files
    assert {path.name for path in (run / ".hydra").iterdir()} == {"config.yaml", "hydra.yaml", "overrides.yaml"}
    assert set(record(run)["provenance"]) == {
        "command",
        "working_dir",
        "config_dirs",
        "versions",
        "git_commit",
        "devices",
    }


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"torn")], ids=["deleted", "damaged"])
def test_final_weights_are_not_overwritten_once_the_checkpoints_are_lost(train, cli, lose):
    run = train()
    for path in (run / "checkpoints").glob("*.pt"):
        lose(path)
    before = [(run / name).read_bytes() for name in ("model.safetensors", "run.json", "metrics.jsonl")]
    assert f"init_from={run}/model.safetensors" in cli("resume", run, "trainer.epochs=30", code=2).err
    assert before == [(run / name).read_bytes() for name in ("model.safetensors", "run.json", "metrics.jsonl")]
