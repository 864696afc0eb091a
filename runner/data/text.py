"""A text file as windows of characters, for a language model."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.config.checks import Count, Fraction
from runner.data.arrays import Portion
from runner.data.digests import Digests, digest
from runner.data.text_files import read_text
from runner.errors import ConfigError

MAX_MIB = 1024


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
        points = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
        self.alphabet = np.unique(points) if alphabet is None else np.array(alphabet, dtype=np.uint32)
        if unknown := np.setdiff1d(points, self.alphabet).tolist():
            raise ConfigError(
                f"{path} has characters that the model has never seen, such as {chr(unknown[0])!r}. Remove them."
            )
        cut = len(points) - round(len(points) * val_share)
        part = {"train": points[:cut], "val": points[cut:], "all": points}[split]
        self._digests = Digests(digest(points), digest(part), len(part) < len(points))
        windows = (len(part) - 1) // context
        if windows < 1:
            raise ConfigError(
                f"data.path: the {split} part of {path} has {len(part)} characters, too few for "
                f"data.context={context}. Lower that, or use a longer text."
            )
        tokens = torch.from_numpy(np.searchsorted(self.alphabet, part[: windows * context + 1]).astype(np.int32))
        super().__init__(tokens[:-1].view(windows, context), tokens[1:].view(windows, context))

    def content_digests(self) -> Digests:
        return self._digests

    def facts(self) -> dict[str, Any]:
        sizes = {"vocab_size": len(self.alphabet), "context": self.tensors[0].shape[1]}
        return {"task": "language_model", "alphabet": self.alphabet.tolist(), **sizes}
