import copy
import json
from collections import defaultdict
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import IterableDataset, TensorDataset, default_collate

import runner
from runner.errors import ConfigError, RunError
from tests.support.cramped import CRAMPED
from tests.support.live import SOURCE, Grow, Pool, Rollouts, line, noting
from tests.support.runs import TINY, assert_close, assert_same_run, callback, rows, weights

LIVE, STEPS, BATCH = "tests.support.live", 12, 4
SGD = ["optimizer.lr=0.05", "optimizer.momentum=0", "optimizer.weight_decay=0", "lr_policy=constant"]
PLAIN = [*SGD, f"loader.batch_size={BATCH}", "trainer.threads=1", "trainer.device=cpu", "logger=none"]
FROZEN = [*PLAIN, "lr_policy.warmup_steps=0", f"trainer.max_steps={STEPS}"]
API = [*FROZEN, "data.live=true"]
BASE = [*API, "~model", f"+model._target_={LIVE}.line", "~task", f"+task._target_={LIVE}.noting"]
BASE += ["data.val=null", "data.predict=null"]
GROW = f"callbacks.grow={{_target_:{LIVE}.Grow}}"


def data(kind, **arguments):
    fields = "".join(f",{key}:{value}" for key, value in arguments.items())
    return ["~data.train", f"+data.train={{_target_:{LIVE}.{kind}{fields}}}"]


def seen(directory):
    steps = defaultdict(list)
    for path in sorted(Path(directory).glob("seen*")):
        for step, inputs in map(json.loads, path.read_text().splitlines()):
            steps[step] += inputs
    return [sorted(steps[step]) for step in sorted(steps)]


def log(directory="run"):
    return Path(directory, "train.log").read_text()


def by_hand(batches, after_step=lambda model, steps: None):
    """A plain loop's inputs at each step, and its final weights. `batches` gets the model."""
    torch.manual_seed(0)
    model, inputs = line(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, items in enumerate(islice(batches(model), STEPS)):
        x, y = default_collate(items)
        with torch.enable_grad():
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
        optimizer.step()
        inputs.append(sorted(x.flatten().tolist()))
        after_step(model, step + 1)
    return inputs, model.state_dict()


def pool_by_hand():
    pool = Pool()

    def batches(model):
        while True:
            size = len(pool)
            for start in range(0, size, BATCH):
                yield [pool[index] for index in range(start, min(start + BATCH, size))]

    return by_hand(batches, lambda model, steps: steps % 2 or pool.grow(model))


def rollouts_by_hand(length=None):
    def batches(model):
        stream = Rollouts(model, length)
        while True:
            samples = iter(stream)
            while items := list(islice(samples, BATCH)):
                yield items

    with torch.enable_grad():
        return by_hand(batches)


def assert_as_by_hand(run, expected):
    inputs, state = expected
    assert len(seen(run)) == STEPS
    for found, wanted in zip(seen(run), inputs, strict=True):
        assert found == pytest.approx(wanted, abs=1e-4)
    assert_close(weights(run), state)


POOL = [*data("Pool"), GROW, "loader.shuffle=false"]


@pytest.mark.parametrize("option", ["loader.num_workers=2", "trainer.accumulate=2", "trainer.slices=2"])
def test_a_growing_pool_and_a_stream_of_the_model_give_a_plain_loops_samples(train, option):
    assert_as_by_hand(train(*POOL, option, base=BASE), pool_by_hand())
    assert_as_by_hand(train(*data("Rollouts", length=18), option, base=BASE), rollouts_by_hand(18))


def test_from_python_the_objects_are_shared_and_trials_leave_no_trace():
    torch.manual_seed(0)
    pool, model = Pool(), line()
    runner.train(*API, "loader.shuffle=false", model=model, train=pool, task=noting, callbacks=[Grow()], directory="a")
    assert_as_by_hand("a", pool_by_hand())
    assert pool.reads == sum(map(len, seen("a")))
    assert "(Linear)" in Path("a/summary.txt").read_text()
    assert "WARNING" not in log("a")


CASES = {
    "pool": [*data("Pool", noise=0.1), GROW],
    "sampled": [*data("Pool", noise=0.1), GROW, "sampler=weighted"],
    "stream": data("Rollouts", length=18, noise=0.1),
}


@pytest.mark.parametrize("case", CASES)
def test_a_live_set_resumes_to_the_same_bits_from_any_step(train, cli, case):
    whole = train(*CASES[case], "checkpoint.keep_every=1", base=BASE)
    for step in (3, 4, 5):  # Epochs end at 3 and at 5.
        branch = Path(f"from{step}").absolute()
        cli("branch", whole, "--step", step, f"hydra.run.dir={branch}")
        assert seen(branch) == seen(whole)[step:]
        assert Path(branch, "model.safetensors").read_bytes() == Path(whole, "model.safetensors").read_bytes()
        assert "may not be exact" not in log(branch)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [(POOL, pool_by_hand), (data("Rollouts"), rollouts_by_hand)])
def test_two_ranks_give_a_plain_loops_samples_and_resume_to_the_same_bits(spawn, options, expected):
    options = [*BASE, *options, "launcher.nproc=2", "loader.drop_last=false"]
    spawn(*options, "hydra.run.dir=whole").wait(0)
    inputs, state = expected()
    for found, wanted in zip(seen("whole"), inputs, strict=True):  # A rank without samples repeats the first.
        assert found == pytest.approx(wanted * (2 if len(wanted) == 1 else 1), abs=1e-4)
    assert_close(weights("whole"), state)
    assert spawn(
        *options, "checkpoint.every_steps=5", callback("Trip", at=7, action="SIGKILL"), "hydra.run.dir=run"
    ).wait()
    spawn("resume", "run").wait(0)
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_ranks_whose_pools_differ_in_length_fail_with_the_reason(spawn):
    command = spawn(*BASE, *data("Pool"), f"callbacks.grow={{_target_:{LIVE}.GrowOnLeader}}", "launcher.nproc=2")
    command.wait(1)
    assert "the ranks' live sets have 11, 10 samples" in command.output


@pytest.mark.parametrize("more", ["data.noise=0.1 data.augment.flip=true", "sampler=balanced loader.drop_last=true"])
def test_a_set_that_does_not_change_trains_as_without_the_key(train, more):
    options = [*more.split(), "trainer.max_steps=9", "trainer.val_every_steps=5"]
    assert_same_run(train(*options, "data.live=true"), train(*options))


def test_a_step_that_runs_out_of_memory_keeps_its_samples(train):
    options = [*data("Relabelled"), "data.live=true", "trainer.max_steps=6"]
    run = train(*options, "trainer.accumulate=auto", *CRAMPED.split())
    assert "Out of memory at step" in log(run)
    assert_close(weights(run), weights(train(*options)))


class Reassign:
    """Gives a TensorDataset new tensors after the first step."""

    def __init__(self, size=8, factor=2):
        self.size, self.factor = size, factor

    def after_step(self, run):
        if run.step == 1:
            run.train_set.tensors = tuple(SOURCE[: self.size] * self.factor for _ in range(2))


def points():
    return TensorDataset(SOURCE[:8].clone(), SOURCE[:8].clone())


def fit(dataset, *options, model=None, callbacks=None):
    runner.train(*options, model=model or line(), train=dataset, task=noting, callbacks=callbacks, directory="run")


def test_reassigned_tensors_count_from_the_next_step_and_a_shorter_set_begins_an_epoch():
    fit(points(), *API, "loader.shuffle=false", callbacks=[Reassign(size=6)])
    expected = [SOURCE[:4], SOURCE[:4] * 2, SOURCE[4:6] * 2]
    assert seen("run")[:3] == [sorted(x.flatten().tolist()) for x in expected]
    assert "has become shorter before step 1" in log()


def test_a_buffer_may_be_empty_until_at_start_fills_it():
    class Fill:
        def at_start(self, run):
            run.train_set.extend((x, x) for x in SOURCE[:4])

    fit([], *API, callbacks=[Fill()])
    assert seen("run") == [sorted(SOURCE[:4].flatten().tolist())] * STEPS
    with pytest.raises(RunError, match="has 0 samples at step 0"):
        runner.train(*API, model=line(), train=[], task=noting, directory="empty")
    with pytest.raises(ConfigError, match="still empty"):
        runner.train(*API, train=[], directory="auto")


def test_a_stream_that_leaves_the_model_in_eval_mode_does_not_change_the_step():
    class Evaluating(Rollouts):
        def __iter__(self):
            for sample in super().__iter__():
                self.model.eval()
                yield sample

    fit(Evaluating(), *API)
    assert len(seen("run")) == STEPS  # It notes only steps in train mode.


def test_a_skipped_step_names_its_samples_in_the_grown_set():
    class Spoil:
        def after_step(self, run):
            if run.step == 1:
                run.train_set.append((torch.tensor([torch.nan]), torch.zeros(1)))

    options = [*API, "loader.shuffle=false", "guard.nonfinite=skip"]
    fit([(x, x) for x in SOURCE[:8]], *options, callbacks=[Spoil()])
    skipped = next(row for row in rows("run", "iter") if "samples" in row)
    assert (skipped["iter"], skipped["samples"]) == (4, [8])


@pytest.mark.parametrize(
    ("base", "options", "words"),
    [(BASE, data("Late"), "a new iterator of Late gives other"), (TINY, ["data.live=true"], "Blobs has no state_dict")],
)
def test_a_resume_says_when_it_may_not_be_exact(train, cli, base, options, words):
    run = train(*options, "trainer.max_steps=2", base=base)
    assert "may not be exact" not in log(run)
    cli("resume", run, "trainer.max_steps=4")
    assert "may not be exact" in log(run) and words in log(run)
    assert "cannot change" in cli("resume", run, "trainer.max_steps=5", "data.live=false", code=2).err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("trainer.max_steps=null", "trainer.max_steps is needed"),
        ("lr_policy.warmup_epochs=1", "counts in epochs"),
        ("data.folds=2 data.fold=0", "data.folds cuts the samples once"),
        ("loader=in_memory", "cannot read a live set"),
        (f"{' '.join(data('Rollouts'))} sampler=balanced", "is a stream"),
    ],
)
def test_what_a_live_set_cannot_do_is_refused(train, options, words):
    train("data.live=true", "trainer.max_steps=3", *options.split(), code=2)
    assert words in train.result.err


class Buffered(IterableDataset):
    def __init__(self):
        self.buffer = [(x, x) for x in SOURCE[:8]]

    def __iter__(self):
        return iter(self.buffer)


class Append:
    def after_step(self, run):
        getattr(run.train_set, "buffer", run.train_set).append((SOURCE[0], SOURCE[0]))


class Labelled(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model, self.cache, self.scale = model, {}, 1.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.cache.setdefault(index, (SOURCE[index], self.model(SOURCE[index]).detach() * self.scale))


class Rescale:
    def __init__(self, scale):
        self.scale = scale

    def after_step(self, run):
        run.train_set.scale = self.scale
        run.train_set[run.step % 8]


class Relabel:
    def after_step(self, run):
        run.train_set.tensors[1][4:] = run.step


def test_a_live_set_without_a_state_dict_is_named_as_soon_as_it_changes():
    fit([(x, x) for x in SOURCE[:8]], *API, callbacks=[Append()])
    assert "a resume would find the 8 that it began with. Give it state_dict()" in log()


@pytest.mark.parametrize(
    ("make", "change", "workers", "words"),
    [
        (lambda model: Buffered(), Append(), 0, "has changed (Buffered.buffer)"),
        (Labelled, None, 1, "each loader worker has its own copy"),
        (lambda model: [(x, x) for x in SOURCE[:8]], Append(), 0, "as if it had the 8"),
        (lambda model: points(), Reassign(), 0, "other values in its tensors"),
        (lambda model: Labelled(copy.deepcopy(model)), Rescale(2.0), 1, "has changed (Labelled.scale)"),
        (lambda model: Labelled(copy.deepcopy(model)), Rescale(1.0), 1, None),
        (Labelled, Rescale(2.0), 0, None),
        (lambda model: TensorDataset(SOURCE[:8].clone(), SOURCE[:8].clone()), Relabel(), 0, "a resume would lose"),
        (lambda model: points(), Reassign(factor=1), 0, None),
        (lambda model: Buffered(), None, 0, None),
    ],
)
def test_without_the_key_only_a_stale_copy_warns_and_only_once(make, change, workers, words):
    model, options = line(), [f"loader.num_workers={workers}", "checkpoint.every_steps=4"]
    fit(make(model), *FROZEN, *options, model=model, callbacks=[change] if change else None)
    assert log().count("data.live=true") == bool(words)
    assert words is None or words in log()


@pytest.mark.slow
def test_under_fsdp_a_pool_trains_and_a_set_that_holds_the_model_is_refused(train, spawn):
    options = [*data("Relabelled"), "data.live=true", "trainer.max_steps=6"]
    sharded = ["launcher.nproc=2", "trainer.parallel=fsdp"]
    spawn(*TINY, *options, *sharded, "hydra.run.dir=sharded").wait(0)
    assert_close(weights("sharded"), weights(train(*options)))
    command = spawn(*BASE, *data("Rollouts"), *sharded)
    assert command.wait() and "data.train holds the model" in command.output


def test_a_live_stream_works_with_the_other_commands(train, cli):
    options = data("Rollouts")
    assert "from a live set" in cli("plan", *BASE, *options).out
    cli("find-lr", *BASE, *options, "--steps", 10)
    assert len({tuple(step) for step in seen(train(*options, "debug=overfit", base=BASE))}) == 1
    run = train(*options, base=BASE)
    assert seen(train(*options, "debug=smoke", base=BASE)) == seen(run)[:4]
    assert "outputs within" in cli("export", run, f"data.val={{_target_:{LIVE}.Pool}}").out
    train("data.live=true", "trainer.max_steps=3", "sweep.share=true", code=2)
    assert "sweep.share does not work with a live set that has no state_dict" in train.result.err
