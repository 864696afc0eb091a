"""The config's `metrics`: torchmetrics objects, fed on each rank and merged from their states."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from runner.errors import ConfigError
from runner.system.devices import CPU
from runner.system.internals import tree_leaves, tree_map_only
from runner.tasks.answers import Answers
from runner.tasks.metric_inputs import shaped_for, takes_text, texts_for

State = dict[str, dict[str, Any]]  # by the path of each `Metric`, since one may wrap others


class Metrics:
    answers: Answers | None = None  # makes the inputs of the text metrics; None: the task's predictions are those

    def __init__(self, metrics: Mapping[str, object], classes: Sequence[object] = ()) -> None:
        self.classes = list(map(str, classes))
        self.metrics: dict[str, Metric | MetricCollection] = {}
        for name, metric in metrics.items():
            if not isinstance(metric, Metric | MetricCollection):
                raise ConfigError(f"metrics.{name} is a {type(metric).__name__}. Name a torchmetrics.Metric class.")
            self.metrics[name] = metric
            for _, part in _parts(metric):
                # Its own exchange between ranks fails where one has no samples, and in the trial before training.
                part.distributed_available_fn = _never
        members = [(name, each) for name, metric in self.metrics.items() for each in _members(metric)]
        self.of_text = [(name, each) for name, each in members if takes_text(each)]
        self._is_all_text = len(self.of_text) == len(members)

    def fresh(self) -> "Metrics":
        return copy.deepcopy(self, {id(self.answers): self.answers})

    @property
    def needs_predictions(self) -> bool:
        """Whether any metric gets the task's predictions, such as logits, rather than generated answers."""
        return not (self.answers and self._is_all_text)

    def update_texts(self, answers: list[str], references: list[str]) -> None:
        for _, metric in self.of_text if answers else ():
            metric.update(*texts_for(metric, answers, references))

    def gives(self, name: str) -> bool:
        return name.partition("/")[0] in self.metrics

    def mode(self, name: str) -> str | None:
        """Whether a lower or a higher value of a result, such as "val/f1" or "val/each/cat", is better."""
        # The name of a validation set may come before the metric's.
        metric = next((self.metrics[word] for word in name.split("/")[1:3] if word in self.metrics), None)
        stated = {part.higher_is_better for _, part in _parts(metric)} - {None} if metric is not None else set()
        return ("max" if stated.pop() else "min") if len(stated) == 1 else None

    def update(self, predictions: Any, targets: Any, whole: tuple[Any, Any] | None = None) -> None:
        """`whole` are the task's logits and labels, before its `for_metrics` made the other two of them."""
        if isinstance(targets, Tensor) and not targets.numel():
            return
        device = next((leaf.device for leaf in tree_leaves(predictions) if isinstance(leaf, Tensor)), CPU)
        for name, metric, pair in self._inputs((predictions, targets), whole):
            # Copies, because a metric may keep or change what it gets.
            found, true = tree_map_only(Tensor, _own_copy, pair)
            if _wants_one_column(metric, found, true):
                found = found[:, 1]
            try:
                with torch.autocast(device.type, enabled=False):
                    metric.to(device).update(found, true)
            except (ValueError, RuntimeError, TypeError, IndexError) as error:
                raise ConfigError(
                    f"metrics.{name} cannot take predictions of {_shape(found)} and targets of {_shape(true)}: {error}"
                ) from error

    def _inputs(
        self, rows: tuple[Any, Any], whole: tuple[Any, Any] | None
    ) -> Iterator[tuple[str, Metric | MetricCollection, tuple[Any, Any]]]:
        is_tensors = whole and all(isinstance(value, Tensor) for value in (*rows, *whole))
        is_flattened = whole and is_tensors and rows[0].ndim == 2 < whole[0].ndim == whole[1].ndim + 1
        of_text = {name for name, _ in self.of_text}
        if of_text and not self.answers and isinstance(rows[0], Tensor):
            raise ConfigError(
                f"metrics.{min(of_text)} compares texts, and the task gives tensors. runner generates answers only for "
                "task=language_model with data=instructions. Remove it, or have your own task predict strings."
            )
        for name, metric in self.metrics.items():
            if self.answers and name in of_text:
                others = (each for each in _members(metric) if not takes_text(each))
                yield from ((name, each, (whole and shaped_for(each, *whole)) or rows) for each in others)
            elif not (whole and is_flattened and (shaped := shaped_for(metric, *whole))):
                yield name, metric, rows
            elif isinstance(metric, MetricCollection):  # Its members may need different forms.
                yield from ((name, each, shaped_for(each, *whole) or rows) for each in metric.values(copy_state=False))
            else:
                yield name, metric, shaped

    def axes(self, name: str, array: Tensor) -> dict[str, list[str]]:
        """The classes that the "rows" or the "columns" of a result stand for, if any. A vector is one row."""
        own, *keys = name.split("/")
        metric = self.metrics[own]
        if isinstance(metric, MetricCollection) and keys:
            metric = dict(metric.items(copy_state=False)).get(keys[0], metric)
        parts = [part for _, part in _parts(metric)]
        kinds = " ".join(type(part).__name__ for part in parts)
        # A curve's points or the samples may be as many as the classes.
        is_other = any(getattr(part, "multidim_average", None) == "samplewise" for part in parts)
        if is_other or "Curve" in kinds or "ROC" in kinds.replace("AUROC", ""):
            return {}
        classes = self.classes[0 if all(getattr(part, "include_background", True) for part in parts) else 1 :]
        if not classes or len(array) != len(classes) or ("StatScores" in kinds and array.ndim == 1):
            return {}
        if array.ndim == 1:
            return {"columns": classes}
        is_square = array.shape[1:] == (len(classes),) and "StatScores" not in kinds
        return {"rows": classes, "columns": classes} if is_square else {"rows": classes}

    def state(self) -> dict[str, State]:
        """Of those that have had samples."""
        return {
            name: tree_map_only(Tensor, Tensor.cpu, {path: part.metric_state for path, part in _parts(metric)})
            for name, metric in self.metrics.items()
            if any(part.update_called for _, part in _parts(metric))
        }

    def compute(self, states: list[dict[str, State]]) -> dict[str, Tensor]:
        """Each result as a tensor. The entries of a dict or a tuple are named <metric>/<key>."""
        results: dict[str, Tensor] = {}
        for name, metric in self.metrics.items():
            if not (shares := [state[name] for state in states if name in state]):
                results[name] = torch.tensor(torch.nan)
                continue
            merged = copy.deepcopy(metric)
            for path, part in _parts(merged) if len(states) > 1 else ():
                _merge(part, [share[path] for share in shares])
            results |= _flat(name, merged.compute())
        return results


def _merge(metric: Metric, shares: list[dict[str, Any]]) -> None:
    """As `Metric.sync` does. `merge_state` refuses many metrics, and any that does not set `full_state_update`."""
    for key, reduce in metric._reductions.items():
        values = [tree_map_only(Tensor, lambda value: value.to(metric.device), share[key]) for share in shares]
        if isinstance(values[0], list):
            setattr(metric, key, [entry for value in values for entry in value])
        elif len(values) == 1:
            setattr(metric, key, values[0])
        else:
            setattr(metric, key, reduce(torch.stack(values)) if callable(reduce) else torch.stack(values))
    metric._update_count = len(shares)


def _flat(name: str, value: object) -> dict[str, Tensor]:
    if not isinstance(value, Mapping | tuple | list):
        return {name: torch.as_tensor(value).detach().cpu()}
    entries = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {path: leaf for key, entry in entries for path, leaf in _flat(f"{name}/{key}", entry).items()}


def _members(metric: Metric | MetricCollection) -> list[Metric]:
    return list(metric.values(copy_state=False)) if isinstance(metric, MetricCollection) else [metric]


def _parts(metric: nn.Module) -> Iterator[tuple[str, Metric]]:
    return ((path, part) for path, part in metric.named_modules() if isinstance(part, Metric))


def _wants_one_column(metric: nn.Module, predictions: object, targets: object) -> bool:
    """A binary metric takes the probability of class 1, where a classifier gives that of both."""
    if not (isinstance(predictions, Tensor) and isinstance(targets, Tensor) and targets.ndim == 1):
        return False
    is_binary = any(type(part).__name__.startswith("Binary") for part in metric.modules())
    return is_binary and predictions.shape[1:] == (2,)


def _own_copy(tensor: Tensor) -> Tensor:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to(torch.float32 if is_half else tensor.dtype, copy=True)


def _shape(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _never() -> bool:
    return False
