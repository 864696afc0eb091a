"""Next-token prediction: an item is (tokens, the token after each), and -100 marks one not to score."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.conventions import IGNORED, forward, pair, require_task, target_name
from runner.tasks.labels import labelled
from runner.tasks.means import Means
from runner.tasks.sample_scores import Scores, of_tokens


class LanguageModel:
    metric_modes: ClassVar = {"val/perplexity": "min", "val/loss": "min"}
    widens = False  # Whether half-precision logits become fp32. Off for data=text, so old runs resume exactly.

    def check_data(self, facts: Mapping[str, Any]) -> None:
        require_task(facts, "language_model")

    def prepare(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        self.widens, kind = "tokenizer" in facts, type(model)
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("ForMaskedLM"):
            raise ConfigError(f"model: {kind.__name__} sees the tokens that it is to predict. Set model.kind=CausalLM.")

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        if isinstance(batch, Mapping) and target_name(batch) == "labels":
            # Hugging Face's are the tokens themselves, and a model would learn to copy its input.
            raise ConfigError(
                'task: the batch needs "targets" with the next token at each position. It has "labels", which may '
                "not have been shifted by one."
            )
        tokens, following = pair(batch)
        logits = forward(model, tokens.long() if isinstance(tokens, Tensor) else tokens)
        if self.widens and logits.element_size() < 4 and not torch.is_autocast_enabled(logits.device.type):
            logits = logits.float()  # A sum in half precision has three digits at best.
        total = F.cross_entropy(logits.flatten(0, 1), following.flatten().long(), ignore_index=IGNORED, reduction="sum")
        count = (following != IGNORED).sum()
        return Output({"loss": total / count.clamp(min=1)}, count=count, predictions=logits, targets=following)

    def for_metrics(self, logits: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        return labelled(logits.flatten(0, 1), following.flatten().long())

    def score_samples(self, output: Output) -> Scores:
        return of_tokens(output.predictions, output.targets)

    def evaluator(self) -> Means:
        return Perplexity(self)


class Perplexity(Means):
    def compute(self, states: list[Any]) -> Mapping[str, float]:
        loss = super().compute(states).get("loss", math.nan)
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
