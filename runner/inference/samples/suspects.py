"""Labels that are probably wrong, from probabilities that were predicted out of fold."""

import pickle
from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np

from runner.inference.samples.rows import Columns

_UNLIKELY, _SURE = 0.1, 0.8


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
        """The model predicts another class, and finds the label unlikely or is sure of that class.

        Both are judged beside the probability that a class usually gets as a label, since some classes are hard.
        """
        usual = np.divide(self._sums, self._counts, out=np.ones_like(self._sums), where=self._counts > 0)
        predicted, known = probabilities.argmax(1), labels.clip(0, len(usual) - 1)
        is_unlikely = probabilities[np.arange(len(labels)), known] < _UNLIKELY * usual[known]
        is_sure = probabilities.max(1) >= np.maximum(usual[predicted], _SURE)
        return (labels == known) & (predicted != labels) & (is_unlikely | is_sure)
