import json

import pytest
import torch
from sklearn.metrics import confusion_matrix
from torch import nn
from torchmetrics import ROC, Accuracy, ConfusionMatrix, MetricCollection, StatScores
from torchmetrics.segmentation import DiceScore, GeneralizedDiceScore, HausdorffDistance, MeanIoU
from torchmetrics.text import Perplexity

import runner
from runner.data.images.folder import ImageFolder
from runner.stats.named_arrays import NamedRows, arrays_text, headed
from runner.stats.reporter import RunInfo
from runner.stats.tensorboard import TensorBoard
from runner.tasks.bound_task import bound
from runner.tasks.language_model import LanguageModel
from runner.tasks.metrics import Metrics
from runner.tasks.segmentation import Segmentation
from tests.support.samples import write_folder

THREE = {"task": "multiclass", "num_classes": 3}


def scored(task, metric, logits, labels):
    """As two ranks would, with half of the batch each."""
    task = bound(task)
    task.metrics = Metrics({"m": metric})
    evaluators = [task.evaluator(), task.evaluator()]
    for evaluator, outputs, targets in zip(evaluators, logits.chunk(2), labels.chunk(2), strict=True):
        model = nn.Identity()
        model.forward = lambda _, outputs=outputs: outputs
        evaluator.update(model, (targets, targets), len(targets))
    return evaluators[0].compute([evaluator.state() for evaluator in evaluators])


def drawn(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4, 3, *shape, generator=generator), torch.randint(3, (4, *shape), generator=generator)


@pytest.mark.filterwarnings("ignore:DiceScore")
@pytest.mark.parametrize("form", ["index", "one-hot", "mixed"])
@pytest.mark.parametrize("kind", [MeanIoU, DiceScore, GeneralizedDiceScore, HausdorffDistance])
def test_segmentation_metrics_equal_torchmetrics_called_by_hand(kind, form):
    logits, masks = drawn(6, 6)
    expected = kind(3, input_format="index")(logits.argmax(1), masks)
    assert scored(Segmentation(), kind(3, input_format=form), logits, masks)["m"] == pytest.approx(float(expected))


@pytest.mark.parametrize("kind", [MeanIoU, DiceScore])
def test_ignored_pixels_count_in_no_segmentation_metric(kind):
    logits, masks = drawn(6, 6)
    masks[:, 4:], masks[1] = 255, 255
    found, true = logits.argmax(1)[[0, 2, 3], :4], masks[[0, 2, 3], :4]
    both = MetricCollection({"own": kind(3, input_format="index"), "flat": Accuracy(**THREE)})
    result = scored(Segmentation(), both, logits, masks)
    assert result["m/own"] == pytest.approx(float(kind(3, input_format="index")(found, true)))
    assert result["m/flat"] == pytest.approx(float((found == true).float().mean()))


def test_perplexity_equals_torchmetrics_called_by_hand():
    logits, tokens = drawn(7)
    logits, tokens[:, :2] = logits.transpose(1, 2), -100
    expected = float(Perplexity(ignore_index=-100)(logits, tokens))
    result = scored(LanguageModel(), Perplexity(), logits, tokens)
    assert [result["m"], result["perplexity"]] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("metric", "shape", "expected"),
    [
        (ConfusionMatrix(**THREE), (3, 3), {"rows": list("abc"), "columns": list("abc")}),
        (Accuracy(**THREE, average="none"), (3,), {"columns": list("abc")}),
        (StatScores(**THREE, average="none"), (3, 5), {"rows": list("abc")}),
        (MeanIoU(3, include_background=False, per_class=True), (2,), {"columns": list("bc")}),
        (ROC(**THREE), (3,), {}),
    ],
)
def test_only_axes_of_classes_get_their_names(metric, shape, expected):
    assert Metrics({"m": metric}, "abc").axes("m", torch.zeros(shape)) == expected


def test_arrays_are_shown_under_their_names():
    names = ["cat", "a\x1bb"]
    arrays = {"val/c": [[10, 2], [0, 3]], "val/f": [0.5, None], "val/long": [0] * 99}
    classes = {"val/c": {"rows": names, "columns": names}, "val/f": {"columns": names}}
    assert [line.split() for line in arrays_text(arrays, classes).splitlines() if line] == [
        *(["val/c"], ["cat", r"a\x1bb"], ["cat", "10", "2"], [r"a\x1bb", "0", "3"]),
        *(["val/f"], ["cat", "0.5"], [r"a\x1bb", "nan"]),
        ["val/long:", "99", "values,", "which", "are", "in", "evaluations.jsonl"],
    ]
    assert headed([[1.0]], [[1.0]]) == [[1.0]] and headed([[1.0]], NamedRows([], {"rows": ["x"]}))[1] == ["x", 1.0]


def test_tensorboard_shows_the_names_as_text(tmp_path):
    board = TensorBoard(RunInfo(tmp_path, {}, 0))
    board.matrix(0, "c", NamedRows([[1.5, 2.0]], {"columns": ["cat", "*b*"]}))
    board.close("finished")
    content = next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert b"cat" in content and b"&#42;b&#42;" in content and b"1.5" in content


class Matrices:
    got = None

    def matrix(self, step, name, rows):
        Matrices.got = rows


def test_class_names_reach_the_logger_and_the_files(train, cli, workspace):
    write_folder("photos")
    options = ["data=image_folder", "data.root=photos", "data.size=4", "trainer.epochs=1", "loader.batch_size=4"]
    options += ["+metrics.c={_target_:torchmetrics.ConfusionMatrix,task:multiclass,num_classes:auto}", "logger=none"]
    run = train(f"++logger._target_={__name__}.Matrices", base=[*options, "loader.num_workers=0", "trainer.device=cpu"])
    images, labels = torch.utils.data.default_collate(list(val := ImageFolder("photos", "val", size=4)))
    matrix = confusion_matrix(labels, runner.load(run).model(images).argmax(1)).tolist()
    assert Matrices.got == matrix and Matrices.got.row_names == Matrices.got.column_names == val.classes
    names = {"val/c": {"rows": val.classes, "columns": val.classes}}
    assert json.loads((run / "arrays/val.classes.json").read_text()) == names
    cli("eval", run)
    entry = json.loads((run / "evaluations.jsonl").read_text())
    assert (entry["arrays"], entry["array_classes"]) == ({"val/c": matrix}, names)
