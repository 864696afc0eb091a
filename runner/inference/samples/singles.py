"""Each sample's loss under a task that only scores batches, from batches of one."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from runner.assembly.experiment import Components
from runner.assembly.trainer import validator_for
from runner.engine.precision import autocast, rounding_of
from runner.engine.validation.validator import Validator
from runner.errors import brief
from runner.inference.samples.watching import Chunks, class_scores
from runner.protocols import Dataset, Output
from runner.system.devices import to_device
from runner.system.progress import counted
from runner.system.seeding import Stream, derive, reseed
from runner.tasks.means import COUPLED, DRAWS, adds_up, measure

_TRIED = 16  # samples, to see whether their losses give their batch's


class Singles:
    def __init__(self, components: Components, dataset: Dataset, whole: Validator) -> None:
        settings, self.whole = components.settings, whole
        validated = getattr(whole.task.source, "_as_validated", None)  # of a LightningModule
        self._task = whole.task.with_run(validated) if validated else whole.task.call
        self.components = copy.copy(components)
        self.components.val, self.components.settings = (
            dataset,
            replace(
                settings,
                loader=replace(settings.loader, val_batch_size=1),
                trainer=replace(settings.trainer, slices=None, accumulate=1),
            ),
        )

    def why_not(self) -> str | None:
        """Why a sample has no loss of its own."""
        batch, size = self.components.sample(min(_TRIED, self.whole.samples))
        try:
            with self._scoring() as batches:
                copies = (to_device(copy.deepcopy(batch), self.whole.group.device) for _ in range(DRAWS))
                together = [float(measure(self._call(each, draw))[0]) for draw, each in enumerate(copies)]
                terms = [self._term(self._call(each, index)) for index, each in enumerate(islice(batches, size))]
        except Exception as error:
            return f"the task fails on a single sample ({brief(error)})"
        alone = sum(loss * count for loss, count in terms if count) / (sum(count for _, count in terms) or 1)
        return None if adds_up(alone, together, rounding_of(self.whole.precision)) else COUPLED

    def score(self, chunks: Chunks) -> None:
        names: list[str] = []
        with self._scoring() as batches:
            for index, batch in zip(counted(self.whole.samples, "Scoring one sample at a time"), batches, strict=True):
                output = self._call(batch, index)
                (loss, count), values = self._term(output), measure(output)[1]
                names = names or ["loss", *(name for name in values if name not in ("loss", "count"))]
                own = {name: [float(values.get(name, math.nan))] for name in names}
                chunks.add({**own, "loss": [loss if count else 0.0], "count": [count], **class_scores(output, 1)}, 1)

    @contextmanager
    def _scoring(self) -> Iterator[Iterator[Any]]:
        whole, run = self.whole, self.whole.task.run
        alone = validator_for(self.components, self.components.val, whole.task_module, whole.group, 1, whole.split)
        assert run
        run.split = whole.split
        try:
            with torch.no_grad(), whole.task.state_kept():
                yield (batch.parts[0][0] for batch in alone.loader.batches(0, alone.batches))
        finally:
            run.split = None
            alone.loader.close()

    def _call(self, batch: Any, number: int) -> Output:
        whole = self.whole
        reseed(derive(whole.seed, Stream.VALIDATION, 0, number), whole.group.device)
        with autocast(whole.group.device, whole.precision):
            return self._task(self.components.model, batch)

    @staticmethod
    def _term(output: Output) -> tuple[float, float]:
        count = 1.0 if output.count is None else float(output.count)
        return float(measure(output)[0]), int(count) if count.is_integer() else count
