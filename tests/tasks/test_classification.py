import pytest
import torch
from sklearn import metrics as reference
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as F

import runner
from runner.tasks.classification import Classification
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN, plain_loop
from tests.support.runs import TINY, assert_close, assert_same_run, record, weights
from tests.support.targets import data, relabelled

OWN = "tests.support.targets"


@pytest.mark.parametrize("ranks", [1, 2])
def test_class_weights_give_a_plain_loops_weights_under_accumulation_and_ranks(cli, spawn, ranks):
    options = ["task.class_weights=[0.1,1,5]", "task.label_smoothing=0.1", "trainer.accumulate=3"]
    command = [*TINY, *PLAIN, *options, f"launcher.nproc={ranks}", "hydra.run.dir=run"]
    cli(*command) if ranks == 1 else spawn(*command).wait(0)
    weight = torch.tensor([0.1, 1, 5])
    model, _ = plain_loop(loss_of=lambda logits, labels: F.cross_entropy(logits, labels, weight, label_smoothing=0.1))
    assert_close(weights("run"), model.state_dict())


def test_balanced_weights_are_scikit_learns(train, cli):
    run, labels = train("task.class_weights=balanced", "data.size=7"), blobs(7)[1]
    expected = compute_class_weight("balanced", classes=labels.unique().numpy(), y=labels.numpy())
    assert record(run)["facts"]["class_weights"] == pytest.approx(expected)
    assert cli("eval", run).json()["val/loss"] == pytest.approx(record(run)["metrics"]["val/loss"])


@pytest.mark.parametrize("options", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1}])
def test_mixed_labels_have_the_shares_of_the_mixed_pixels(options):
    model, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(126, 2)), []
    model.register_forward_hook(lambda _, inputs, logits: seen.append((inputs[0], logits)))
    images, labels = torch.eye(2)[:, :, None, None].expand(2, 2, 7, 9), torch.arange(2)
    torch.manual_seed(0)
    for _ in range(10):
        loss = Classification(**options)(model, (images, labels)).losses["loss"]
        torch.testing.assert_close(loss, F.cross_entropy(seen[-1][1], seen[-1][0].mean((2, 3))))
    assert len({float(inputs[0, 0].mean()) for inputs, _ in seen}) > 3
    assert all(set(inputs.unique().tolist()) <= {0, 1} for inputs, _ in seen) == ("mixup" not in options)


@pytest.mark.parametrize("options", [{}, {"mixup": 1, "cutmix": 1, "class_weights": [1, 2, 3]}])
def test_the_task_compiles_as_one_graph(options):
    task, model, losses = Classification(**options), Net(), []

    def loss(batch):
        return task(model, batch).losses["loss"]

    for function in (loss, torch.compile(loss, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        losses.append(function(blobs(6)))
    assert torch.equal(*losses)


def test_mixing_resumes_to_the_same_bits(train, cli):
    options = ["task.mixup=1", "task.cutmix=1", "trainer.accumulate=2", "lr_policy=constant", "log.period=1"]
    run = train(*options, "trainer.epochs=1")
    cli("resume", run, "trainer.epochs=3")
    assert_same_run(run, train(*options))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (data("hot"), "task=multilabel"),
        (data("hot_integers"), "task=multilabel"),
        (data("values"), "task=regression"),
        (data("column"), "task=regression"),
        (data("void"), "task.ignore_label"),
        (data("triple"), "(input, target)"),
        (["task.class_weights=[1,2]"], "one for each class"),
        (["task=multilabel"], "task=classification"),
        (["task=segmentation"], "masks of integers"),
    ],
)
def test_targets_that_mean_something_else_are_refused(train, overrides, words):
    train("model=mlp", *overrides, code=2, base=[word for word in TINY if word != "model=net"])
    assert words in train.result.err


def test_probabilities_are_taken_and_the_check_has_a_key(train):
    assert record(train(*data("soft")))["metrics"]["val/accuracy"] > 0.5
    assert record(train(*data("hot"), "task.check_targets=false"))["status"] == "finished"


@pytest.mark.parametrize(("kind", "options"), [("void", ["task.ignore_label=255"]), ("minus", [])])
def test_an_ignored_label_is_no_class_and_no_miss(train, kind, options):
    run = train("model=mlp", *data(kind), *options, base=[word for word in TINY if word != "model=net"])
    images, labels = relabelled(kind).tensors
    kept = (labels >= 0) & (labels < 3)
    logits = runner.load(run).model(images[kept]).detach()
    assert logits.shape[1] == 3
    assert record(run)["metrics"] == pytest.approx(
        {
            "val/accuracy": reference.accuracy_score(labels[kept], logits.argmax(1)),
            "val/loss": float(F.cross_entropy(logits, labels[kept])),
        },
        abs=1e-6,
    )


def test_dict_batches_and_wrapped_outputs_train_as_plain_ones_do(train):
    def run(form, *overrides, code=0):
        return train(f"model._target_={OWN}.Wrapped", f"+model.form={form}", *overrides, code=code)

    plain = weights(run("plain", "data.size=24"))
    for form in ("dict", "tuple"):
        assert_close(weights(run(form, *data("dict"))), plain, 0)
    run("odd", code=2)
    assert 'a dict with "logits"' in train.result.err


def test_an_own_target_in_the_built_in_option_gets_no_newer_key(train):
    assert record(train(f"task._target_={OWN}.smoothed"))["status"] == "finished"


def test_multilabel_scores_are_scikit_learns(train):
    own = "+metrics.f={_target_:torchmetrics.F1Score,task:multilabel,num_labels:auto}"
    run = train("task=multilabel", *data("hot_integers"), own)
    images, targets = relabelled("hot").tensors
    result = runner.load(run)
    logits = result.model(images).detach()
    expected = {f"val/{kind}_f1": reference.f1_score(targets, logits > 0, average=kind) for kind in ("macro", "micro")}
    expected |= {"val/loss": float(F.binary_cross_entropy_with_logits(logits, targets))}
    assert record(run)["metrics"] == pytest.approx(expected | {"val/f": expected["val/micro_f1"]}, abs=1e-6)
    found = [[row["input"], row["class"]] for row in result.predict(images) if "class" in row]
    assert found == (logits > 0).nonzero().tolist()


def test_a_dict_without_a_label_is_predicted_by_name_as_it_was_trained():
    class ByName(torch.nn.Linear):
        def forward(self, values, scales):
            return super().forward(values * scales)

    items = [{"values": torch.randn(3), "scales": torch.rand(3), "label": index % 2} for index in range(8)]
    result = runner.train("logger=none", "trainer.epochs=1", model=ByName(3, 2), train=items)
    assert result.predict([{"values": item["values"], "scales": item["scales"]} for item in items]) == result.predict(
        items
    )
