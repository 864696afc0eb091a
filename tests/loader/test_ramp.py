import json
import random
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import runner
from runner.config.batches import Ramp, Tally
from runner.data.shards import Shards
from runner.data.text.corpus import Corpus
from runner.loader.order import Order
from tests.support import shards
from tests.support.corpora import CONTEXT, CORPUS, NOTING, SMALL_GPT, WEIGHTS, windows_of, write_corpus
from tests.support.cramped import CRAMPED
from tests.support.language import write_lines
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN
from tests.support.runs import HOOKS, PARTS, TINY, assert_close, assert_same_run, callback, record, rows, said, weights

STEPS = [*(word for word in TINY if "epochs" not in word), "trainer.max_steps=12", "log.period=1"]
RAMP, SIZES = "loader.ramp={3:18,8:7}", [12] * 3 + [18] * 5 + [7] * 4
NOISY = ["+model.dropout=0.2", "+model.batch_norm=true", "data.noise=0.1", "data.augment.shift=1"]
BACKWARDS = ["loader.shuffle=true", f"+sampler={{_target_:{HOOKS}.Backwards,dataset:auto}}"]
TENSORS = ["~data.train", f"+data.train={{_target_:{__name__}.tensors}}", "data.val=null", "loader=in_memory"]


def tensors():
    return torch.utils.data.TensorDataset(*blobs(50))


def noting(model, batch, run):
    images, labels = batch
    if model.training and run.journal:
        with open("read.txt", "a") as file:
            print(*images[:, 0, 0, 0].tolist(), file=file)
    return runner.Output({"loss": F.cross_entropy(model(images), labels)})


def cuts(sizes, samples=50, drop_last=False):
    """Each step's epoch, start and size, by walking through the data. A tail that is dropped stays dropped."""
    epoch, start, found = 0, 0, []
    for size in sizes:
        if drop_last and start + size > samples:
            epoch, start = epoch + 1, 0
        found.append((epoch, start, min(size, samples - start)))
        start += size
        if start + (size if drop_last else 1) > samples:
            epoch, start = epoch + 1, 0
    return found


def plain_weights(sizes, drop_last=False, backwards=False):
    torch.manual_seed(0)
    model, (images, labels) = Net(), (tensor.flip(0) if backwards else tensor for tensor in blobs(50))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    for _, start, size in cuts(sizes, drop_last=drop_last):
        optimizer.zero_grad()
        F.cross_entropy(model(images[start : start + size]), labels[start : start + size]).backward()
        optimizer.step()
    return model.state_dict()


def column(run, name):
    return [row[name] for row in rows(run, name)]


@pytest.fixture
def corpus(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    write_corpus()


@pytest.mark.parametrize("drop_last", [False, True])
def test_any_ramp_cuts_and_counts_as_a_walk_through_the_data_does(drop_last):
    rng = random.Random(0)
    for _ in range(200):
        samples = rng.randint(1, 30)
        ramp = {step: rng.randint(1, samples + 5 * (not drop_last)) for step in [0, *rng.sample(range(1, 40), 4)]}
        expected = cuts([ramp[max(first for first in ramp if first <= s)] for s in range(50)], samples, drop_last)
        assert list(map(Ramp(ramp, samples, drop_last).locate, range(50))) == expected
        tally, step = Tally(ramp, [{"step": 0, "samples": samples, "tokens": 3}], drop_last), rng.randint(1, 49)
        seen = sum(size for *_, size in expected[:step])
        assert tally.before(step) == (seen, 3 * seen)
        assert (tally.steps_for(3 * seen), tally.steps_for(3 * seen + 0.5)) == (step, step + 1)


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["loader.drop_last=true", "trainer.accumulate=2"],
        [*TENSORS, "trainer.slices=3"],
        [*BACKWARDS, "loader.drop_last=true"],
        ["loader.num_workers=2", "guard.spike=100"],
        ["trainer.accumulate=auto", CRAMPED],
    ],
    ids=["alone", "accumulated", "in memory", "sampler", "workers", "out of memory"],
)
def test_a_ramp_trains_as_a_plain_loop_does(more, train):
    run, drop_last = train(*PLAIN, RAMP, *more, base=STEPS), "loader.drop_last=true" in more
    assert_close(weights(run), plain_weights(SIZES, drop_last, BACKWARDS[1] in more))
    taken = [size for *_, size in cuts(SIZES, drop_last=drop_last)]
    assert column(run, "batch_size") == SIZES
    assert column(run, "samples_seen") == [sum(taken[: step + 1]) for step in range(12)]


def test_a_ramp_resumes_to_the_same_bits_on_either_side_of_its_changes(train, cli):
    whole = train(RAMP, *NOISY, base=STEPS)
    stopped = train(RAMP, *NOISY, "trainer.stop_at=2", base=STEPS, code=75)
    for step in (3, 4):
        cli("resume", stopped, f"trainer.stop_at={step}", code=75)
    cli("resume", stopped)
    assert_same_run(stopped, whole)


def test_a_shuffled_epoch_has_each_sample_once_across_a_change_and_a_resume(train, cli):
    noting = ["~task", f"+task._target_={__name__}.noting", "trainer.max_steps=9", "trainer.stop_at=3"]
    run = train("loader.ramp={0:4,2:16}", *noting, base=STEPS, code=75)
    cli("resume", run)
    read, every = list(map(float, Path("read.txt").read_text().split())), blobs(50)[0][:, 0, 0, 0].tolist()
    assert sorted(read[:50]) == sorted(read[50:]) == sorted(every) and every != read[:50] != read[50:]


def test_shards_keep_their_order_under_a_ramp(workspace):
    write_lines("rows.jsonl", shards.rows(40))
    data = Shards(files="rows.jsonl", decode=f"{shards.__name__}.decode")
    steady, ramped = (data.own_order(Order(40, 4, ramp=ramp)) for ramp in (None, Ramp({0: 4, 2: 16}, 40)))
    assert list(chain(*map(ramped.samples, range(4)))) == list(chain(*map(steady.samples, range(10))))


@pytest.mark.parametrize("more", [[], [*BACKWARDS, "loader.drop_last=true"]], ids=["plain", "sampler"])
def test_a_resume_with_another_batch_size_goes_on_from_its_place(more, train, cli):
    run = train(*PLAIN, *more, "trainer.stop_at=3", base=STEPS, code=75)
    cli("resume", run, "loader.batch_size=18", "trainer.stop_at=5", code=75)
    cli("resume", run, "loader.ramp={0:18,6:40}", "trainer.stop_at=6", code=75)
    assert "loader.ramp sets the batch size" in cli("resume", run, "loader.batch_size=5", code=2).err
    cli("resume", run, "loader.ramp={8:7}")
    assert_close(weights(run), plain_weights(SIZES, bool(more), bool(more)))
    assert record(run)["facts"]["batch_sizes"] == [[0, 12], [3, 18], [8, 7]]


@pytest.mark.slow
def test_branches_replay_verify_and_diff_repeat_a_change_on_resume(train, cli):
    kept = [*NOISY, "checkpoint.keep_every=2", "trainer.val_batches=1"]
    ramped = train(*kept, "loader.ramp={3:18}", base=STEPS)
    run = train(*kept, "trainer.stop_at=3", base=STEPS, code=75)
    cli("resume", run, "loader.batch_size=18")
    cli("branch", run, "--step", 6, "hydra.run.dir=branch")
    assert "Warning" not in said(cli("branch", run, "--step", 2, "hydra.run.dir=earlier"))
    for each in (run, "branch", "earlier"):
        assert_close(weights(each), weights(ramped), 0)
        assert record(each)["samples"] == {"val": 12}
    assert "the same bits" in said(cli("verify", run))
    for step, size in ((2, 12), (3, 14), (5, 18)):
        found = json.loads(cli("replay", run, "--step", step, "--json").out)
        assert found["loss"] == found["recorded_loss"] and len(found["samples"]) == size
    assert json.loads(cli("diff", run, ramped, "--json").out)["step"] is None
    cli("branch", ramped, "--step", 4, "loader.ramp={0:9}", "hydra.run.dir=smaller")
    assert column("smaller", "samples_seen")[2:6] == [36, 50, 59, 68]


def test_a_run_stored_without_its_sizes_can_change_its_batch_size(train, cli):
    run = train(*PLAIN, "trainer.stop_at=3", base=STEPS, code=75)
    stored = record(run)
    del stored["facts"]["batch_sizes"], stored["facts"]["data_sizes"], stored["config"]["loader"]["ramp"]
    (run / "run.json").write_text(json.dumps(stored))
    cli("resume", run, "loader.batch_size=18")
    assert_close(weights(run), plain_weights([12] * 3 + [18] * 9))


def test_a_mixture_reads_no_window_twice_and_resumes_to_the_same_bits(corpus, train, cli):
    sizes = [3] * 4 + [9] * 3 + [6] * 3
    ramp = [
        *WEIGHTS,
        *NOTING,
        "loader.ramp={0:3,4:9,7:6}",
        "log.period=1",
        f"trainer.max_tokens={sum(sizes) * CONTEXT}",
    ]
    assert len(Corpus({"low": {"files": "low/*"}}, context=CONTEXT, val_share=0.2)) >= sum(sizes) * 2 // 3
    whole, stopped = train(*ramp, base=CORPUS), train(*ramp, "trainer.stop_at=3", base=CORPUS, code=75)
    cli("resume", stopped, "trainer.stop_at=5", code=75)
    cli("resume", stopped)
    assert_same_run(stopped, whole)
    steps = windows_of(whole)
    assert steps == windows_of(stopped) and list(map(len, steps)) == sizes
    assert len({window for step in steps for window in step}) == sum(sizes)
    assert [sum(window.islower() for window in step) for step in steps] == [size * 2 // 3 for size in sizes]
    assert column(whole, "tokens") == [sum(sizes[: step + 1]) * CONTEXT for step in range(10)]
    steady = train(*WEIGHTS, *NOTING, "loader.batch_size=3", "trainer.max_steps=19", base=CORPUS)
    assert sorted(chain(*windows_of(steady))) == sorted(chain(*steps))


@pytest.mark.slow
def test_a_mixture_with_another_batch_size_on_resume_reads_on_past_an_epochs_end(corpus, train, cli):
    run = train(*NOTING, "trainer.max_steps=3", "data.sources.up.weight=0", "data.sources.low.weight=1", base=CORPUS)
    size = len(Corpus({"low": {"files": "low/*"}}, context=CONTEXT, val_share=0.2))
    cli("resume", run, f"loader.batch_size={size - 18}", "trainer.max_steps=5")
    steps = windows_of(run)
    assert len(set(chain(*steps[:4]))) == size and len(steps[4]) == size - 18


def test_tokens_count_each_step_at_the_context_that_it_had(train, cli):
    Path("text.txt").write_text("a cab, a bad cab. " * 200)
    text = ["data=text", "data.path=text.txt", "data.context=8", "model.context=32", "loader.batch_size=4"]
    run = train(*text, "trainer.max_tokens=704", "trainer.stop_at=10", "log.period=1", base=SMALL_GPT, code=75)
    cli("resume", run, "data.context=32", "--accept-data", "trainer.stop_at=11", code=75)
    cli("resume", run)
    assert column(run, "tokens") == [*range(32, 321, 32), 448, 576, 704]
    assert "the same bits" in said(cli("verify", run))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["trainer.max_steps=null"], "Set trainer.max_steps or trainer.max_tokens"),
        (["lr_policy=constant", "lr_policy.warmup_epochs=1"], "warmup_epochs counts in epochs"),
        (["+sampler={_target_:torch.utils.data.BatchSampler,sampler:[0,1],batch_size:2,drop_last:false}"], "its own"),
        ([f"data.train._target_={PARTS}.Stream"], "is a stream"),
        (["data.live=true"], "with data.live"),
        (["loader.ramp={5:51}", "loader.drop_last=true"], "51 is more than the 50"),
        (["trainer.accumulate=8"], "loader.ramp: the global batch of 7 samples"),
        (["loader.ramp={5:0}"], "from steps to batch sizes"),
        (["loader.ramp={late:8}"], "from steps to batch sizes"),
        (["loader.ramp=[8,16]"], "from steps to batch sizes"),
    ],
)
def test_a_ramp_that_cannot_work_is_refused(more, words, cli):
    ramp = [] if more[0].startswith("loader.ramp") else [RAMP]
    assert words in cli(*STEPS, *ramp, *more, code=2).err


def test_plan_and_python_take_a_ramp(cli):
    assert "12 steps, with 50 samples in batches of 12, 18 from step 3, 7 from step 8" in cli("plan", *STEPS, RAMP).out
    given = ["trainer.max_steps=12", "loader.batch_size=12", "logger=none", "trainer.device=cpu", *PLAIN, RAMP]
    torch.manual_seed(0)
    runner.train(*given, model=Net(), train=tensors(), directory="run")
    assert_close(weights("run"), plain_weights(SIZES))


@pytest.mark.slow
def test_a_lightning_module_is_refused(cli):
    pytest.importorskip("lightning")
    assert "LightningModule" in cli(*STEPS, RAMP, "model._target_=tests.support.lightning_modules.LitNet", code=2).err


@pytest.mark.slow
def test_the_commands_that_read_training_data_take_a_ramp(train, cli):
    search = ["find-lr", *STEPS, "--steps", 12, "--end", 0.5, "--json"]
    assert cli(*search, RAMP).out == cli(*search).out
    run = train(RAMP, "+model.batch_norm=true", "checkpoint.keep_every=4", base=STEPS)
    worst = json.loads(cli("replay", run, "--step", "worst", "--json").out)
    assert len(worst["samples"]) == cuts(SIZES)[worst["step"]][2]
    assert "on 49 training samples" in said(cli("average", run, "--last", 2, "-o", "average"))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_follow_a_ramp_across_a_resume(parallel, spawn):
    ranks = ["launcher.nproc=2", f"trainer.parallel={parallel}", "trainer.accumulate=2", "trainer.stop_at=4"]
    spawn(*STEPS, *PLAIN, RAMP, *ranks, "hydra.run.dir=run").wait(75, timeout=400)
    spawn("resume", "run").wait(0, timeout=400)
    assert_close(weights("run"), plain_weights(SIZES))


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["trainer.accumulate=2"], ["trainer.slices=2"]], ids=["step", "pass", "model"])
def test_every_batch_size_is_compiled_and_resumes_to_the_same_bits(more, train, cli, monkeypatch):
    from torch import _dynamo, _inductor

    monkeypatch.setattr(torch, "compile", torch.compile)  # TracingOnly replaces both.
    monkeypatch.setattr(_inductor, "compile", _inductor.compile)
    sizes = [4, 4, 6, 8, 10, 12, 6]
    ramp = ["loader.ramp={0:4,2:6,3:8,4:10,5:12,6:6}", "trainer.max_steps=7", "checkpoint.keep_every=5", *PLAIN]
    _dynamo.utils.counters.clear()
    run = train(*ramp, *more, "trainer.compile=true", callback("TracingOnly"), base=STEPS)
    assert _dynamo.utils.counters["stats"]["unique_graphs"] == 6
    assert_close(weights(run), plain_weights(sizes))
    torch.compiler.reset()
    cli("branch", run, "--step", 5, "hydra.run.dir=branch")
    torch.compiler.reset()
    assert_same_run("branch", run)
