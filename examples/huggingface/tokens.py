"""A text file as windows of a Hugging Face tokenizer's tokens."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset
from transformers import AutoTokenizer


def windows(path: str, tokenizer: str, context: int, split: str) -> TensorDataset:
    """The last tenth of the file is for validation."""
    text = Path(path).read_text(encoding="utf-8")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False)["input_ids"])
    cut = len(tokens) * 9 // 10
    part = tokens[:cut] if split == "train" else tokens[cut:]
    rows = part.unfold(0, context + 1, context)
    return TensorDataset(rows[:, :-1], rows[:, 1:])
