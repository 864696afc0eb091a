"""`Result`: a run's metrics and model, for use from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from runner.api.advice import python_advice
from runner.api.guest import as_guest, weights_kept
from runner.checkpoint.weights import no_best_weights
from runner.config.spec import CodeChoice
from runner.errors import ConfigError
from runner.inference.evaluate import score
from runner.inference.image_inputs import Preprocess, image_reader
from runner.inference.load import Stored, load_model, opened
from runner.inference.masks import Masks
from runner.inference.predict import Inputs, predict
from runner.inference.scored_data import Split
from runner.protocols import Dataset, Row
from runner.report.runs import StoredRun
from runner.store.losses import read_losses
from runner.store.run_dir import RunDir

if TYPE_CHECKING:
    from PIL.Image import Image


class Result:
    """Made by `runner.train`, `runner.resume` and `runner.load`."""

    def __init__(
        self, directory: Path, objects: Mapping[str, object], best: bool = False, code: CodeChoice | None = None
    ) -> None:
        self._run, self._stored = RunDir(directory), Stored(str(directory), best=best, objects=objects, code=code)
        record = self._run.read()
        self.directory = self._run.path
        self.status: str = StoredRun(str(directory), record).status
        self.config: dict[str, Any] = record["config"]
        self.metrics: dict[str, float | None] = record["metrics"]
        if best:
            if not (found := record["best"]):
                raise no_best_weights(self._run)
            rows = (row for row in self.history() if row["iter"] == found["step"] - 1)
            self.metrics = {name: value for row in rows for name, value in row.items() if name.startswith("val/")}
        if "model" in objects:
            self.model  # noqa: B018  # Load now: the caller holds the model, and expects it to have the weights.

    def __repr__(self) -> str:
        return f"Result(directory={str(self.directory)!r}, status={self.status!r}, metrics={self.metrics})"

    @cached_property
    def model(self) -> nn.Module:
        """In eval mode, with the weights of model.safetensors. It is the object that the run was given, if any."""
        with python_advice(), as_guest(self._stored.objects):
            model = load_model(self._stored)
        return model.eval()

    def _model_on_cpu(self) -> nn.Module:
        """For `frozen`. Opening this run's own device would change the current device of a rank."""
        with as_guest(self._stored.objects):
            return load_model(replace(self._stored, overrides=["trainer.device=cpu"]))

    def history(self) -> list[Row]:
        """The rows of metrics.jsonl."""
        return list(self._run.rows())

    def steps(self) -> list[Row]:
        """Every step's own loss, unsmoothed, as rows with `iter` and `loss`."""
        self._run.require_steps("losses to give")
        if not self._run.losses.exists() and self._run.read()["step"]:
            raise ConfigError(
                f"{self.directory} has no losses.bin, which runs have from format 5 on. history() has its log lines."
            )
        return [{"iter": step, "loss": loss} for step, loss in read_losses(self._run.losses).items()]

    def evaluate(self, dataset: Dataset | str | Path | None = None, split: Split = "val") -> dict[str, float]:
        """The stored weights' metrics on a data set, on a path as with `eval --data`, or else on the run's `split`."""
        with self._weights_loaded():
            return score(self._stored, Path(dataset) if isinstance(dataset, str) else dataset, split).metrics

    def samples(self, dataset: Dataset | str | Path | None = None, split: Split = "val") -> list[Row]:
        """The rows of `runner eval --samples`, ready for `pandas.DataFrame`. The arguments are those of `evaluate`."""
        from runner.inference.samples.gathering import Gathering
        from runner.inference.samples.rows import as_rows

        rows: list[Row] = []
        gathering = Gathering(lambda columns: rows.extend(as_rows(columns)))
        with self._weights_loaded():
            score(self._stored, Path(dataset) if isinstance(dataset, str) else dataset, split, gathering)
        gathering.summaries()
        return rows

    def predict(
        self,
        inputs: Inputs | None = None,
        *,
        text: str | Sequence[str] | None = None,
        field: str | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        probabilities: bool = False,
        masks: str | os.PathLike[str] | None = None,
    ) -> list[Row]:
        """The rows of `runner predict`: for paths, PIL images, texts, or a tensor, list or data set of inputs.

        The other arguments are that command's flags.
        """
        sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
        with self._weights_loaded():
            folder = None if masks is None else Masks(Path(masks))
            return predict(self._stored, inputs, text, field, probabilities=probabilities, masks=folder, **sampling)

    def predict_masks(self, inputs: Inputs) -> list[np.ndarray]:
        """For segmentation: each image's class numbers, of shape (H, W) and at the image's own size."""
        with self._weights_loaded():
            predict(self._stored, inputs, masks=(masks := Masks()))
        return masks.arrays

    def preprocess(self, image: "str | os.PathLike[str] | Image") -> Tensor:
        """The model's input for an image file or a PIL image, as in validation. It has no batch dimension."""
        with python_advice():
            return self._preprocess(image)

    @cached_property
    def _preprocess(self) -> Preprocess:
        with self._weights_loaded(), opened(self._stored) as (components, _):
            return Preprocess(image_reader(components))

    @contextmanager
    def _weights_loaded(self) -> Iterator[None]:
        """A given model may have been trained further since, so it holds this run's weights only for the call."""
        with python_advice(), weights_kept(self._stored.objects.get("model")), as_guest(self._stored.objects):
            yield
