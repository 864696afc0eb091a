"""Continuing prompts token by token, for `predict` and for the text metrics of a validation."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from runner.errors import RunError
from runner.system.devices import device_of
from runner.tasks.conventions import logits_of


@dataclass(frozen=True)
class Decoder:
    size: int  # of the vocabulary. A model may have more rows than its tokenizer has tokens.
    stops: Collection[int]
    window: int | None  # the most tokens that the model sees

    def __call__(
        self,
        model: nn.Module,
        prompts: Sequence[list[int]],
        limits: Sequence[int],
        temperature: float = 0.0,
        draws: torch.Generator | None = None,
        settles: bool = False,
    ) -> list[list[int]]:
        """Each prompt's new tokens, up to its limit, and without the token that stopped it.

        With `settles`, a close call is decided on that text alone, so that no result depends on the batch.
        """
        texts, reader = dict(enumerate(map(list, prompts))), _Reader(model, self.window, prompts)
        open_texts = dict(texts)
        while open_texts:
            logits = reader.logits(open_texts)[:, : self.size].cpu()
            for (number, text), scores in zip(list(open_texts.items()), logits, strict=True):
                if settles and _is_close_call(scores):
                    scores = reader.uncached([text])[0, : self.size].cpu()
                if (token := _pick(scores, temperature, draws)) not in self.stops:
                    text.append(token)
                if token in self.stops or len(text) - len(prompts[number]) >= limits[number]:
                    del open_texts[number]
        return [texts[number][len(prompt) :] for number, prompt in enumerate(prompts)]


class _Reader:
    """A model on growing texts. A transformers model keeps its cache for as long as they fit its window."""

    def __init__(self, model: nn.Module, window: int | None, prompts: Sequence[list[int]]) -> None:
        self.model, self.window, self.device = model, window, device_of(model)
        self.takes = inspect.signature(model.forward).parameters.keys()
        can_pad = len(prompts) == 1 or {"attention_mask", "position_ids"} <= self.takes
        self.has_cache = hasattr(model, "generation_config") and can_pad
        self.cache: dict[str, object] = {}
        self.mask = _padded([[1] * len(prompt) for prompt in prompts], "left")

    def logits(self, texts: dict[int, list[int]]) -> Tensor:
        """Of the token after each text, by its prompt's number. Each has one token more than in the last call."""
        if not self.has_cache or (self.window and self.mask.shape[1] > self.window):
            return self.uncached(list(texts.values()))
        # A text that has ended keeps its row in the cache.
        rows = [texts.get(number, [0])[-1 if self.cache else 0 :] for number in range(len(self.mask))]
        tokens, options = _padded(rows, "left").to(self.device), dict(self.cache)
        if len(rows) > 1:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            options |= {"attention_mask": self.mask.to(self.device), "position_ids": positions.to(self.device)}
            options |= {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        output = self.model(tokens, use_cache=True, **options)
        # Newer versions of transformers use the first name.
        name = next((name for name in ("cache", "past_key_values") if name in output), None)
        self.cache, self.has_cache = {name: output[name]} if name else {}, name is not None
        self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
        return torch.stack([logits_of(output)[number, -1] for number in texts])

    def uncached(self, texts: list[list[int]]) -> Tensor:
        """A causal model never looks to the right, so padding there needs no mask."""
        seen = [text[-(self.window or len(text)) :] for text in texts]
        logits = logits_of(self.model(_padded(seen, "right").to(self.device)))
        return torch.stack([own[len(text) - 1] for own, text in zip(logits, seen, strict=True)])


def _padded(rows: list[list[int]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)


def _is_close_call(scores: Tensor) -> bool:
    """Whether rounding, which depends on the batch, could swap the two likeliest tokens."""
    first, second = scores.topk(2).values.tolist()
    rounding = 4 * max(torch.finfo(scores.dtype).eps, 2**-11)  # The least is for TF32.
    return bool(first - second <= rounding * float(scores.nan_to_num(neginf=0).abs().max()))


def _pick(logits: Tensor, temperature: float, draws: torch.Generator | None) -> int:
    scores = logits.double()
    if not scores.max().isfinite():
        raise RunError("The model's outputs are not finite. Try the weights of an earlier step, as with --best.")
    if not temperature:
        return int(scores.argmax())
    return int(torch.multinomial(((scores - scores.max()) / temperature).softmax(0), 1, generator=draws))
