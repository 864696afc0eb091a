"""What text metrics get with instructions: the model's greedy answers, and the data's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from runner.system.devices import device_of
from runner.tasks.conventions import IGNORED, pair
from runner.tasks.decoding import Decoder


@dataclass(frozen=True)
class Answers:
    decoder: Decoder
    decode: Callable[[Sequence[int]], str]
    context: int  # As in training, an answer ends where its example would be truncated.
    most: int | None  # new tokens

    def __call__(self, model: nn.Module, batch: object, is_trial: bool = False) -> tuple[list[str], list[str]]:
        """For the last answer of each example. A trial measures the model's one pass, so it generates nothing."""
        prompts, references = [], []
        for tokens, following in zip(*(part.tolist() for part in pair(batch)), strict=True):
            if scored := [place for place, token in enumerate(following) if token != IGNORED]:
                start = max(place for place in scored if place == 0 or following[place - 1] == IGNORED)
                prompts.append(tokens[: start + 1])
                references.append([t for t in following[start : scored[-1] + 1] if t not in self.decoder.stops])
        answers = references
        if prompts and not is_trial:
            limits = [min(self.context + 1 - len(prompt), self.most or self.context) for prompt in prompts]
            with torch.autocast(device_of(model).type, enabled=False):  # as in `predict`
                answers = self.decoder(model, prompts, limits, settles=True)
        return [self.decode(each).strip() for each in answers], [self.decode(each).strip() for each in references]
