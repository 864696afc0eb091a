import json
import random
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import runner
from runner.loader.iterable.checksum import checksum
from runner.loader.iterable.copies import fresh_copy
from tests.support import streams
from tests.support.parts import Net
from tests.support.runs import PARTS, TINY, assert_close, assert_same_run, record, rows, weights

STREAMS = "tests.support.streams"
NOTING = ["~task", f"+task._target_={STREAMS}.noting"]
API = ["loader.batch_size=12", "trainer.threads=1", "trainer.device=cpu", "logger=none", "lr_policy=constant"]
NOISY = ["+model.dropout=0.2", "data.augment.flip=true", "checkpoint.keep_every=20"]


def stream(kind, split="train", **arguments):
    fields = "".join(f",{key}:{value}" for key, value in arguments.items())
    return [f"~data.{split}", f"+data.{split}={{_target_:{STREAMS}.{kind}{fields}}}"]


def seen(directory):
    steps = defaultdict(list)
    for path in sorted(Path(directory).glob("seen*")):
        for step, *numbers in (map(int, line.split()) for line in path.read_text().splitlines()):
            steps[step] += numbers
    return [sorted(steps[step]) for step in sorted(steps)]


def cut(*passes, size=12):
    return [sorted(numbers[at : at + size]) for numbers in map(list, passes) for at in range(0, len(numbers), size)]


def shuffled(size, passes):
    return [random.Random(epoch).sample(range(size), size) for epoch in range(passes)]


def log(directory):
    return Path(directory, "train.log").read_text()


def branch(cli, run, step, *overrides, code=0):
    directory = Path(f"branch{len(list(Path().glob('branch*')))}").absolute()
    result = cli("branch", run, "--step", step, *overrides, f"hydra.run.dir={directory}", code=code)
    return result if code else directory


def test_a_stream_trains_as_in_a_plain_loop():
    model, plain = Net(), Net()
    plain.load_state_dict(model.state_dict())
    options = ["optimizer.lr=0.1", "optimizer.momentum=0", "optimizer.weight_decay=0", "lr_policy.warmup_steps=0"]
    result = runner.train(*API, *options, "trainer.max_steps=6", model=model, train=streams.Plain(30), directory="run")
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(2):
        for images, labels in DataLoader(streams.Plain(30), 12):
            optimizer.zero_grad()
            F.cross_entropy(plain(images), labels).backward()
            optimizer.step()
    assert_close(weights("run"), plain.state_dict())
    assert result.evaluate(streams.Plain(7))["val/accuracy"] >= 0


@pytest.mark.parametrize("options", ["", "loader.num_workers=2 trainer.accumulate=3", "loader=multi_epoch"])
def test_each_pass_gives_every_sample_once(train, options):
    run = train(*NOTING, *stream("Shuffled", size=30), "trainer.max_steps=9", *options.split())
    assert seen(run) == cut(*shuffled(30, 3))
    assert "has ended after 30 samples" in log(run)


def test_a_length_gives_epochs_and_a_wrong_one_loses_nothing(train):
    run = train(*NOTING, *stream("Sized", size=30), "loader.drop_last=true", "lr_policy.warmup_epochs=1")
    assert seen(run) == cut(range(24)) * 3
    assert [row["iter"] for row in rows(run, "val/loss")] == [1, 3, 5]
    assert "begins with the same samples" in log(run)
    run = train(*NOTING, *stream("Sized", size=40, stated=24))
    assert seen(run) == cut(range(40), range(24))
    assert "does not end after the 24 samples" in log(run)


@pytest.mark.parametrize(
    ("kind", "size", "said"),
    [
        ("Shuffled", 100, "by replaying"),
        ("Seeking", 300, "from its saved state"),
        ("Slipping", 300, "its saved state gives other samples"),
        ("Once", 500, "by replaying"),
    ],
)
def test_a_resume_gives_the_same_bits_with_other_workers(train, cli, kind, size, said):
    options = [*stream(kind, size=size, noise=0.1), "trainer.max_steps=30", "seed=3", *NOISY]
    run = train(*options, "loader.num_workers=1")
    resumed = branch(cli, run, 20, "loader.num_workers=0")
    assert_same_run(resumed, run)
    assert said in log(resumed)


def test_its_own_state_spares_reading_the_stream_again(train, cli):
    run = train(*stream("Seeking"), "trainer.max_steps=41", "checkpoint.keep_every=40", "+model.classes=3")
    streams.reads.clear()
    branch(cli, run, 40)
    assert not set(streams.reads) & set(range(60, 300))
    assert max(streams.reads) == 41 * 12 - 1


def test_a_run_that_ended_with_its_pass_goes_on_with_the_next(train, cli):
    run = train(*NOTING, *stream("Shuffled", size=36), "trainer.max_steps=3")
    cli("resume", run, "trainer.max_steps=6", "trainer.accumulate=2", "loader.num_workers=1")
    assert seen(run) == cut(*shuffled(36, 2))


def test_ranks_share_each_batch_also_when_they_change(train, cli, spawn):
    options = [*NOTING, *stream("Shuffled", size=30), *stream("Plain", "val", size=25), "trainer.max_steps=4"]
    spawn(*TINY, *options, "launcher.nproc=2", "loader.num_workers=1", "hydra.run.dir=run").wait(0)
    assert record("run")["metrics"]["val/number"] == pytest.approx(12)
    cli("resume", "run", "trainer.max_steps=9", "launcher.nproc=1", "loader.num_workers=0")
    assert seen("run") == cut(*shuffled(30, 3))


@pytest.mark.parametrize(("start", "code"), [(0, 2), (40, 1)])
def test_sharding_by_rank_is_noticed(spawn, start, code):
    command = spawn(*TINY, *stream("ByRank", start=start), "trainer.max_steps=6", "launcher.nproc=2")
    command.wait(code)
    assert "take out any sharding by rank" in command.output


@pytest.mark.parametrize(("buffer", "said"), [(0, "from its saved state"), (50, "by replaying")])
def test_a_hugging_face_stream_resumes_with_its_shuffle_buffer(buffer, said, tmp_path):
    datasets = pytest.importorskip("datasets")
    for shard in range(3):
        lines = (json.dumps({"n": n}) for n in range(shard * 100, shard * 100 + 100))
        Path(f"{shard}.jsonl").write_text("\n".join(lines))
    data = datasets.IterableDataset.from_json([str(tmp_path / f"{n}.jsonl") for n in range(3)], cache_dir="cache")
    data = data.shuffle(seed=1, buffer_size=buffer) if buffer else data
    given = {
        "train": data,
        "task": streams.noting,
        "collate": lambda items: torch.utils.data.default_collate([streams.sample(item["n"]) for item in items]),
    }
    runner.train(*API, "trainer.max_steps=15", "loader.num_workers=2", model=Net(), directory="run", **given)
    runner.resume("run", "trainer.max_steps=50", "loader.num_workers=0", model=Net(), **given)
    assert data.epoch == 0
    passes = [[item["n"] for item in data.set_epoch(epoch) or data] for epoch in range(2)]
    assert seen("run") == cut(*passes)
    assert said in log("run")


def test_a_stream_that_does_not_repeat_itself_is_reported(train, cli):
    run = train(*NOTING, *stream("Unrepeatable", size=60), "trainer.max_steps=5")
    assert sorted(number for step in seen(run) for number in step) == list(range(60))
    assert "is not reproducible: two readings" in log(run)
    cli("resume", run, "trainer.max_steps=6")
    assert "may come twice or not at all" in log(run)


@pytest.mark.parametrize(("at", "batch"), [(2, [0, 1, 3, 4, 5, 5, *range(6, 12)]), (40, list(range(48, 60)))])
def test_a_changed_stream_is_refused_until_accepted(train, cli, at, batch):
    run = train(*NOTING, *stream("Edited", at=at, size=100), "trainer.max_steps=4")
    Path("edited").touch()
    assert "--accept-data" in cli("resume", run, "trainer.max_steps=5", code=2).err
    cli("resume", run, "trainer.max_steps=5", "--accept-data")
    assert seen(run)[-1] == batch


def test_a_stream_that_reading_uses_up_loses_no_sample(train):
    run = train(*NOTING, *stream("Once", size=48), "data.val=null", "trainer.max_steps=5", code=1)
    assert seen(run) == cut(range(48))
    assert "used up" in train.result.err + train.result.out


def test_its_draws_leave_the_model_alone(train):
    options = ["+model.dropout=0.5", "trainer.max_steps=4"]
    drawing = train(*options, *stream("Plain", size=30, noise=1e-30))
    assert_close(weights(drawing), weights(train(*options, *stream("Plain", size=30))), 1e-12)


def test_validation_and_test_score_each_sample_once(train, cli, monkeypatch):
    monkeypatch.setattr("runner.assembly.data.iterable.MOST_SCORED", 100)
    sets = f"+data.val={{a:{{_target_:{STREAMS}.Plain,size:13}},b:{{_target_:{STREAMS}.Plain}}}}"
    options = [*NOTING, "~data.val", sets, stream("Plain", "test", size=41)[1], "loader.num_workers=1"]
    run = train(*options, "trainer.val_batches=2")
    means = {"val/a/number": 6, "val/b/number": 11.5, "test/number": 20}
    assert {name: record(run)["metrics"][name] for name in means} == pytest.approx(means)
    assert record(run)["samples"] == {"val": 37, "test": 41}
    assert json.loads(cli("eval", run).out.splitlines()[-1])["samples"] == 37
    train(*options, code=2)
    assert "trainer.val_batches" in train.result.err


def test_the_other_commands_take_a_stream(train, cli):
    options = ["model=mlp", *stream("Plain", size=40), "data.val=null", "trainer.max_steps=4"]
    base = [option for option in TINY if option != "model=net"]
    run = train(*options, base=base)
    assert {name: record(run)["facts"][name] for name in ("input_shape", "num_classes")} == {
        "input_shape": [1, 4, 4],
        "num_classes": 3,
    }
    cli("export", run)
    assert "stream with no length" in " ".join(cli("plan", *base, *options).out.split())
    cli("find-lr", *base, *options, "--steps", 10)


def test_sizes_from_an_endless_stream_say_what_they_were_measured_on(train, monkeypatch):
    monkeypatch.setattr("runner.loader.iterable.stream.MEASURED", 50)
    run = train(*stream("Plain"), "task.class_weights=balanced", "trainer.max_steps=1")
    assert record(run)["facts"]["class_weights"] == pytest.approx([50 / 3 / 17, 50 / 3 / 17, 50 / 3 / 16])
    assert "first 50 samples" in log(run)


def test_tokens_give_the_length_where_every_batch_is_full(train, monkeypatch):
    monkeypatch.setattr(streams.Plain, "tokens_per_sample", 16, raising=False)
    options = [*stream("Plain", size=30), "trainer.max_tokens=900"]
    last = rows(train(*options, "loader.drop_last=true"), "tokens")[-1]
    assert (last["iter"], last["tokens"]) == (4, 5 * 12 * 16)
    train(*options, code=2)
    assert "loader.drop_last=true" in train.result.err


def test_debugging_takes_a_stream(train):
    options = [*NOTING, *stream("Plain"), "trainer.max_steps=5"]
    assert seen(train(*options, "debug=smoke")) == cut(range(48))
    assert seen(train(*options, "debug=overfit")) == cut(range(12)) * 5


def test_the_guard_names_places_in_the_pass(train):
    run = train(*stream("Poisoned"), "trainer.max_steps=4", "guard.nonfinite=skip", "loader.num_workers=1")
    assert [(row["iter"], row["samples"]) for row in rows(run, "skipped")] == [(2, list(range(24, 36)))]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hung_stream_is_named(train, workers):
    options = ["trainer.max_steps=5", "launcher.timeout_minutes=0.02", f"loader.num_workers={workers}"]
    run = train(*stream("Hanging"), *options, code=1)
    assert "hangs in sample 40 of the training data (Hanging), for the batch of step 3" in record(run)["error"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("trainer.max_steps=null", "trainer.max_steps is needed"),
        ("trainer.max_tokens=100", "tokens_per_sample"),
        ("sampler=balanced", "picks samples by index"),
        ("data.folds=2 data.fold=0", "data.folds"),
        ("loader=in_memory", "loader=default"),
        ("loader.batch_size=40 loader.drop_last=true", "30 training samples"),
        ("data.train.size=0", "empty"),
        ("lr_policy.warmup_epochs=1", "lr_policy.warmup_epochs counts in epochs"),
        ("lr_policy=multistep lr_policy.milestone_epochs=[1]", "counts in epochs"),
        ("lr_policy=phases lr_policy.phases=[{kind:constant,epochs:1}]", "counts in epochs"),
        (
            "lr_policy=torch lr_policy.interval=epoch lr_policy.scheduler._target_=torch.optim.lr_scheduler.LinearLR",
            "counts in epochs",
        ),
        ("freezer=dynamic +freezer.rules={a:{regex:head,epoch:1}}", "freezer.rules.a.epoch counts"),
        (" ".join(stream("Once", "val", size=40)), "used up"),
        (f"~data.train +data.train={{_target_:{PARTS}.Stream,size:many}}", "data.train"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(train, options, said):
    train(*stream("Plain", size=30), "trainer.max_steps=4", *options.split(), code=2)
    assert said in train.result.err


def test_checksums_tell_samples_of_any_kind_apart():
    @dataclass(slots=True)
    class Own:
        value: object

    def kinds(n):
        arrays = [torch.tensor(n).bfloat16(), torch.eye(3)[:, n], torch.eye(3)[n].to_sparse(), np.array([n])]
        plain = [f"{n}/x", {"a": [n, 0.5]}, [0, torch.tensor(n)], {n}, Path(f"a{n}"), np.array([n, "a"], dtype=object)]
        return [checksum(Own([kind, threading.Lock()]), 0) for kind in (*arrays, *plain)]

    assert kinds(1) == kinds(1)
    assert all(one != two for one, two in zip(kinds(1), kinds(2), strict=True))


def test_a_copy_shares_a_memory_map_and_a_model():
    data = streams.Plain()
    data.parts = {"tokens": np.memmap("tokens", mode="w+", shape=8), "model": Net(), "order": np.arange(3)}
    copied = fresh_copy(data).parts
    assert [name for name, part in data.parts.items() if copied[name] is part] == ["tokens", "model"]
