"""An evaluator for scores that come from whole-number counts, which add up exactly over batches and ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from runner.protocols import Output
from runner.tasks.means import Means


class Tallies:
    """`score` also gives three rows of counts, by class: the hits, what was predicted, and what is true."""

    def __init__(
        self,
        score: Callable[[nn.Module, Any], tuple[Output, Tensor]],
        summarise: Callable[[np.ndarray, np.ndarray, np.ndarray], Mapping[str, float]],
    ) -> None:
        self.score, self.summarise, self.means = score, summarise, Means(self._count)
        self.counts: Tensor | None = None

    def update(self, model: nn.Module, batch: Any, samples: int) -> Output:
        return self.means.update(model, batch, samples)

    def state(self) -> tuple[Any, np.ndarray | int]:
        return self.means.state(), 0 if self.counts is None else self.counts.cpu().numpy()

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        means, counts = zip(*states, strict=True)
        return {**self.means.compute(list(means)), **self.summarise(*np.asarray(sum(counts)))}

    def _count(self, model: nn.Module, batch: Any) -> Output:
        output, counts = self.score(model, batch)
        self.counts = counts if self.counts is None else self.counts + counts
        return output
