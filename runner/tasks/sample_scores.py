"""What the built-in tasks give as `score_samples`: columns with an entry for each sample of a batch.

A name that starts with an underscore goes into the totals of an evaluation, and into no row.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.tasks.conventions import IGNORED, precise

Scores = dict[str, Tensor | Sequence[object]]
TALLIES = "_tallies"  # (N, 3, classes): the hits, what was predicted, and what is true
CONFUSION = "_confusion"  # (N, true class, predicted class)
ERRORS = "_errors"  # (N, 2, targets): squared and absolute
STATES = "_states"  # each sample's entry in its evaluator's state
_MOST_CLASSES = 256  # of a confusion matrix for each sample
_SAME_BOX = 0.5  # the overlap from which a box counts as found


def of_classes(logits: Tensor, labels: Tensor) -> Scores:
    if logits.ndim > 2:
        return of_positions(logits, labels)
    is_soft = labels.is_floating_point()
    loss = F.cross_entropy(precise(logits), precise(labels) if is_soft else labels, reduction="none")
    labels = labels.argmax(1) if is_soft else labels
    return {"loss": loss, "count": labels != IGNORED, "label": labels, "probabilities": logits.float().softmax(1)}


def of_positions(logits: Tensor, labels: Tensor) -> Scores:
    """With a class for each pixel or step."""
    losses = precise(F.cross_entropy(logits.float(), labels, reduction="none")).flatten(1)
    true = (labels.argmax(1) if labels.is_floating_point() else labels).flatten(1)
    found, kept, classes = logits.argmax(1).flatten(1), true != IGNORED, logits.shape[1]
    count = kept.sum(1)
    scores: Scores = {"loss": losses.sum(1) / count.clamp(min=1), "count": count}
    scores["accuracy"] = precise((found == true).sum(1)) / count.clamp(min=1)
    if classes <= _MOST_CLASSES:
        cells = (torch.arange(len(true), device=true.device)[:, None] * classes + true) * classes + found
        confusion = cells[kept].bincount(minlength=len(true) * classes**2).view(-1, classes, classes)
        hits = confusion.diagonal(0, 1, 2)
        union = confusion.sum(1) + confusion.sum(2) - hits
        scores["iou"] = precise(hits / union.clamp(min=1)).sum(1) / (union > 0).sum(1).clamp(min=1)
        scores[CONFUSION] = confusion
    return scores


def of_tokens(logits: Tensor, following: Tensor) -> Scores:
    pairs = zip(logits, following.long(), strict=True)  # One at a time, since all the logits are large.
    totals = torch.stack([F.cross_entropy(own.float(), targets, reduction="sum") for own, targets in pairs])
    return of_token_losses(totals, following)


def of_token_losses(totals: Tensor, following: Tensor) -> Scores:
    count = (following != IGNORED).sum(1)
    return {"loss": precise(totals) / count.clamp(min=1), "count": count}


def of_tags(logits: Tensor, targets: Tensor, threshold: float) -> Scores:
    probabilities = logits.float().sigmoid()
    found, true = probabilities > threshold, targets > 0.5
    return {
        "loss": F.binary_cross_entropy_with_logits(precise(logits), precise(targets), reduction="none").mean(1),
        "label": true,
        "prediction": found,
        "probabilities": probabilities,
        TALLIES: torch.stack([found & true, found, true], 1),
    }


def of_values(losses: Tensor, values: Tensor, targets: Tensor) -> Scores:
    """All of shape (N, targets)."""
    errors = precise(values) - precise(targets)
    scores: Scores = {"loss": losses.mean(1), ERRORS: torch.stack([errors**2, errors.abs()], 1)}
    for name, table in (("label", targets), ("prediction", values)):
        columns = table.unbind(1)
        scores |= {name if len(columns) == 1 else f"{name}_{number}": each for number, each in enumerate(columns)}
    return scores


def of_boxes(images: Sequence[tuple[Mapping[str, object], ...]], classes: int, min_score: float) -> Scores:
    """Each image has its target and what was found, as arrays. Validation has no loss for a detector."""
    pairs = [[{name: torch.as_tensor(array) for name, array in part.items()} for part in image] for image in images]
    size = max(classes, *(int(part["labels"].max()) for pair in pairs for part in pair if len(part["labels"])), 1)
    tallies = torch.stack([_matched(target, found, size, min_score) for target, found in pairs])
    hits, found, true = tallies.sum(2).unbind(1)
    by_class: Scores = {TALLIES: tallies[..., :classes]} if classes else {}
    return {"boxes": true, "missed": true - hits, "extra": found - hits, STATES: images, **by_class}


def _matched(target: Mapping[str, Tensor], found: Mapping[str, Tensor], classes: int, min_score: float) -> Tensor:
    """As in COCO's rule, the surest box takes the free object that it overlaps most. Ignored objects excuse a box."""
    from torchvision.ops import box_iou

    order = found["scores"].argsort(descending=True, stable=True)
    order = order[found["scores"][order] >= min_score]
    boxes, labels = found["boxes"][order], found["labels"][order]

    def overlaps(prefix: str) -> Tensor:
        others = target.get(f"{prefix}boxes", boxes[:0]).reshape(-1, 4)
        return box_iou(boxes, others) * (labels[:, None] == target.get(f"{prefix}labels", labels[:0]))

    free, is_hit = overlaps(""), torch.zeros(len(boxes), dtype=torch.bool)
    for number, row in enumerate(free):
        if len(row) and row.max() >= _SAME_BOX:
            is_hit[number], free[:, int(row.argmax())] = True, 0
    counts = is_hit | ~(overlaps("ignored_") >= _SAME_BOX).any(1)
    rows = labels[is_hit], labels[counts], target["labels"].long()
    return torch.stack([each.bincount(minlength=classes + 1)[1 : classes + 1] for each in rows])  # 0 is the background.
