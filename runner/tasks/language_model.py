"""Next-token prediction: an item is (tokens, the token after each), and -100 marks one not to score."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.config.checks import Auto
from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.conventions import (
    IGNORED,
    forward,
    logits_of,
    pair,
    refuse_encoder_decoder,
    require_task,
    target_name,
)
from runner.tasks.labels import labelled
from runner.tasks.means import Means
from runner.tasks.sample_scores import Scores, of_token_losses, of_tokens

if TYPE_CHECKING:
    from runner.tasks.chunked import ChunkedHead

MOST_LOGITS = 2**26  # of a pass that task.chunked=auto leaves whole: 256 MiB in fp32


@dataclass
class _ChunkedOutput(Output):
    token_losses: Tensor | None = None  # in place of the logits


class LanguageModel:
    metric_modes: ClassVar = {"val/perplexity": "min", "val/loss": "min"}
    widens = False  # Whether half-precision logits become fp32. Off for data=text, so old runs resume exactly.
    chunked: bool | Auto = False
    chunked_head: "ChunkedHead | None" = None  # set once a trial has shown that it gives the same loss
    is_packed = False  # Whether a batch's "position_ids" mark where its documents begin.
    _has_cache = False

    def __init__(self, chunked: bool | Auto = False) -> None:
        self.chunked = chunked

    def check_data(self, facts: Mapping[str, Any]) -> None:
        require_task(facts, "language_model")

    def prepare(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        self.widens, kind = "tokenizer" in facts, type(model)
        refuse_encoder_decoder(kind.__name__, getattr(model, "config", None))
        if kind.__module__.startswith("transformers.") and kind.__name__.endswith("ForMaskedLM"):
            raise ConfigError(f"model: {kind.__name__} sees the tokens that it is to predict. Set model.kind=CausalLM.")
        self.is_packed, self.chunked_head = bool(facts.get("packed")), None
        self._has_cache = hasattr(getattr(model, "config", None), "use_cache")

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        if isinstance(batch, Mapping) and target_name(batch) == "labels":
            # Hugging Face's are the tokens themselves, and a model would learn to copy its input.
            raise ConfigError(
                'task: the batch needs "targets" with the next token at each position. It has "labels", which may '
                "not have been shifted by one."
            )
        tokens, following = pair(batch)
        call_model: Callable[[], Tensor]
        if self.is_packed and isinstance(batch, Mapping):
            call_model = partial(self.call_packed, model, batch["input_ids"].long(), batch["position_ids"])
        else:
            call_model = partial(forward, model, tokens.long() if isinstance(tokens, Tensor) else tokens)
        count, head = (following != IGNORED).sum(), self.chunked_head
        if head and (self.chunked is True or following.numel() * head.vocab_size > MOST_LOGITS):
            total, each = head.losses(model, call_model, following)
            return _ChunkedOutput(
                {"loss": total / count.clamp(min=1)}, count=count, targets=following, token_losses=each
            )
        logits = call_model()
        if self.widens and logits.element_size() < 4 and not torch.is_autocast_enabled(logits.device.type):
            logits = logits.float()  # A sum in half precision has three digits at best.
        total = F.cross_entropy(logits.flatten(0, 1), following.flatten().long(), ignore_index=IGNORED, reduction="sum")
        return Output({"loss": total / count.clamp(min=1)}, count=count, predictions=logits, targets=following)

    def call_packed(self, model: nn.Module, tokens: Tensor, positions: Tensor) -> Tensor:
        # With a cache, transformers ignores where documents begin.
        return logits_of(model(tokens, position_ids=positions, **({"use_cache": False} if self._has_cache else {})))

    def for_metrics(self, logits: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        return labelled(logits.flatten(0, 1), following.flatten().long())

    def score_samples(self, output: Output) -> Scores:
        if isinstance(output, _ChunkedOutput) and output.token_losses is not None:
            return of_token_losses(output.token_losses.sum(1), output.targets)
        return of_tokens(output.predictions, output.targets)

    def evaluator(self) -> Means:
        return Perplexity(self)


class Perplexity(Means):
    def compute(self, states: list[Any]) -> Mapping[str, float]:
        loss = super().compute(states).get("loss", math.nan)
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
