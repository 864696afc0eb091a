import json
import pickle
from collections import OrderedDict

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_convert, box_iou

from runner.data.detection.voc import VOC
from runner.models.faster_rcnn import faster_rcnn
from runner.tasks import box_targets
from runner.tasks.detection import Detection
from runner.tasks.mean_ap import MeanAP
from runner.tasks.target_scaling import TargetScaling
from tests.support.boxes import write_rectangles
from tests.support.runs import assert_same_run, callback, record, rows, weights

SMALL = {"min_size": 64, "max_size": 64, "box_batch_size_per_image": 16, "rpn_post_nms_top_n_test": 10}
BASE = ["task=detection", "model=faster_rcnn", "data=voc", "data.root=voc", "model.name=resnet18", "model.stages=1"]
BASE += ["model.pretrained=false", "model.fpn=false", "model.anchor_sizes=[16,24]", "task.min_score=0"]
BASE += [
    "loader.batch_size=2",
    "trainer.max_steps=4",
    "optimizer.lr=0.001",
    *(f"++model.{k}={v}" for k, v in SMALL.items()),
]


@pytest.fixture
def squares():
    write_rectangles(5, side=64, reach=30, box=(18, 22), empty=4)
    return VOC("voc", "train")


def test_folded_weights_give_the_same_boxes_in_stock_torchvision(train, cli, squares):
    run = train(callback("Trip", at=2), base=BASE, code=143)
    cli("resume", run)
    assert_same_run(run, train(base=BASE))
    assert {"loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"} <= set(rows(run, "loss")[0])
    assert EventAccumulator(str(run / "tensorboard")).Reload().Images("val/0")

    backbone = nn.Sequential(OrderedDict(list(resnet18().named_children())[:5]))
    backbone.out_channels = 64
    anchors = AnchorGenerator(((16, 24),), ((0.5, 1, 2),))
    stock = FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, bbox_reg_weights=(1, 1, 1, 1), **SMALL).eval()
    stock.load_state_dict(weights(run))
    ours = [json.loads(line) for line in cli("predict", run, "voc/JPEGImages/0.png", "--json").out.splitlines()]
    boxes = torch.tensor([[row[side] for side in ("left", "top", "right", "bottom")] for row in ours])
    torch.testing.assert_close(boxes, stock([squares[0][0]])[0]["boxes"], atol=1e-3, rtol=0)

    live, fold = torch.load(run / "checkpoints/model_iter_4.pt")["model"], record(run)["facts"]["box_fold"]
    std, mean, layer = torch.tensor(fold["std"]), torch.tensor(fold["mean"]), box_targets.LAYER
    torch.testing.assert_close(weights(run)[f"{layer}.weight"], live[f"{layer}.weight"] * std[:, None])
    torch.testing.assert_close(weights(run)[f"{layer}.bias"], live[f"{layer}.bias"] * std + mean)
    assert "outputs within" in cli("export", run).out


def test_statistics_are_those_of_the_matched_anchors_and_training_uses_them(squares):
    model = faster_rcnn(2, "resnet18", False, stages=1, fpn=False, anchor_sizes=[16, 24], **SMALL).eval()
    images, _ = model.transform([squares[0][0]])
    (anchors,) = model.rpn.anchor_generator(images, [model.backbone(images.tensors)])

    def delta(box, references):
        own, theirs = (box_convert(boxes, "xyxy", "cxcywh") for boxes in (box, references))
        return torch.cat([(own - theirs)[:, :2] / theirs[:, 2:], (own / theirs)[:, 2:].log()], dim=1)

    reds = [squares[index][1]["boxes"] for index in (0, 2)]
    deltas = torch.cat([delta(box, torch.cat([anchors[box_iou(anchors, box)[:, 0] >= 0.5], box])) for box in reds])
    fold = TargetScaling(**box_targets.measure(model, squares))
    assert fold.mean[8:] + fold.std[8:] == pytest.approx(
        deltas.mean(0).tolist() + deltas.std(0, correction=0).tolist(), abs=1e-5
    )

    box_targets.Normalisation(model, fold)
    (chosen,), _, (labels,), (targets,) = model.roi_heads.select_training_samples([reds[0] + 1.5], [squares[0][1]])
    assert labels.tolist() == [2, 2]
    torch.testing.assert_close(targets, (delta(reds[0], chosen) - deltas.mean(0)) / deltas.std(0, correction=0))


def test_a_pyramid_has_statistics_too(squares):
    fold = box_targets.measure(faster_rcnn(2, "resnet18", False, 2, True, [16, 32, 64], **SMALL), squares)
    assert fold["std"][:4] == [1] * 4 and all(0.01 < std < 0.5 for std in fold["std"][4:])


def test_map_by_hand_with_crowd_and_difficult_boxes():
    def score(boxes):
        target = {
            "boxes": torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10]]),
            "labels": torch.tensor([1, 1]),
            "ignored_boxes": torch.tensor([[40.0, 0, 50, 10], [0, 20, 60, 60]]),
            "ignored_labels": torch.tensor([1, 1]),
            "ignored_crowd": torch.tensor([False, True]),
        }
        found = {
            "boxes": torch.tensor(boxes).float().reshape(-1, 4),
            "labels": torch.ones(len(boxes)).long(),
            "scores": torch.linspace(0.9, 0.6, len(boxes)),
        }
        evaluator = MeanAP(["x"])
        evaluator.update(lambda images: [found], ([torch.zeros(3, 64, 64)], [target]), 1)
        return evaluator.compute([evaluator.state()])

    # A hit on the difficult box and one inside the crowd count for nothing; half the recall is 51 of 101 points.
    assert score([[40, 0, 50, 10], [5, 25, 9, 29], [0, 0, 10, 10]])["map50"] == pytest.approx(51 / 101)
    # An overlap of 0.72 passes five of the ten thresholds.
    assert score([[0, 0, 10, 7.2], [20, 0, 30, 7.2]]) == pytest.approx({"map": 0.5, "map50": 1})
    assert score([]) == {"map": 0, "map50": 0}


def test_the_collate_function_goes_to_a_worker_without_the_model():
    task = Detection()
    task.normalisation = nn.Linear(100, 100)
    assert len(pickle.dumps(task.collate)) < 200


@pytest.mark.parametrize("freeze", [False, True])
def test_freeze_norm_keeps_the_pretrained_batch_norm_and_ends_the_warning(train, squares, monkeypatch, freeze):
    pretrained = resnet18(num_classes=1)
    for tensor in (pretrained.bn1.running_mean, pretrained.bn1.weight.data):
        tensor.uniform_(0.5, 1)
    monkeypatch.setattr("runner.models.faster_rcnn.timm_model", lambda *_: pretrained)
    found = weights(train("model.pretrained=true", f"model.freeze_norm={freeze}", "trainer.max_steps=2", base=BASE))
    for name in ("running_mean", "weight"):
        assert torch.equal(found[f"backbone.bn1.{name}"], getattr(pretrained.bn1, name)) == freeze
    assert ("batches of 2, too few" in train.result.err) != freeze
