"""Collate functions that pad each batch to its longest item."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.data.text.tokenizers import load_tokenizer
from runner.tasks.conventions import IGNORED


def pad_tokens(items: list[Any]) -> tuple[Tensor, Tensor] | dict[str, Tensor]:
    """For (tokens, the token after each), or packed windows. A causal model never looks right, so it needs no mask."""
    if isinstance(items[0], Mapping):
        return {name: _padded([item[name] for item in items], name == "targets") for name in items[0]}
    tokens, following = map(list, zip(*items, strict=True))
    return _padded(tokens, False), _padded(following, True)


def _padded(rows: list[Tensor], are_targets: bool) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=IGNORED if are_targets else 0)


class PadTexts:
    """For dicts of "input_ids" and a "label". It adds the "attention_mask"."""

    def __init__(self, tokenizer: str) -> None:
        self.pad = load_tokenizer(tokenizer).pad

    def __call__(self, items: list[dict[str, Any]]) -> dict[str, Tensor]:
        tokens = [torch.as_tensor(item["input_ids"]).long() for item in items]
        labels = [item.get("label", IGNORED) for item in items]
        is_tagged = isinstance(labels[0], np.ndarray) and labels[0].ndim == 1  # a 0 or 1 for each class
        return {
            "input_ids": pad_sequence(tokens, batch_first=True, padding_value=self.pad),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "label": torch.from_numpy(np.stack(labels)) if is_tagged else torch.tensor(list(map(int, labels))),
        }
