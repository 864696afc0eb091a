"""`runner replay`. The expected values come from a plain PyTorch loop, or from where the fault was planted."""

import hashlib
import io
import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import runner
from runner.loader.order import Order
from runner.store.losses import read_losses
from tests.support import hidden, spikes
from tests.support.language import write_lines
from tests.support.parts import Net, blobs
from tests.support.runs import EVERYTHING, ROOT, TINY, callback, record, rows

SPIKES = spikes.__name__
PLAIN = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "optimizer.weight_decay=0", "lr_policy=constant"]
PLAIN += ["loader.shuffle=false", "trainer.clip_grad_norm=0.1"]
TWO = "launcher.nproc=2"


def replayed(cli, run, *arguments, code=0):
    return json.loads(cli("replay", run, *arguments, "--json", code=code).out.splitlines()[-1])


def contents(run):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in Path(run).rglob("*") if path.is_file()}


def plain_step(wanted):
    """Each step's loss, and of the wanted one each sample's loss and the head's three measures."""
    torch.manual_seed(0)
    model, losses = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(wanted + 1):
        images, labels = (tensor.split(12)[step % 5] for tensor in blobs(50))
        optimizer.zero_grad()
        each = F.cross_entropy(logits := model(images), labels, reduction="none")
        each.mean().backward()
        losses.append(each.mean().item())
        before = torch.cat([p.detach().flatten() for p in model.head.parameters()])
        norm = torch.cat([p.grad.flatten() for p in model.head.parameters()]).norm().item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    ratio = (torch.cat([p.flatten() for p in model.head.parameters()]) - before).norm() / before.norm()
    head = {"grad_norm": norm, "update_ratio": ratio.item(), "max_output": logits.abs().max().item()}
    return losses, {12 * (wanted % 5) + place: loss for place, loss in enumerate(each.tolist())}, head


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["trainer.accumulate=5", "checkpoint.every_steps=7"],
        ["trainer.slices=3"],
        pytest.param([TWO, "trainer.accumulate=2"], marks=pytest.mark.slow),
        pytest.param([TWO, "trainer.parallel=fsdp", "checkpoint.sharded=true"], marks=pytest.mark.slow),
        pytest.param([TWO, "trainer.slices=4"], marks=pytest.mark.slow),
        pytest.param(["trainer.compile=true"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_replay_gives_the_samples_and_layers_of_a_plain_loop(cli, spawn, more):
    arguments = *TINY, *PLAIN, *more, "hydra.run.dir=run"
    spawn(*arguments).wait(0) if TWO in more else cli(*arguments)
    before, (losses, samples, head) = contents("run"), plain_step(7)
    found = replayed(cli, "run", "--step", 7)
    assert found["loss"] == found["recorded_loss"] == pytest.approx(losses[7], abs=1e-6) and found["cause"] is None
    assert [row["index"] for row in found["samples"]] == sorted(samples, key=samples.get, reverse=True)
    assert {row["index"]: row["loss"] for row in found["samples"]} == pytest.approx(samples, abs=1e-5)
    assert found["layers"][-1].pop("name") == "head" and found["layers"][-1] == pytest.approx(head, rel=1e-3)
    assert list(read_losses(Path("run/losses.bin")).values())[:8] == pytest.approx(losses, abs=1e-6)
    assert contents("run") == before


def test_log_layers_sends_the_same_measures_and_changes_no_bit(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(*PLAIN, "log.layers=true", "log.period=7", "logger=tensorboard")
    events, head = EventAccumulator(str(run / "tensorboard")).Reload(), plain_step(7)[2]
    for kind in ("grad_norm", "update_ratio", "max_output"):
        points = {point.step: point.value for point in events.Scalars(f"layers/{kind}/head")}
        assert list(points) == [0, 7, 14] and points[7] == pytest.approx(head[kind], rel=1e-3)
    assert (run / "model.safetensors").read_bytes() == (train(*PLAIN) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_one_poisoned_sample_among_fifty_thousand_is_named(cli, spawn, ranks):
    arguments = *TINY, *spikes.poisoned(50_000, 31_337), "loader.batch_size=128", f"launcher.nproc={ranks}"
    spawn(*arguments, "hydra.run.dir=run").wait(0) if ranks > 1 else cli(*arguments, "hydra.run.dir=run")
    found = replayed(cli, "run", "--step", "worst")
    assert 31_337 in Order(50_000, 128).samples(found["step"]) and found["cause"] == "data"
    assert (found["samples"][0]["index"], found["samples"][0]["file"]) == (31_337, "blob31337.png")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rate_that_jumps_is_blamed_on_the_weights(cli, spawn, ranks):
    arguments = *TINY, *spikes.poisoned(5000), *spikes.jumping(60), "loader.batch_size=64", f"launcher.nproc={ranks}"
    spawn(*arguments, "hydra.run.dir=run").wait(0) if ranks > 1 else cli(*arguments, "hydra.run.dir=run")
    found = replayed(cli, "run")
    assert 60 < found["step"] < 66 and found["ordinary_step"] < 60 and found["cause"] == "weights"
    assert (found["rates"]["59"], found["rates"]["60"]) == (0.01, 30)


def test_a_huge_value_is_named_though_batch_norm_hides_its_loss():
    images, labels = blobs(48)
    images[30, 0, 1, 1] = -9999
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 3))
    given = {"model": model, "train": TensorDataset(images, labels)}
    runner.train(*PLAIN, "loader.batch_size=12", "trainer.epochs=1", "logger=none", directory="run", **given)
    assert "Sample 30 holds a value of size 9999." in str(runner.replay("run", step=2, **given))
    assert "holds a value" not in str(runner.replay("run", step=1, **given))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("cause", ["data", "weights"])
def test_both_causes_are_found_in_a_corpus(cli, spawn, ranks, cause):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["the cat", "a dog", "sat on", "ran to"], k=2)) + "." for _ in range(50_000)]
    if cause == "data":
        texts[31_337] = "".join(rng.choices("QXZJKVW#%&", k=120))
    write_lines("texts.jsonl", [{"text": text} for text in texts])
    config = "task=language_model model=gpt model.width=16 model.depth=1 model.heads=1 data=corpus data.context=32"
    config += (
        " data.sources.main.files=texts.jsonl data.val=null data.val_share=0 loader.batch_size=64 trainer.epochs=1"
    )
    config += " optimizer=adamw optimizer.lr=0.01 lr_policy=constant logger=none trainer.threads=1 hydra.run.dir=run"
    more = [*spikes.jumping(200), "+lr_policy.rate=0.5", "trainer.max_steps=230"] if cause == "weights" else []
    spawn(*config.split(), *more, f"launcher.nproc={ranks}", "+hydra.job.env_set.XDG_CACHE_HOME=cache").wait(0)
    found = replayed(cli, "run")
    assert found["cause"] == cause
    if cause == "data":
        assert found["samples"][0]["source"] == "main" and found["samples"][0]["text"][8:16] in texts[31_337]


def test_a_run_that_has_diverged_names_the_sample_and_the_layer(train, cli):
    run = train(*spikes.poisoned(200, 77, "nan"), code=1)
    found = replayed(cli, run)
    assert (found["samples"][0]["index"], found["cause"], found["loss"]) == (77, "data", None)
    assert found["first_not_finite"] == [found["layers"][0]["name"], "max_output"]
    assert all(math.isfinite(row["loss"]) for row in found["samples"][1:])
    text = cli("replay", run).out
    assert "blob77.png" in text and "The data is to blame" in text and len(text.splitlines()) < 50


def test_a_step_that_the_guard_skipped_can_be_replayed(train, cli):
    run = train(*spikes.poisoned(600, 77), "guard.spike=6")
    assert replayed(cli, run)["step"] in [row["iter"] for row in rows(run, "skipped") if 77 in row["samples"]]


def test_samples_that_the_task_couples_are_listed_without_losses(train, cli):
    run = train("~task", f"+task._target_={SPIKES}.in_batch_negatives", "loader.shuffle=false")
    samples = replayed(cli, run, "--step", 1)["samples"]
    assert [(row["index"], row["loss"]) for row in samples] == [(n, None) for n in range(12, 24)]
    assert "couples its samples" in cli("replay", run, "--step", 1).out


def test_batch_norm_dropout_and_hidden_state_replay_exactly(train, cli):
    run = train(*EVERYTHING, f"callbacks.own={{_target_:{hidden.__name__}.Teacher}}", "checkpoint.every_steps=6")
    for step in (0, 4, 6, 14):
        found = replayed(cli, run, "--step", step)
        assert found["loss"] == found["recorded_loss"] and found["samples"][0]["loss"] is not None


def test_each_step_gets_the_config_that_it_had(train, cli):
    run = train("checkpoint.keep=1", "data.val=null")
    cli("resume", run, "trainer.epochs=5", "optimizer.lr=0.02")
    cli("branch", run, "--step", 25, "trainer.epochs=6", "seed=3", "hydra.run.dir=branch")
    assert [stretch["until"] for stretch in record("branch")["history"]] == [15, 25]
    for step in (9, 27):
        found = replayed(cli, "branch", "--step", step)
        assert found["start"] == 0 and found["loss"] == found["recorded_loss"]


def test_the_stored_code_is_used_and_other_data_is_said(train, cli):
    source = "from tests.support.parts import *\n"
    source += "def task(m, b): return Output({'loss': %s * F.cross_entropy(m(b[0]), b[1])})"
    Path("mine_replayed.py").write_text(source % 1)
    run = train("~task", "+task._target_=mine_replayed.task")
    Path("mine_replayed.py").write_text(source % 2)
    assert replayed(cli, run, "--step", 3)["first_difference"] is None
    result = cli("replay", run, "--step", 3, "+data.train.seed=5", code=1)
    assert "data.train has changed" in result.err and "first differ at step 0" in result.out


def test_new_callbacks_run_over_past_steps(train, cli):
    norms = f"callbacks.norms={{_target_:{SPIKES}.Norms}}"
    expected, run = rows(train(norms), "head_norm")[3:9], train()
    found = replayed(cli, run, "--step", 3, "--through", 8, norms)
    assert found["logged"] == expected == rows(found["directory"], "iter")
    assert Path(found["directory"], "ended").exists() and not (run / "ended").exists()


def test_the_debugger_stops_in_the_task(train, cli, monkeypatch):
    run = train("~task", "+task._target_=tests.support.parts.two_losses", "loader.shuffle=false")
    monkeypatch.setattr("sys.stdin", io.StringIO("p 'labels', batch[1].tolist()\ncontinue\n"))
    assert "('labels', [0, 1])" in cli("replay", run, "--step", 4, "--pdb").out


def test_a_run_that_is_still_going_can_be_replayed(spawn, cli):
    pace = callback("Pace", seconds=0.01)
    going = spawn(*TINY, pace, "trainer.epochs=9999", "checkpoint.keep_every=10", "hydra.run.dir=run")
    going.until(lambda: len(read_losses(Path("run/losses.bin"))) > 30)
    found = replayed(cli, "run", "--step", 25)
    assert found["loss"] == found["recorded_loss"] and going.process.is_alive()


def test_a_run_of_an_earlier_format_replays_without_a_recorded_loss(cli):
    shutil.copytree(ROOT / "tests/stored/format_4/fitted", ".", dirs_exist_ok=True)
    found = replayed(cli, "run", "--step", 0)
    assert found["recorded_loss"] is None and found["loss"] == pytest.approx(rows("run", "loss")[0]["loss"], abs=1e-5)
    assert "before format 5" in cli("replay", "run", code=2).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--step 15", "the steps 0 to 14"),
        ("--step best", "the steps 0 to 14"),
        ("--step 5 --through 4", "from 5 to 14"),
        ("--step 5 optimizer.lr=1", "runner branch"),
    ],
)
def test_bad_arguments_are_refused(train, cli, arguments, words):
    assert words in cli("replay", train(), *arguments.split(), code=2).err


def test_python_replays_with_given_objects_and_leaves_the_model_as_it_was():
    given = {"model": Net(dropout=0.2), "train": TensorDataset(*blobs(50))}
    runner.train("trainer.max_steps=9", "logger=none", "checkpoint.every_steps=4", directory="run", **given)
    before = given["model"].head.weight.clone()
    found = runner.replay("run", step=6, **given)
    assert found.repeats and found.loss == found.recorded_loss and torch.equal(given["model"].head.weight, before)
    assert runner.verify("run", all=True, **given)
    with pytest.raises(runner.ConfigError, match="first weights were those of an object"):
        runner.replay("run", step=2, **given)
    with pytest.raises(runner.ConfigError, match="model="):
        runner.replay("run", step=6)


def test_a_resume_warns_at_the_first_step_that_it_does_not_repeat(train, cli):
    for overrides, words in (([], None), (["optimizer.lr=0.5"], "Step 6 now has the loss")):
        run = train("checkpoint.keep_every=5", "log.period=1", "data.val=null", callback("Trip", at=9), code=143)
        (run / "checkpoints/model_iter_9.pt").unlink()
        text = cli("resume", run, *overrides).err
        assert text.count("now has the loss") == bool(words) and (words or "") in text
        assert (run / "losses.bin").stat().st_size == 8 * 15
