import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner import Output
from runner.config.compose import CONF
from tests.device.cases import (
    RECIPES,
    Case,
    assert_agree,
    assert_trained_alike,
    check_against_the_cpu,
    check_no_waits,
    slow_but,
)
from tests.support import shards
from tests.support.language import save_bert, write_lines
from tests.support.own_loss import on_bert
from tests.support.runs import PARTS, TINY, record
from tests.support.targets import data


def metric(name, kind, arguments="task:multiclass,num_classes:auto"):
    return f"+metrics.{name}={{_target_:torchmetrics.{kind},{arguments}}}"


def blobs(size, seed):
    return f"{{_target_:{PARTS}.Blobs,size:{size},seed:{seed}}}"


def tiny(*overrides):
    return lambda: Case([*TINY, *overrides])


def recipe(name, *overrides):
    def make():
        case = RECIPES[name]()
        case.overrides += overrides
        return case

    return make


def segmentation(*overrides):
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path("set", folder).mkdir(parents=True)
    for index in range(10):
        values = rng.choice([0, 1, 2, 255], (2, 2)).repeat(4, 0).repeat(4, 1).astype(np.uint8)
        Image.fromarray((values[..., None] == range(3)).astype(np.uint8) * 255).save(f"set/images/{index}.bmp")
        Image.fromarray(values).save(f"set/masks/{index}.png")
    model = ["task=segmentation", "model=unet", "model.channels=[4,4]", "loader.batch_size=4"]
    return Case([*model, "data=masks", "data.root=set", "data.size=8", *overrides], ["set/images/0.bmp"])


def multilabel():
    Image.new("L", (4, 4), 200).save("new.png")
    reader = "+data.predict={_target_:runner.data.images.files.SmallImageFiles,input_shape:[1,4,4]}"
    scores = metric("ap", "AveragePrecision", "task:multilabel,num_labels:3")
    return Case([*TINY, "task=multilabel", "task.threshold=0.1", *data("hot"), reader, scores], ["new.png"])


def large_targets():
    case = RECIPES["table"]()
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n % 7 / 7},{10**9 + n % 7 / 3}\n" for n in range(50)))
    return case


def sharded_files():
    write_lines("rows.jsonl", shards.rows(50))
    node = f"{{_target_:runner.data.shards.Shards,decode:{shards.__name__}.decode,files:rows.jsonl}}"
    return Case([*TINY, "~data", f"+data.train={node}", f"+data.val={node}", "+hydra.job.env_set.XDG_CACHE_HOME=cache"])


def tagged_words():
    save_bert()
    return Case([*on_bert(), "model.dropout=0", "loader.batch_size=8", metric("f1", "F1Score", "task:binary")])


STREAM = "{_target_:tests.support.streams.Plain,size:40,noise:0.1}"
LIVE = "{_target_:tests.support.live.Relabelled}"
SCORES = [metric("f1", "F1Score"), metric("auc", "AUROC"), metric("confusion", "ConfusionMatrix")]
# Each name begins with its task's.
TASKS = {
    "classification": tiny("task.label_smoothing=0.1", *SCORES),
    "classification-mixup": tiny("task.mixup=0.4", "task.cutmix=1"),
    "classification-weights": tiny("task.class_weights=[1,2,3]"),
    "classification-balanced": tiny(*data("void"), "task.class_weights=balanced", "task.ignore_label=255"),
    "classification-soft": tiny(*data("soft")),
    "classification-dicts": tiny(*data("dict")),
    "classification-sets": tiny("~data.val", f"+data.val={{a:{blobs(9, 1)},b:{blobs(14, 2)}}}", *SCORES[:1]),
    "classification-stream": tiny("~data.train", "~data.val", f"+data.train={STREAM}", f"+data.val={STREAM}"),
    "classification-live": tiny("~data.train", f"+data.train={LIVE}", "data.live=true", "trainer.max_steps=10"),
    "classification-shards": sharded_files,
    "classification-lora": tiny("adapter=lora", "adapter.rank=2"),
    "detection": recipe(
        "bccd", "task.normalize_boxes=false", "model.fpn=true", "~freezer.rules.early", "model.anchor_sizes=[16,24]"
    ),
    "language_model": recipe("text", metric("top", "Accuracy", "task:multiclass,num_classes:7")),
    "language_model-answers": recipe("lora", "+metrics.cer._target_=torchmetrics.text.CharErrorRate"),
    "model_loss": tagged_words,
    "multilabel": multilabel,
    "regression": recipe("table", "task.loss=huber", metric("r", "PearsonCorrCoef", "num_outputs:1")),
    "regression-offset": large_targets,
    "segmentation": lambda: segmentation(metric("iou", "JaccardIndex")),
    "segmentation-weights": lambda: segmentation("task.class_weights=balanced", "task.label_smoothing=0.1"),
}


def test_every_task_has_a_case():
    apart = {"lightning"}  # Importing it is slow, so test_lightning.py has its case.
    assert {name.partition("-")[0] for name in TASKS} | apart == {path.stem for path in CONF.glob("task/*.yaml")}


@pytest.mark.parametrize("name", slow_but(TASKS, "classification", "multilabel", "regression-offset", "segmentation"))
def test_a_task_trains_scores_and_predicts_as_on_the_cpu(train, cli, device, name):
    check_against_the_cpu(TASKS[name](), train, cli, device)


@pytest.mark.parametrize("passes", slow_but([1, 2], 2))
@pytest.mark.parametrize(
    "name",
    slow_but(
        [name for name in TASKS if name not in ("detection", "language_model-answers")],
        *("classification-mixup", "classification-balanced", "language_model", "regression-offset"),
    ),
)
def test_the_host_does_not_wait_between_a_tasks_log_lines(train, device, waits, name, passes):
    check_no_waits([*TASKS[name]().on(device), f"trainer.accumulate={passes}"], train, waits, passes)


def test_the_test_set_and_a_matrix_are_scored_as_on_the_cpu(train, cli, device):
    case = Case([*TINY, f"data.test={blobs(10, 3)}", *SCORES])
    run, on_cpu = train(base=case.on(device)), train(base=case.on("cpu"))
    assert_trained_alike(run, on_cpu, device)
    assert_agree([cli("eval", run, "--split=test").json()], [cli("eval", on_cpu, "--split=test").json()], device)
    found, expected = (json.loads((each / "arrays/test/6.json").read_text()) for each in (run, on_cpu))
    assert found == expected and np.sum(found["test/confusion"]) == 10


@pytest.mark.parametrize("mode", slow_but(["smoke", "overfit", "anomaly"], "anomaly"))
def test_a_debug_mode_trains_as_on_the_cpu(train, device, mode):
    case = Case([*TINY, f"debug={mode}", "+model.batch_norm=true", f"data.test={blobs(10, 3)}"])
    assert_trained_alike(train(base=case.on(device)), train(base=case.on("cpu")), device)


def steep(model, batch):
    """Its loss is finite, and its gradient is not."""
    logits = model(batch[0])
    return Output({"loss": (logits - logits.detach()).square().sqrt().mean()})


@pytest.mark.hardware("an exception in a backward hook aborts a process that uses the stand-in")
def test_a_nan_in_the_backward_pass_is_traced_to_its_place(train, device):
    train("debug=anomaly", "~task", "+task._target_=tests.device.test_tasks.steep", f"trainer.device={device}", code=1)
    assert "NaN at step 0: it was made in the backward pass of the task's loss" in train.result.err


class Showing:
    """Logs each form of value from the device."""

    def after_validation(self, run):
        ramp = torch.linspace(0, 1, 12, device=run.group.device)
        for name, value in {"number": ramp.sum(), "picture": ramp.view(3, 2, 2), "table": ramp.view(3, 4)}.items():
            run.log(name, value)


SHOWING = "callbacks.showing={_target_:tests.device.test_tasks.Showing}"


def test_tensorboard_gets_the_cpus_graph_pictures_and_numbers(train, device):
    found, expected = (
        EventAccumulator(str(train(SHOWING, "logger=tensorboard", f"trainer.device={kind}") / "tensorboard")).Reload()
        for kind in (device, "cpu")
    )
    assert found.Scalars("number")[0].value == pytest.approx(6)
    assert [node.op for node in found.Graph().node] == [node.op for node in expected.Graph().node]
    for tag in ("picture/0", "table/heat_map"):
        assert found.Images(tag)[0].encoded_image_string == expected.Images(tag)[0].encoded_image_string


@pytest.mark.slow
def test_a_detectors_pictures_reach_tensorboard(train, device):
    run = train("logger=tensorboard", "trainer.max_steps=1", base=RECIPES["bccd"]().on(device))
    assert EventAccumulator(str(run / "tensorboard")).Reload().Images("val/0")[0].width == 48


@pytest.mark.slow
def test_mlflow_gets_pictures_and_numbers(train, device, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    uri = f"sqlite:///{Path('store.db').absolute()}"
    run = train(SHOWING, "logger=mlflow", f"logger.tracking_uri={uri}", f"trainer.device={device}")
    client = mlflow.MlflowClient(uri)
    (entry,) = client.search_runs([client.get_experiment_by_name("runner").experiment_id])
    assert entry.data.metrics["val/loss"] == record(run)["metrics"]["val/loss"]
    assert list(Path().rglob("artifacts/images/picture*.png"))
