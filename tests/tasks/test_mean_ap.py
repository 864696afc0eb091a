import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from runner.tasks.mean_ap import MeanAP


def score(images, **options):
    evaluator = MeanAP(["x"], **options)
    for truths, difficult, boxes, scores in images:
        labels = torch.ones(len(truths)).long()
        target = {"boxes": truths[~difficult], "labels": labels[~difficult], "ignored_boxes": truths[difficult]}
        target |= {"ignored_labels": labels[difficult], "ignored_crowd": ~difficult[difficult]}
        found = {"boxes": boxes, "labels": torch.ones(len(boxes)).long(), "scores": scores}
        evaluator.update(lambda _, found=found: [found], ([torch.zeros(3, 8, 8)], [target]), 1)
    return evaluator.compute([evaluator.state()])


def by_vocs_rule(images, threshold):
    """The matching of VOC's development kit, read at COCO's 101 levels of recall."""
    verdicts = []
    for truths, difficult, boxes, scores in images:
        taken = set()
        for index in scores.argsort(descending=True):
            overlap, best = box_iou(boxes[index][None], truths)[0].max(0)
            if overlap < threshold:
                verdicts.append((scores[index], False))
            elif not difficult[best]:
                verdicts.append((scores[index], int(best) not in taken))
                taken.add(int(best))
    hits = np.cumsum([hit for _, hit in sorted(verdicts, reverse=True)])
    precision, recall = hits / np.arange(1, len(hits) + 1), hits / sum(int((~image[1]).sum()) for image in images)
    return np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)])


def test_difficult_objects_follow_vocs_rule():
    torch.manual_seed(0)
    # Pairs that overlap, one plain and one difficult, and one of each alone.
    truths = torch.tensor([[left, 0.0, left + 20, 20] for left in (0, 4, 50, 53, 100, 150)])
    difficult = torch.tensor([False, True, True, False, True, False])
    images = [
        (truths, difficult, truths[torch.randint(6, (12,))] + torch.randn(12, 4), torch.rand(12)) for _ in range(9)
    ]
    expected = [by_vocs_rule(images, threshold) for threshold in np.linspace(0.5, 0.95, 10)]
    assert score(images) == pytest.approx({"map": np.mean(expected), "map50": expected[0]})
    assert score(images, plain_cocoeval=True)["map50"] != pytest.approx(expected[0], abs=0.01)


def test_every_box_that_the_model_gives_counts():
    boxes = torch.tensor([[20.0 * index, 0, 20 * index + 10, 10] for index in range(150)])
    images = [(boxes, torch.zeros(150, dtype=torch.bool), boxes, torch.linspace(0.4, 0.1, 150))]
    assert score(images) == pytest.approx({"map": 1, "map50": 1})
    assert score(images, plain_cocoeval=True)["map"] == pytest.approx(67 / 101)
