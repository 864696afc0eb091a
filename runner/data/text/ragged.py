"""Rows of several lengths in one array."""

from collections.abc import Sequence

import numpy as np
import torch

from runner.data.digests import digest


class Ragged:
    """Rows of tokens in one array, which forked loader workers share. Each would copy a list of rows."""

    def __init__(self, rows: Sequence[Sequence[int] | np.ndarray]) -> None:
        self.lengths = np.array([len(row) for row in rows], dtype=np.int64)
        self._ends = self.lengths.cumsum()
        self._values = np.concatenate([np.zeros(0, np.int32), *(np.asarray(row, np.int32) for row in rows)])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> torch.Tensor:
        end = self._ends[index]
        return torch.tensor(self._values[end - self.lengths[index] : end], dtype=torch.long)

    def hashes(self) -> np.ndarray:
        """A number for each row, to compare within this process. Equal rows have equal ones."""
        spans = zip((self._ends - self.lengths).tolist(), self._ends.tolist(), strict=True)
        return np.array([hash(self._values[start:end].tobytes()) for start, end in spans], np.int64)

    def digest(self) -> str:
        return digest(self.lengths, self._values)
