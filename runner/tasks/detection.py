"""Detection with a torchvision model: an item is (image, {"boxes", "labels"})."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from runner.config.checks import Share
from runner.errors import ConfigError, require
from runner.protocols import Output
from runner.tasks import box_targets
from runner.tasks.conventions import require_task
from runner.tasks.mean_ap import MeanAP
from runner.tasks.sample_scores import Scores, of_boxes
from runner.tasks.target_scaling import TargetScaling


class Detection:
    metric_modes: ClassVar = {"val/map": "max", "val/map50": "max"}

    def __init__(self, normalize_boxes: bool = True, min_score: Share = 0.5, plain_cocoeval: bool = False) -> None:
        require("pycocotools", "detection")
        self.normalize_boxes, self.min_score, self.plain_cocoeval = normalize_boxes, min_score, plain_cocoeval
        self.classes: list[str] | None = None
        self.scaling: TargetScaling | None = None
        if type(self).collate is Detection.collate:  # A bound method would take the model into each spawned worker.
            vars(self)["collate"] = _as_lists

    def check_data(self, facts: Mapping[str, Any]) -> None:
        require_task(facts, "detection")
        self.classes = facts.get("classes")

    def prepare(self, model: nn.Module, facts: Any) -> None:
        if not self.normalize_boxes:
            return
        if not hasattr(model, "roi_heads"):
            raise ConfigError(
                f"task.normalize_boxes needs the box head of a Faster R-CNN, which {type(model).__name__} lacks.\n"
                "Use model=faster_rcnn, or set it to false for another detector."
            )
        self.scaling = TargetScaling(**facts.remember("box_fold", lambda: box_targets.measure(model, facts.train)))
        self.normalisation = box_targets.Normalisation(model, self.scaling)

    def collate(self, items: list[Any]) -> Any:
        return _as_lists(items)

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        return Output(model(*batch))

    def evaluator(self) -> MeanAP:
        return MeanAP(self.classes, self.plain_cocoeval)

    def score_samples(self, output: Output) -> Scores:
        return of_boxes(output.predictions, len(self.classes or ()), self.min_score)

    def folds(self) -> list[TargetScaling]:
        return [self.scaling] if self.scaling else []

    def infer(self, model: nn.Module, images: list[Tensor]) -> Any:
        return model(images)

    def release(self, model: nn.Module) -> None:
        if self.scaling:
            self.normalisation.remove()

    def predict(self, model: nn.Module, images: list[Tensor]) -> list[list[dict[str, Any]]]:
        keys = ("boxes", "labels", "scores")
        return [
            [
                {"class": self.classes[label - 1] if self.classes else label, "score": score}
                | dict(zip(("left", "top", "right", "bottom"), box, strict=True))
                for box, label, score in zip(*(found[key].tolist() for key in keys), strict=True)
                if score >= self.min_score
            ]
            for found in model(images)
        ]


def _as_lists(items: list[Any]) -> Any:
    if not (isinstance(items[0], tuple | list) and len(items[0]) == 2):
        raise ConfigError('task: detection needs items of (image, {"boxes": ..., "labels": ...}).')
    return [image for image, _ in items], [target for _, target in items]
