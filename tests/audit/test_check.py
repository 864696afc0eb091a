import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.data.overlap import Overlap, find_overlaps
from tests.device.cases import QUIET, RECIPES
from tests.device.test_examples import EXAMPLES, PROJECTS
from tests.support import mistakes as m
from tests.support import streams
from tests.support.mistakes import Language, Net, loss_of, points, with_layer
from tests.support.runs import EVERYTHING, TINY, assert_same_run

SMALL = [*QUIET, "trainer.device=cpu", "loader.batch_size=8", "optimizer.lr=0.01"]
CHECKS = ["batch_mixing", "future_leak", "no_gradient", "eval_randomness"]
CHECKS += ["first_loss", "loss_broadcast", "overlap", "resume"]


def case(*overrides, **given):
    return overrides, {"model": Net(), "train": points(), "val": points(16, 1)} | given


def language(mixer, *overrides, shift=1, **given):
    data = {"train": m.tokens(shift=shift), "val": m.tokens(16, 1, shift)}
    return case(*overrides, *["task=language_model"] * (not given), model=Language(mixer), **data, **given)


def regression(loss):
    return case(model=Net(outputs=1), train=m.numbers(), val=m.numbers(16, 1), task=loss_of(loss))


def line_of(function, offset=0):
    return f"{Path(function.__code__.co_filename).name}:{function.__code__.co_firstlineno + offset}"


def checked(make):
    torch.manual_seed(0)
    overrides, given = make()
    return runner.check(*overrides, *SMALL, **given)


def failed(checks):
    assert "could not be tried" not in " ".join(finding.detail for finding in checks.findings), str(checks)
    return {finding.check: finding.detail for finding in checks.findings if finding.passed is False}


def mse(outputs, targets):
    return F.mse_loss(outputs, targets)


def summed(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="sum")


def after_softmax(outputs, targets):
    return F.cross_entropy(outputs.softmax(1), targets)


def after_sigmoid(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs.sigmoid().squeeze(1), (targets > 0).float())


def without_log(outputs, targets):
    return F.nll_loss(outputs, targets)


# By the check that must find it: what makes the run, and the place that must be named.
PLANTED = {
    "batch_mixing-reshape": (
        lambda: case(model=Net(lambda _, x: x.transpose(0, 1).reshape(x.shape))),
        "in Net.forward, before it calls head",
    ),
    "batch_mixing-batch_first": (
        lambda: case(model=Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(16, 16))),
        "in rnn (GRU)",
    ),
    "batch_mixing-no_running_statistics": (
        lambda: case(model=with_layer(nn.BatchNorm1d(4, track_running_stats=False))),
        "in extra (BatchNorm1d)",
    ),
    "future_leak-mask_off_by_one": (lambda: language(m.Attention(ahead=1)), "in mixer (Attention)"),
    "future_leak-convolution_in_own_task": (
        lambda: language(m.Centred(16, 16, 3, padding=1), task=m.next_token),
        "in mixer (Centred)",
    ),
    "future_leak-unshifted": (lambda: language(m.Attention(), shift=0), "targets of data.train"),
    "no_gradient-unused": (lambda: case(model=Net(spare=nn.Linear(2, 2))), "reaches spare.weight, spare.bias."),
    "no_gradient-detached": (lambda: case(model=Net(lambda _, x: x.detach())), "reaches body.weight, body.bias."),
    "no_gradient-rounded": (lambda: case(model=Net(lambda _, x: x.round())), "of body.weight, body.bias is always"),
    "no_gradient-plain_list": (
        lambda: case(model=Net(lambda self, x: self.blocks[0](x), blocks=[nn.Linear(16, 16)])),
        "parameters of blocks,",
    ),
    "eval_randomness-dropout": (lambda: case(model=Net(lambda _, x: F.dropout(x, 0.2))), "in Net.forward, at"),
    "eval_randomness-attention": (lambda: language(m.Attention(dropout=0.1)), line_of(m.Attention.forward, 2)),
    "eval_randomness-noise": (lambda: case(model=with_layer(m.Noise())), "in extra (Noise)"),
    "first_loss-raw_inputs": (lambda: case("optimizer=adamw", train=points(scale=255)), "3 classes gives 1.1"),
    "first_loss-sum": (lambda: case(task=loss_of(summed)), line_of(summed, 1)),
    "first_loss-softmax": (lambda: case(task=loss_of(after_softmax)), line_of(after_softmax, 1)),
    "first_loss-sigmoid": (lambda: regression(after_sigmoid), "applies a sigmoid itself"),
    "first_loss-nll_of_logits": (lambda: case(task=loss_of(without_log)), line_of(without_log, 1)),
    "loss_broadcast-mse_loss": (lambda: regression(mse), line_of(mse, 1)),
    "loss_broadcast-by_hand": (lambda: regression(m.squared_error), line_of(m.squared_error, 1)),
    "overlap-rows": (lambda: case(val=m.with_copies(points(16, 1), points(), 3)), "sample 5 is training sample 20."),
    "overlap-texts_in_test": (
        lambda: language(m.Attention(), task=m.next_token, test=m.with_copies(m.tokens(16, 2), m.tokens(), 2)),
        "2 of the 16 samples of data.test",
    ),
    "overlap-renamed_file": (lambda: (m.copied_file(), {}), "/again."),
    "resume-global_counter": (lambda: case(model=with_layer(m.WarmingUp())), "in extra (WarmingUp)"),
    "resume-load_state_dict": (lambda: case(task=m.Forgetful()), "task.steps"),
    "resume-unseeded_data": (lambda: case(train=m.Unseeded(*points().tensors)), "data.train gives another batch"),
}
SOUND = {
    "batch_norm_and_dropout": lambda: case(model=with_layer(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))),
    "causal": lambda: language(m.Attention()),
    "causal_in_bf16": lambda: language(m.Attention(), "trainer.precision=bf16"),
    "causal_torch_layer": lambda: language(m.Encoder()),
    "in_batch_negatives": lambda: case(model=Net(outputs=8), task=m.in_batch_negatives),
    "pairwise_ranking": lambda: regression(m.ranking),
    "pretrained": lambda: case(model=m.trained()),
    "frozen": lambda: case(model=Net(spare=nn.Linear(2, 2).requires_grad_(False))),
    "variational": lambda: case(model=with_layer(m.Variational(16, 16))),
    "zero_weights": lambda: case(model=with_layer(m.zeros(6))),
    "experts": lambda: case(model=with_layer(m.Experts())),
    "rows_that_recur": lambda: case(model=nn.Linear(4, 2), train=m.categories(64, 0), val=m.categories(16, 1)),
    "lazy": lambda: case(model=with_layer(nn.LazyLinear(16))),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_mistake_is_found_by_its_own_check_at_its_place(name):
    make, place = PLANTED[name]
    checks, kind = checked(make), name.partition("-")[0]
    assert not checks and list(failed(checks)) == [kind], str(checks)
    assert place in failed(checks)[kind]


@pytest.mark.parametrize("name", SOUND)
def test_what_is_done_on_purpose_is_no_failure(name):
    checks = checked(SOUND[name])
    assert checks and not failed(checks), str(checks)
    passed = {finding.check for finding in checks.findings if finding.passed}
    assert passed >= {*CHECKS} - {"first_loss", *["future_leak"] * ("causal" not in name)}, str(checks)


def test_the_command_lists_all_checks_and_leaves_nothing(cli):
    before = set(Path().iterdir())
    rows = cli("check", *TINY, *EVERYTHING, "launcher.nproc=2", "trainer.compile=true", "--json").json()
    assert [(row["check"], row["passed"]) for row in rows] == [
        (c, None if c == "future_leak" else True) for c in CHECKS
    ]
    assert all(list(row) == ["check", "passed", "detail"] and row["detail"] for row in rows)
    assert "FAILED  no_gradient      No gradient reaches spare" in cli("check", *TINY, "+model.unused=true", code=1).out
    assert "debug" in cli("check", *TINY, "debug=smoke", code=2).err
    assert set(Path().iterdir()) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.slices=2",
        "trainer.accumulate=auto",
        "trainer.parallel=fsdp launcher.nproc=2 checkpoint.sharded=true",
        "trainer.activation_checkpointing=backbone",
        "trainer.precision=bf16 guard.nonfinite=skip",
        "trainer.max_steps=4 trainer.val_every_steps=1 lr_policy=plateau",
        "trainer.max_steps=3 checkpoint.changes_only=true",
        "data.folds=3 data.fold=0 hydra.job.chdir=true",
        "optimizer.closure=true loader.num_workers=1",
    ],
)
def test_a_sound_run_passes_with_other_features(cli, overrides):
    rows = cli("check", *TINY, "+model.dropout=0.2", "+model.batch_norm=true", *overrides.split(), "--json").json()
    assert [row["check"] for row in rows if not row["passed"]] == ["future_leak"], rows


def test_given_objects_train_afterwards_as_if_unchecked():
    given = case(model=with_layer(nn.BatchNorm1d(4)), task=m.Forgetful())[1]
    fresh = copy.deepcopy(given)
    runner.check(*SMALL, **given)
    for name, objects in (("checked", given), ("fresh", fresh)):
        runner.train(*SMALL, "trainer.epochs=1", directory=name, **objects)
    assert_same_run("checked", "fresh")


def test_a_run_that_diverges_fails_and_one_too_short_to_resume_does_not():
    assert list(failed(checked(lambda: case(train=points(scale=torch.nan))))) == ["first_loss"]
    checks = checked(lambda: case("trainer.max_steps=2"))
    assert checks and checks.findings[-1].passed is None


def test_the_search_for_copies_reads_each_sample_once_and_agrees_with_a_plain_comparison():
    train, held = ([(np.float32([n % period, 1]), n) for n in range(size)] for size, period in ((700, 500), (900, 900)))
    found = find_overlaps(train, {"val": held})["val"]
    assert found == Overlap([(n, n) for n in range(500)], 900, 700, recurring=400 / 700)
    assert find_overlaps(train, {"val": held}, seconds=-1)["val"].read == 1


def test_a_failing_step_is_an_error_with_its_cause():
    with pytest.raises(runner.RunError, match="ZeroDivisionError"):
        checked(lambda: case(model=Net(lambda self, x: 1 / 0 if self.training else x)))


def lightning():
    from tests.support.lightning_modules import Classifier, Points

    return runner.check(*QUIET, model=Classifier(), data=Points())


def without_data():
    from tests.support.live import drawing

    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    return runner.check("data=none", "trainer.max_steps=9", *SMALL, model=model, task=drawing)


def stream():
    from tests.support.parts import Net

    return runner.check("trainer.max_steps=9", *SMALL, model=Net(), train=streams.Plain())


def live():
    return checked(lambda: case("data.live=true", "trainer.max_steps=9"))


@pytest.mark.parametrize("run", [pytest.param(lightning, marks=pytest.mark.slow), without_data, stream, live])
def test_other_kinds_of_run_are_checked(run):
    checks = run()
    passed = {finding.check for finding in checks.findings if finding.passed}
    assert not failed(checks) and passed >= {"batch_mixing", "no_gradient", "resume"}, str(checks)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECIPES, *PROJECTS])
def test_no_recipe_or_example_raises_a_false_alarm(cli, monkeypatch, name):
    if name in PROJECTS:
        shutil.copytree(EXAMPLES / name, name, ignore=shutil.ignore_patterns("outputs"))
        monkeypatch.chdir(name)
    overrides = (RECIPES | PROJECTS)[name]().on("cpu")
    if name == "bccd":  # The tiny case validates on its training images, which is a true alarm.
        Path("voc/ImageSets/Main/train.txt").write_text("0\n1\n3")
        Path("voc/ImageSets/Main/val.txt").write_text("2")
    if name == "text":  # So does this one, whose text repeats one sentence.
        Path("a.txt").write_text(" ".join(str(number**3) for number in range(120)))
    rows = cli("check", *overrides, "--json").json()
    passed = {row["check"] for row in rows if row["passed"]}
    assert passed >= {"no_gradient", "eval_randomness", "loss_broadcast", "overlap", "resume"}
    assert ("future_leak" in passed) == (name in ("lora", "pretrain", "text", "huggingface"))
    assert ("batch_mixing" in passed) == (name != "bccd")
