import json
from pathlib import Path

import pytest
import torch
from sklearn import metrics as reference

import runner
from runner.assembly.metrics import make_metrics
from tests.support.parts import Net, blobs
from tests.support.runs import TINY, record, weights
from tests.support.targets import data, relabelled, skewed

OWN = "tests.support.targets"
DIGITS = ["trainer.epochs=1", "trainer.threads=1", "trainer.device=cpu", "logger=none", "model.hidden=[16]"]


def metric(name, kind, more="", sizes=",task:multiclass,num_classes:auto"):
    return f"+metrics.{name}={{_target_:torchmetrics.{kind}{sizes}{more}}}"


F1 = metric("f1", "F1Score", ",average:macro")


def outputs(run, inputs):
    with torch.no_grad():
        return runner.load(run).model(inputs)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_metrics_equal_scikit_learns_on_any_number_of_ranks(spawn, cli, count):
    sets = [f"data.{split}._target_={OWN}.skewed" for split in ("train", "val")]
    sets.append(f"data.test={{_target_:{OWN}.skewed,split:val,size:2}}")  # The third rank gets none.
    metrics = [F1, metric("confusion", "ConfusionMatrix"), metric("auc", "AUROC"), "monitor.metric=val/f1"]
    command = [*DIGITS, *sets, *metrics, "optimizer.lr=0.3", f"launcher.nproc={count}", "hydra.run.dir=run"]
    cli(*command) if count == 1 else spawn(*command).wait(0)
    found = record("run")["metrics"]
    for split, size in (("test", 2), ("val", None)):
        images, labels = skewed("val", size).tensors
        logits = outputs("run", images)
        expected = reference.f1_score(labels, logits.argmax(1), average="macro")
        assert found[f"{split}/f1"] == pytest.approx(expected, abs=1e-6)
        (file,) = Path("run/arrays", split).iterdir()
        matrix = reference.confusion_matrix(labels, logits.argmax(1), labels=range(10)).tolist()
        assert json.loads(file.read_text()) == {f"{split}/confusion": matrix}
    assert 0.1 < expected < 1
    assert found["val/auc"] == pytest.approx(reference.roc_auc_score(labels, logits.softmax(1), multi_class="ovr"))
    assert cli("eval", "run").json()["val/f1"] == pytest.approx(expected, abs=1e-6)
    assert json.loads(Path("run/evaluations.jsonl").read_text())["arrays"] == {"val/confusion": matrix}


def test_metrics_change_no_weight_and_add_no_forward_pass_to_a_batch():
    def run(name, *overrides):
        torch.manual_seed(0)
        model, calls, samples = Net(dropout=0.2), [], relabelled("two")
        model.register_forward_hook(lambda *_: calls.append(1))
        result = runner.train(*TINY[3:], *overrides, model=model, train=samples, val=samples, directory=name)
        return weights(result.directory), len(calls)

    (plain, passes), (scored, scored_passes) = run("a"), run("b", F1.replace("auto", "3"))
    assert passes == scored_passes and all(torch.equal(plain[name], scored[name]) for name in plain)


def test_the_monitor_takes_its_direction_from_the_metric_also_in_a_sweep(train, cli):
    wrong = [metric("dice", "HammingDistance"), "monitor.metric=val/dice"]  # The name alone would say max.
    run = train(*wrong)
    assert record(run)["monitor"]["mode"] == "min"
    assert "metrics.dice" in cli("resume", run, "trainer.epochs=4", "metrics.dice.task=binary", code=2).err
    from runner.assembly.preflight import Preflight

    (check := Preflight())(record(run)["config"])
    assert check.mode == "min"


def test_dicts_and_curves_get_a_name_for_each_entry_and_reach_the_logger(train):
    inner = ",metric:{_target_:torchmetrics.Recall,task:multiclass,num_classes:auto,average:none},prefix:c"
    each = metric("each", "wrappers.ClasswiseWrapper", inner, "")
    run = train(each, metric("roc", "ROC"), "logger=tensorboard", "trainer.epochs=1")
    images, labels = blobs(21, 1)
    recalls = reference.recall_score(labels, outputs(run, images).argmax(1), average=None)
    assert [record(run)["metrics"][f"val/each/c{c}"] for c in range(3)] == pytest.approx(recalls)
    assert "val/roc/1/2" in json.loads((run / "arrays/val/5.json").read_text())
    assert any(b"val/roc/1/2" in file.read_bytes() for file in run.rglob("events.*"))


def test_an_own_task_gives_its_predictions_and_eval_takes_new_metrics(train, cli):
    run = train("~task", f"+task._target_={OWN}.predicting")
    images, labels = blobs(21, 1)
    expected = reference.f1_score(labels, outputs(run, images).argmax(1), average="macro")
    assert cli("eval", run, F1.replace("auto", "3")).json()["val/f1"] == pytest.approx(expected)


def test_binary_and_regression_metrics_get_what_they_expect(train):
    run = train(*data("two"), "+model.classes=2", metric("auc", "AUROC", sizes=",task:binary"))
    images, labels = relabelled("two").tensors
    expected = reference.roc_auc_score(labels, outputs(run, images).softmax(1)[:, 1])
    assert record(run)["metrics"]["val/auc"] == pytest.approx(expected)
    run = train(*data("column"), "task=regression", "+model.classes=1", metric("e", "MeanAbsoluteError", sizes=""))
    images, values = relabelled("column").tensors
    expected = reference.mean_absolute_error(values, outputs(run, images))
    assert record(run)["metrics"]["val/e"] == pytest.approx(expected, abs=1e-5)


SILENT = ["~task", f"+task._target_={OWN}.silent", F1]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (SILENT, "gives no predictions"),
        ([*SILENT, "data.val=null", "data.test={_target_:tests.support.parts.Blobs,size:4}"], "gives no predictions"),
        ([F1, "data.val=null"], "metrics needs"),
        ([F1.replace("auto", "7")], "metrics.f1 cannot take"),
        ([metric("accuracy", "Accuracy")], "another name"),
        ([metric("m", "ConfusionMatrix"), "monitor.metric=val/m"], 'gives no "val/m"'),
        (["+metrics.m={_target_:torch.nn.ReLU}"], "torchmetrics.Metric"),
    ],
)
def test_metrics_that_cannot_work_are_refused_before_the_first_step(train, overrides, words):
    train(*overrides, code=2)
    assert words in train.result.err


@pytest.mark.parametrize(("facts", "classes"), [({"vocab_size": 9}, 9), ({"vocab_size": 9, "classes": ["a", "b"]}, 2)])
def test_auto_counts_the_classes_of_labelled_texts_and_else_the_vocabulary(facts, classes):
    node = {"_target_": "torchmetrics.F1Score", "task": "multiclass", "num_classes": "auto"}
    assert make_metrics({"metrics": {"f1": node}}, facts).metrics["f1"].num_classes == classes
