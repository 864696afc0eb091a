"""A text file as windows of characters, for a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.config.checks import Count, Fraction
from runner.data.digests import Digests, digest
from runner.data.images.arrays import Portion
from runner.data.text_files import read_text
from runner.errors import ConfigError
from runner.protocols import Row

MAX_MIB = 1024
_CHUNK = 2**20  # characters


class Characters(TensorDataset):
    """An item is `context` characters and the ones that follow each. The end of the file is for validation."""

    def __init__(
        self,
        path: str,
        split: Portion,
        context: Count = 128,
        val_share: Fraction = 0.1,
        alphabet: list[int] | None = None,
        encoding: str | None = None,
    ) -> None:
        text = read_text(Path(path).expanduser(), MAX_MIB, encoding)
        points = sorted(map(ord, set(text)))
        self.alphabet = np.array(points if alphabet is None else alphabet, dtype=np.uint32)
        if unknown := sorted(set(points).difference(self.alphabet.tolist())):
            raise ConfigError(
                f"{path} has characters that the model has never seen, such as {chr(unknown[0])!r}. Remove them."
            )
        cut = len(text) - round(len(text) * val_share)
        whole = range(len(text))
        part = {"train": whole[:cut], "val": whole[cut:], "all": whole}[split]
        source = digest([digest(chunk.encode()) for _, chunk in _chunks(text, whole)])
        self._digests = Digests(source, source if part == whole else digest(source, part), part != whole)
        windows = (len(part) - 1) // context
        if windows < 1:
            raise ConfigError(
                f"data.path: the {split} part of {path} has {len(part)} characters, too few for "
                f"data.context={context}. Lower that, or use a longer text."
            )
        numbers = np.zeros(self.alphabet.max() + 1, dtype=np.int32)
        numbers[self.alphabet] = range(len(self.alphabet))
        tokens = torch.empty(windows * context + 1, dtype=torch.int32)
        for start, chunk in _chunks(text, part[: len(tokens)]):
            tokens.numpy()[start : start + len(chunk)] = numbers[np.frombuffer(chunk.encode("utf-32-le"), np.uint32)]
        self.tokens_per_sample = context
        super().__init__(tokens[:-1].view(windows, context), tokens[1:].view(windows, context))

    def origin(self, index: int) -> Row:
        return {"text": "".join(map(chr, self.alphabet[self.tensors[0][index].numpy()]))}

    def content_digests(self) -> Digests:
        return self._digests

    def facts(self) -> dict[str, Any]:
        sizes = {"vocab_size": len(self.alphabet), "context": self.tensors[0].shape[1]}
        return {"task": "language_model", "alphabet": self.alphabet.tolist(), **sizes}


def _chunks(text: str, part: range) -> Iterator[tuple[int, str]]:
    """With their places in `part`. All of it at once would take many times the file's size."""
    for start in range(0, len(part), _CHUNK):
        own = part[start : start + _CHUNK]
        yield start, text[own.start : own.stop]
