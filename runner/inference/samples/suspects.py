"""Labels that are probably wrong, by confident learning (Northcutt, Jiang and Chuang, 2021)."""

import pickle
from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np

from runner.inference.samples.rows import Columns


class Suspects:
    """The verdicts need all folds' probabilities, so rows wait in a temporary file."""

    def __init__(self, classes: int) -> None:
        self._sums, self._counts = np.zeros(classes), np.zeros(classes)
        self._file, self._chunks = TemporaryFile(), 0  # noqa: SIM115

    def add(self, labels: np.ndarray, probabilities: np.ndarray, columns: Columns) -> None:
        kept = np.flatnonzero((labels >= 0) & (labels < len(self._sums)))
        np.add.at(self._sums, labels[kept], probabilities[kept, labels[kept]])
        np.add.at(self._counts, labels[kept], 1)
        pickle.dump((labels, probabilities, columns), self._file)
        self._chunks += 1

    def marked(self) -> Iterator[Columns]:
        with self._file as file:
            file.seek(0)
            for _ in range(self._chunks):
                labels, probabilities, columns = pickle.load(file)
                yield columns | {"suspect": self.among(labels, probabilities)}

    def among(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """The model predicts another class, and is as sure of it as it is on average for the samples of that class."""
        usual = np.divide(self._sums, self._counts, out=np.ones_like(self._sums), where=self._counts > 0)
        predicted = probabilities.argmax(1)
        return (labels >= 0) & (predicted != labels) & (probabilities.max(1) >= usual[predicted])
