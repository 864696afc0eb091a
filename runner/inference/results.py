"""From the outputs of one model, or the mean of several, to what `predict` gives for each input."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.assembly.experiment import Components
from runner.errors import ConfigError
from runner.inference.masks import Masks
from runner.protocols import Dataset, InputMembers, Row
from runner.tasks.classification import Classification
from runner.tasks.detection import Detection
from runner.tasks.multilabel import Multilabel
from runner.tasks.regression import Regression
from runner.tasks.segmentation import Segmentation

Found = Row | list[Row]  # for one input
_WITH_VALUES = (Classification, Multilabel, Regression, Segmentation)


class _InTwoSteps(Protocol):
    """A built-in task, whose `predict` gives the rows of its values."""

    def _predicted_values(self, model: nn.Module, inputs: object) -> Tensor: ...

    def _predicted_rows(self, values: Tensor) -> Sequence[Found]: ...


class Results:
    """The `runs` take their turns, so that one model is in memory at a time. Their sum waits in a temporary file."""

    def __init__(self, runs: Sequence[str], probabilities: bool, masks: Masks | None) -> None:
        self.runs, self.probabilities, self.masks = runs, probabilities, masks
        self.given: Sequence[Path] = ()  # the paths among the inputs
        self._turn, self._classes = 0, cast(object, None)
        self._sums: IO[bytes] | None = None

    def close(self) -> None:
        if self._sums:
            self._sums.close()

    def check(self, components: Components, generates: bool) -> None:
        """Refuse what the run's task cannot give."""
        predict = getattr(components.bound_task.members.predict, "__func__", None)
        kind = next((kind for kind in (*_WITH_VALUES, Detection) if predict is kind.predict), None)
        if not generates and components.bound_task.members.predict is None:
            return  # It cannot predict at all, and is told so.
        gives = "generated text" if generates else _GIVES.get(kind, "what the task's own predict method returns")
        if self.masks and kind is not Segmentation:
            raise ConfigError(f"--masks is for task=segmentation, and this run predicts {gives}. Leave it out.")
        if self.probabilities and kind not in (Classification, Multilabel):
            raise ConfigError(
                f"--probabilities is for task=classification and task=multilabel, and this run predicts {gives}. "
                "Leave it out."
            )
        if len(self.runs) > 1 and kind not in _WITH_VALUES:
            raise ConfigError(
                f"The sweep's runs predict {gives}, of which runner cannot take a mean. Name one of them, such as "
                f"{self.runs[0]}. If they began with the same weights, `runner average` makes one model of them."
            )
        if self._turn and components.facts.get("classes") != self._classes:
            raise self._unlike("other classes")
        self._classes = components.facts.get("classes")

    def of(
        self, components: Components, dataset: Dataset, members: InputMembers, batches: Iterable[object]
    ) -> Iterator[Found]:
        """Nothing comes before the last run's turn."""
        task, model = components.bound_task, components.model
        if len(self.runs) == 1 and not (self.probabilities or self.masks):
            assert task.members.predict
            for batch in batches:
                yield from task.with_run(task.members.predict)(model, batch)
            return
        if self.masks and not self._turn:
            self.masks.begin(dataset, members, self.given)
        steps, index = cast(_InTwoSteps, components.task), 0
        for batch, values in self._means((each, steps._predicted_values(model, each).cpu()) for each in batches):
            for own, found in zip(values, steps._predicted_rows(values), strict=True):
                more: Row = {}
                if self.probabilities:
                    names = components.facts.get("classes") or range(len(own))
                    more = {f"p_{name}": value for name, value in zip(names, own.tolist(), strict=False)}
                if self.masks:
                    is_images = isinstance(batch, Tensor) and batch.ndim == 4
                    more = self.masks.add(index, own, cast(Tensor, batch if is_images else own).shape[-2:])
                yield [row | more for row in found or [{}]] if isinstance(found, list) else found | more
                index += 1

    def _means(self, outputs: Iterable[tuple[object, Tensor]]) -> Iterator[tuple[object, Tensor]]:
        earlier, is_last = self._sums, self._turn == len(self.runs) - 1
        self._sums = None if is_last else TemporaryFile()  # noqa: SIM115  # The next turn reads it.
        try:
            for batch, values in outputs:
                total = values if values.ndim > 2 else values.double()  # Masks are too large for that.
                if earlier:
                    if (before := torch.from_numpy(np.load(earlier))).shape != total.shape:
                        raise self._unlike("outputs of another shape")
                    total = total + before
                if self._sums:
                    np.save(self._sums, total.numpy())
                else:
                    yield batch, total / len(self.runs)
        finally:
            if earlier:
                earlier.close()
        if self._sums:
            self._sums.seek(0)
        self._turn += 1

    def _unlike(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self.runs[self._turn]} has {what} than {self.runs[0]}, so their predictions have no mean. "
            "Name one run of the sweep."
        )


_GIVES: dict[type | None, str] = {
    Classification: "a class for each input",
    Multilabel: "classes for each input",
    Regression: "values",
    Segmentation: "masks",
    Detection: "boxes",
}
