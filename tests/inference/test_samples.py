"""`eval --samples`. The expected values come from plain PyTorch, scikit-learn and SciPy."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.metrics import confusion_matrix, jaccard_score, precision_recall_fscore_support
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import runner
from runner import Output
from runner.inference.samples import watching
from runner.inference.samples.interval import Buckets
from runner.tasks.classification import Classification
from runner.tasks.sample_scores import TALLIES, of_boxes
from tests.support import spikes
from tests.support.parts import Blobs, Net, blobs, only_nonzero, two_losses
from tests.support.runs import PARTS, TINY, record

QUICK = "trainer.epochs=2", "loader.batch_size=12", "logger=none", "trainer.device=cpu"
NAMES = ["=cat", "dog", "<b>eel"]


class Named(Blobs):
    classes = NAMES

    def __init__(self, size, seed=0, flipped=(), **_):
        super().__init__(size, seed)
        if flipped:  # Each class has a bright row of its own, so that a model can be sure.
            self.images = self.images / 4 + 2 * F.one_hot(self.labels, 4)[:, None, :, None]
        self.labels[list(flipped)] = (self.labels[list(flipped)] + 1) % 3

    def origin(self, index):
        return {"file": f"blob{index}.png", "loss": "its own"}


def named(split, size, seed=0, flipped=()):
    return (
        f"~data.{split}",
        f"+data.{split}={{_target_:{__name__}.Named,size:{size},seed:{seed},flipped:{list(flipped)}}}",
    )


def mean_loss(rows):
    return sum(row["loss"] * row["count"] for row in rows) / sum(row["count"] for row in rows)


def evidence(directory):
    return json.loads(Path(directory, "evidence.json").read_text())["sets"][0]


def trained(*overrides, **given):
    torch.manual_seed(0)
    given = {"model": Net(), "train": Blobs(48), "val": Blobs(30, 1)} | given
    return runner.train(*QUICK, *overrides, directory="run", **given)


def test_the_rows_and_the_classes_are_those_of_the_model(train, cli, monkeypatch):
    monkeypatch.setattr(watching, "_MOST_ROWS", 20)  # several chunks
    run = train(*named("train", 48), *named("val", 50, 1))
    images, labels = blobs(50, 1)
    logits = runner.load(run).model(images).detach()
    said = cli("eval", run, "--samples", "rows.parquet")
    rows = pl.read_parquet("rows.parquet")
    assert rows.columns == [
        "index",
        "file",
        "origin_loss",
        "loss",
        "count",
        "label",
        "prediction",
        *(f"p_{n}" for n in NAMES),
    ]
    assert rows["file"].to_list() == [f"blob{index}.png" for index in rows["index"]] and len(rows) == 50
    assert rows["loss"].to_list() == pytest.approx(F.cross_entropy(logits, labels, reduction="none").tolist(), rel=1e-5)
    assert rows["p_dog"].to_list() == pytest.approx(logits.softmax(1)[:, 1].tolist(), abs=1e-6)
    assert rows["prediction"].to_list() == [NAMES[at] for at in logits.argmax(1)]
    assert mean_loss(rows.to_dicts()) == pytest.approx(record(run)["metrics"]["val/loss"], rel=1e-9)
    assert runner.load(run).samples() == rows.to_dicts()

    found, (precision, recall, _, count) = evidence(run), precision_recall_fscore_support(labels, logits.argmax(1))
    assert [(c["precision"], c["recall"], c["count"]) for c in found["classes"]] == list(
        zip(precision, recall, count, strict=True)
    )
    assert found["confusion"] == confusion_matrix(labels, logits.argmax(1)).tolist()
    wilson = stats.binomtest(int((logits.argmax(1) == labels).sum()), 50).proportion_ci(method="wilson")
    assert (found["interval"]["low"], found["interval"]["high"]) == pytest.approx(wilson)
    assert [each["row"]["index"] for each in found["worst"]] == rows.sort("loss", descending=True)["index"][
        :16
    ].to_list()
    assert f"dog     {precision[1]:.3f}" in said.err and f"95% interval of {wilson.low:.4g}" in said.err
    assert json.loads(said.out) == json.loads(cli("eval", run).out) and evidence(run) == found

    cli("eval", run, "--samples", "rows.csv")
    cli("eval", run, "--samples", "rows.jsonl")
    assert pl.read_ndjson("rows.jsonl")["label"].to_list() == rows["label"].to_list()
    lines = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert [line["label"] for line in lines[:3]] == ["'=cat", "dog", "<b>eel"] and len(lines) == 50
    assert ".csv, .parquet or .jsonl" in cli("eval", run, "--samples", "rows.xlsx", code=2).err


@pytest.mark.parametrize("task", [two_losses, only_nonzero])
def test_an_own_task_gets_its_loss_on_one_sample_at_a_time(task):
    result = trained(task=task)
    rows, (images, labels) = result.samples(), blobs(30, 1)
    with torch.no_grad():
        outputs = [task(result.model, (images[[at]], labels[[at]])) for at in range(30)]
    expected = [float(sum(output.losses.values())) for output in outputs]
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-5)
    assert mean_loss(rows) == pytest.approx(result.metrics["val/loss"], rel=1e-5)
    assert ("fit" in rows[0]) == (task is two_losses)


def test_a_task_that_couples_its_samples_has_no_loss_in_its_rows(capsys):
    rows = trained(task=spikes.in_batch_negatives).samples()
    assert rows == [{"index": index, "loss": None, "count": 1} for index in range(30)]
    assert "couples its samples" in capsys.readouterr().err


def test_a_task_can_score_its_samples_itself():
    class Own:
        def __call__(self, model, batch):
            each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return Output({"loss": each.mean()}, predictions=each)

        def score_samples(self, output):
            return {"loss": output.predictions, "hard": output.predictions > self.limit}

    task = Own()
    task.limit, result = 1, trained(task=task)
    rows = result.samples()
    assert mean_loss(rows) == pytest.approx(result.metrics["val/loss"]) and all(
        r["hard"] == (r["loss"] > 1) for r in rows
    )
    task.limit = torch.ones(2, 1)
    with pytest.raises(runner.ConfigError, match="hard has the shape"):
        result.samples()


def test_a_subclass_with_another_loss_does_not_get_the_inherited_one():
    class Doubled(Classification):
        evaluator = None

        def __call__(self, model, batch):
            output = super().__call__(model, batch)
            output.losses = {"loss": 2 * output.losses["loss"]}
            return output

    result = trained(task=Doubled())
    rows = result.samples()
    assert mean_loss(rows) == pytest.approx(result.metrics["val/loss"], rel=1e-5) and "p_2" in rows[0]


def test_regression_gives_values_in_the_targets_units(cli):
    images = blobs(60)[0]
    data = TensorDataset(images, 100 + 5 * images.flatten(1)[:, :2])
    result = trained("task=regression", model=Net(classes=2), train=data, val=data)
    rows = result.samples()
    assert [row["prediction_1"] for row in rows] == pytest.approx(result.model(images)[:, 1].tolist(), rel=1e-5)
    assert [row["label_0"] for row in rows] == data.tensors[1][:, 0].tolist()
    assert mean_loss(rows) == pytest.approx(result.metrics["val/loss"], rel=1e-6)


def test_several_labels_are_joined_and_pixels_are_counted():
    images = blobs(24)[0]
    tags = TensorDataset(images, (images.flatten(1)[:, :3] > 0).float())
    rows = trained("task=multilabel", train=tags, val=tags).samples()
    assert [row["label"] for row in rows] == [
        "; ".join(str(at) for at in range(3) if row[at]) for row in tags.tensors[1]
    ]

    masks = (images[:, 0] > 0).long().masked_fill(images[:, 0] > 2, 255)
    data = TensorDataset(images, masks)
    result = runner.train(*QUICK, "task=segmentation", model=nn.Conv2d(1, 2, 1), train=data, val=data)
    rows = result.samples()
    kept, found = masks[0] != 255, result.model(images[:1]).argmax(1)[0]
    assert rows[0]["iou"] == pytest.approx(jaccard_score(masks[0][kept], found[kept], average="macro"))
    assert [row["count"] for row in rows] == (masks != 255).flatten(1).sum(1).tolist()
    assert mean_loss(rows) == pytest.approx(result.metrics["val/loss"], rel=1e-6)


def test_boxes_are_matched_once_and_difficult_ones_excuse():
    here, there, far = [0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]
    target = {"boxes": np.float32([here, there]), "labels": np.array([1, 2])}
    target |= {"ignored_boxes": np.float32([far]), "ignored_labels": np.array([1])}
    found = {"boxes": np.float32([here, here, there, far, there]), "labels": np.array([1, 1, 1, 1, 2])}
    scores = of_boxes([(target, found | {"scores": np.float32([0.9, 0.8, 0.7, 0.6, 0.4])})], 2, 0.5)
    assert scores[TALLIES].tolist() == [[[1, 0], [3, 0], [1, 1]]] and (scores["missed"], scores["extra"]) == (1, 2)


@pytest.mark.parametrize("size", [200, 20_000])
def test_the_interval_is_the_bootstraps(size):
    losses, buckets = np.random.default_rng(0).exponential(size=size), Buckets()
    buckets.add(np.arange(size), {"loss": losses, "count": np.ones(size), "_samples": np.ones(size)})
    low, high = stats.bootstrap([losses], np.mean, n_resamples=1000, method="percentile", rng=0).confidence_interval
    assert buckets.interval("loss", None) == pytest.approx((low, high), abs=0.08 * (high - low))


def test_the_interval_is_by_groups_where_there_are_any(train, cli):
    """Each of 25 samples is there eight times, which tells no more than 25 do."""
    val = f"+data.val._target_={__name__}.Repeated"
    run = train("~data.val", val)
    assert "from resampling its 25 groups" in cli("eval", run).err
    found = evidence(run)["interval"]
    assert runner.load(run).samples()[17]["group"] == "patient 2"
    wilson = stats.binomtest(round(25 * found["value"]), 25).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(wilson, abs=0.02)


class Repeated(TensorDataset):
    def __init__(self):
        super().__init__(*(tensor.repeat_interleave(8, 0) for tensor in blobs(25, 1)))
        self.groups = [f"patient {index // 8}" for index in range(200)]


def test_the_training_set_is_scored_without_augmentation(train, cli):
    run = train("data.augment.flip=true", "data.augment.shift=1")
    images, labels = blobs(50)
    said = cli("eval", run, "--split", "train")
    assert json.loads(said.out)["train/loss"] == pytest.approx(
        F.cross_entropy(runner.load(run).model(images), labels).item()
    )
    assert "without_augmentation" not in said.err
    assert "without_augmentation" in cli("eval", train("data.noise=0.1"), "--split", "train").err
    assert "Leave one out" in cli("eval", run, "--split", "train", "--data", ".", code=2).err


def test_named_sets_share_one_file(train, cli):
    sets = f"+data.val={{a:{{_target_:{PARTS}.Blobs,size:5}},b:{{_target_:{__name__}.Named,size:7}}}}"
    run = train("~data.val", sets, "trainer.slices=3")
    assert "val/b/accuracy is" in cli("eval", run, "--samples", "rows.parquet").err
    rows = pl.read_parquet("rows.parquet")
    assert rows["set"].to_list() == ["a"] * 5 + ["b"] * 7 and rows["file"].to_list()[4:6] == [None, "blob0.png"]


def test_a_validation_that_runs_out_of_memory_gives_each_row_once():
    class Cramped(Net):
        calls = None

        def forward(self, images):
            if self.calls is not None and len(images) > 5 and next(self.calls) > 0:
                raise torch.OutOfMemoryError
            return super().forward(images)

    result = trained("trainer.accumulate=auto", model=Cramped())
    expected, Cramped.calls = result.samples(), iter(range(100))
    rows = result.samples()
    assert next(Cramped.calls) > 2 and [row["index"] for row in rows] == list(range(30))
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in expected], rel=1e-5)


def test_a_sweep_over_folds_scores_each_sample_once_and_finds_flipped_labels(cli, spawn):
    flipped = sorted(random.Random(0).sample(range(150), 8))
    data = *named("train", 150, 0, flipped), "data.val=null", "data.folds=3", "data.fold=0,1,2"
    spawn("--multirun", *TINY, *data, "optimizer.lr=0.01", "trainer.epochs=12", "hydra.sweep.dir=sweep").wait(0)
    said = cli("eval", "sweep", "--samples", "rows.csv")
    rows = pl.read_csv("rows.csv").sort("index")
    assert rows["index"].to_list() == list(range(150)) and rows["file"][7] == "blob7.png"
    suspects = rows.filter("suspect")["index"].to_list()
    assert len(suspects) >= 7 and set(suspects) <= set(flipped) and f"{len(suspects)} labels are probably" in said.err
    for fold in range(3):
        own = rows.filter(pl.col("fold") == fold).to_dicts()
        assert mean_loss(own) == pytest.approx(record(f"sweep/{fold}")["metrics"]["val/loss"])
    assert sorted(each["row"]["index"] for each in evidence("sweep")["suspect"]) == suspects

    cli("report", "sweep")
    page = Path("sweep/report.html").read_text()
    assert all(
        f"<h2>{title}</h2>" in page for title in ("Classes", "Confusion matrix", "Suspect labels", "Worst samples")
    )
    assert page.count('<img src="data:image/png') == 16 + len(suspects) and "<b>eel" not in page
    Path("sweep/1/run.json").rename("sweep/1/gone.json")
    assert "no finished run of data.fold=1" in cli("eval", "sweep", code=2).err


def test_a_table_keeps_its_rows_and_its_file(train, cli, monkeypatch):
    lines = [f"{index % 7},{index % 5},{'yes' if index % 7 > 3 else 'no'}" for index in range(40)]
    Path("table.csv").write_text(text := "\n".join(["a,b,answer", *lines]))
    table = "data=csv", "data.path=table.csv", "data.target=answer", "model=mlp", *QUICK
    indices = []
    for fold in (0, 1):
        rows = runner.load(run := train(*table, "data.folds=2", f"data.fold={fold}", base=[])).samples()
        assert all(row["row"] == row["index"] + 2 and row["label"] == lines[row["index"]].split(",")[2] for row in rows)
        indices += [row["index"] for row in rows]
    assert sorted(indices) == list(range(40))
    monkeypatch.setattr("runner.inference.evaluate.build_validator", lambda *_: pytest.fail("It began to score."))
    Path("new.csv").write_text(text)
    for file, *more in (["table.csv"], ["table.csv", "data.path=new.csv"], ["new.csv", "--data", "new.csv"]):
        assert "the run's own data" in cli("eval", run, "--samples", file, *more, code=2).err
    assert Path("table.csv").read_text() == text


def test_a_lightning_module_is_scored_by_its_validation_step():
    from tests.support.lightning_modules import LitNet

    result = trained(model=LitNet())
    images, labels = blobs(30, 1)
    expected = F.cross_entropy(result.model(images), labels, reduction="none").tolist()
    assert [row["loss"] for row in result.samples()] == pytest.approx(expected, rel=1e-5)
