"""Running a validation so that it leaves evidence on each sample."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.assembly.experiment import Components
from runner.engine.precision import rounding_of
from runner.engine.validation.named_sets import NamedSets, set_and_metric
from runner.engine.validation.validator import Validator
from runner.inference.description import class_names
from runner.inference.samples.evidence import Evidence, Sink
from runner.inference.samples.rows import ScoredSet
from runner.inference.samples.singles import Singles
from runner.inference.samples.watching import Chunks, Watcher
from runner.store.evidence import Summary

log = logging.getLogger(__name__)


class Gathering:
    """One evaluation, or one for each fold of a sweep. With a `sink`, that gets a row for each sample."""

    def __init__(self, sink: Sink | None = None, file: Path | None = None) -> None:
        self.sink, self.file = sink, file and file.expanduser().absolute()  # that the sink will replace
        self.evidence: dict[str, Evidence] = {}  # by split

    def score(
        self, components: Components, validator: Validator | NamedSets, monitored: str | None, fold: int | None
    ) -> dict[str, float]:
        """The validator's metrics."""
        each: Sequence[Validator] = validator.validators if isinstance(validator, NamedSets) else [validator]
        sets: Mapping[Any, Any] = components.val_sets if isinstance(validator, NamedSets) else {None: components.val}
        scored = [ScoredSet(dataset, class_names(components), name, fold) for name, dataset in sets.items()]
        origin_names, task = (
            list(dict.fromkeys(name for one in scored for name in one.origin(0))),
            components.bound_task,
        )
        watchers = []
        for one, part in zip(scored, each, strict=True):
            one.origin_names = origin_names
            evidence = self.evidence.setdefault(part.split, Evidence(self.sink))
            evidence.begin(one)
            part.watcher = watcher = Watcher(task, Chunks(evidence.add), part.precision, needs_loss=bool(self.sink))
            watchers.append(watcher)
        metrics = validator()
        names = [*filter(None, [monitored]), *task.members.metric_modes, "loss"]
        preferred = [set_and_metric(name, list(components.val_sets))[1].removeprefix("val/") for name in names]
        for one, part, watcher in zip(scored, each, watchers, strict=True):
            if self.sink and not watcher.is_offered:
                _score_singly(Singles(components, one.dataset, part), part, watcher)
            watcher.chunks.flush()
            own = {name.removeprefix(f"{part.split}/"): value for name, value in metrics.items()}
            self.evidence[part.split].end(
                own, preferred, lambda states: task.evaluator(alone=True).compute(states), rounding_of(part.precision)
            )
        return metrics

    def summaries(self) -> list[Summary]:
        return [evidence.summary(split) for split, evidence in self.evidence.items()]


def _score_singly(singles: Singles, validator: Validator, watcher: Watcher) -> None:
    """After the validation itself, whose metrics must not depend on whether rows were asked for."""
    if reason := singles.why_not():
        log.warning(f"The rows have no loss, because {reason}.")
        watcher.needs_loss = False
        validator()
    else:
        singles.score(watcher.chunks)
