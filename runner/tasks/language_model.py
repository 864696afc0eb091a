"""Next-token prediction: an item is (tokens, the token after each), and -100 marks one not to score."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn
from torch.nn import functional as F

from runner.protocols import Output
from runner.tasks.conventions import logits_of, require_task
from runner.tasks.means import Means

IGNORED = -100


class LanguageModel:
    metric_modes: ClassVar = {"val/perplexity": "min", "val/loss": "min"}

    def check_data(self, facts: Mapping[str, Any]) -> None:
        require_task(facts, "language_model")

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        tokens, following = batch
        logits = logits_of(model(tokens.long()))
        total = F.cross_entropy(logits.flatten(0, 1), following.flatten().long(), ignore_index=IGNORED, reduction="sum")
        count = (following != IGNORED).sum()
        return Output({"loss": total / count.clamp(min=1)}, count=count)

    def evaluator(self) -> Means:
        return Perplexity(self)


class Perplexity(Means):
    def compute(self, states: list[Any]) -> Mapping[str, float]:
        loss = super().compute(states).get("loss", math.nan)
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
